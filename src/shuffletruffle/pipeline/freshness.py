"""Checking that the plans, and a stage's inputs, match the current params and code.

DVC does not guarantee that: `dvc repro -s` and `--downstream` skip upstream stages, and files can change during a run.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import networkx
from dvc.dependency import Dependency
from dvc.fs import localfs
from dvc.repo import Repo
from dvc.stage import PipelineStage

from shuffletruffle.dvc_process import STAGE_VARIABLE
from shuffletruffle.files import read_json, write_json, write_text
from shuffletruffle.pipeline.plans import LOCAL_MARKER, PLANS_DIRECTORY

PLAN_STAGE = "plan"
SOURCES_FILE = PLANS_DIRECTORY / "sources.json"  # The hashes of the files that the plans were created from.
SourceHashes = dict[str, str | None]  # By path. None if the path does not exist.


def find_stage(repo: Repo, name: str) -> PipelineStage | None:
    """Return the stage `name` of `repo`, such as "train@n_fc", or None."""
    return next((stage for stage in repo.index.stages if stage.addressing == name), None)


def list_watched_paths(repo: Repo) -> list[str]:
    """Return the deps of the stage `plan` of `repo`."""
    stage = find_stage(repo, PLAN_STAGE)
    return [dep.def_path for dep in stage.deps] if stage else []


def hash_sources(repo: Repo, paths: Iterable[str]) -> SourceHashes:
    """Return DVC's hash of each of `paths`. DVC caches them by modification time."""
    deps = {path: Dependency(None, os.path.abspath(path), repo=repo, hash_name="md5") for path in paths}  # noqa: PTH100
    return {path: dep.get_hash().value if Path(path).exists() else None for path, dep in deps.items()}


def write_sources(hashes: SourceHashes) -> None:
    """Record the `hashes` of the plans' sources, and whether the stage `plan` is the writer."""
    write_json(SOURCES_FILE, {"by_plan_stage": os.environ.get(STAGE_VARIABLE) == PLAN_STAGE, "hashes": hashes})


def has_current_plans(repo: Repo) -> bool:
    """Return whether the plans of `repo` exist, and none of their sources has changed."""
    if not SOURCES_FILE.exists():
        return False
    hashes = read_json(SOURCES_FILE)["hashes"]
    return bool(hash_sources(repo, hashes) == hashes)


def is_planned_by_dvc() -> bool:
    """Return False if a stage other than `plan` rewrote the plans. DVC has then not rerun that stage's ancestors."""
    return bool(read_json(SOURCES_FILE)["by_plan_stage"])


def find_stale_ancestor(repo: Repo, stage: PipelineStage) -> str | None:
    """Return the name of an ancestor of `stage` whose plan, deps or outputs differ from dvc.lock, or None.

    Missing files, such as data that was not pulled, do not count as a difference.
    """
    covered_by_plans = list_watched_paths(repo)
    for ancestor in networkx.dfs_postorder_nodes(repo.index.graph, stage):
        if ancestor is stage or ancestor.addressing == PLAN_STAGE or ancestor.frozen:
            continue
        entries = [*(dep for dep in ancestor.deps if dep.def_path not in covered_by_plans), *ancestor.outs]
        if any(entry.exists and entry.workspace_status() for entry in entries):
            return str(ancestor.addressing)
    return None


def is_up_to_date(stage: PipelineStage) -> bool:
    """Return whether DVC could have restored the outputs of `stage` from its lock entry."""
    return not (stage.changed_stage() or any(dep.status() for dep in stage.deps)) and bool(stage.outs_cached())


def find_unwatched_files(repo: Repo, files: Iterable[Path], deps: Iterable[Path]) -> list[Path]:
    """Return the `files` that DVC does not hash as part of `deps`.

    DVC skips symlinked directories, nested repositories and the patterns in .dvcignore.
    """
    watched = {
        os.path.abspath(path)  # noqa: PTH100
        for dep in deps
        for path in (repo.dvcignore.find(localfs, os.path.abspath(dep)) if dep.is_dir() else [dep])  # noqa: PTH100
    }
    return [file for file in files if os.path.abspath(file) not in watched]  # noqa: PTH100


def write_local_marker(*, is_local: bool, is_always_stale: bool) -> None:
    """Write or delete `LOCAL_MARKER`, which controls when DVC reruns the stage `plan`.

    Args:
        is_local: The plans read files that git does not track. Other clones lack the marker, so they rerun `plan`,
            which reports missing files before DVC deletes any output.
        is_always_stale: DVC cannot watch some input, so `plan` must run every time.
    """
    LOCAL_MARKER.unlink(missing_ok=True)
    if is_always_stale:  # Link to dvc.lock, which DVC rewrites after it has hashed the plans.
        Path("dvc.lock").touch()
        LOCAL_MARKER.symlink_to(os.path.relpath("dvc.lock", PLANS_DIRECTORY))
    elif is_local:
        write_text(LOCAL_MARKER, "These plans read files that git does not hold.\n")
