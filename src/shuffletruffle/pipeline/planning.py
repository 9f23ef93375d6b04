"""The stage `plan` of both pipelines: checking the workspace, and writing the other stages' plans."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dvc.repo import Repo

from shuffletruffle.data.directory_walk import walk_directory
from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_checksum, write_text
from shuffletruffle.models.dvc_cache import DvcCache
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.pipeline import freshness
from shuffletruffle.pipeline.plans import PLANS_DIRECTORY, Plan, write_plans
from shuffletruffle.pipeline.stage import STAGE_WRITER, build_modified_error, open_stage
from shuffletruffle.workspace import PACKAGE, get_workspace

# A cached output. A new clone lacks it, so `plan` runs there before DVC deletes anything.
CHECKED_MARKER = Path("data/.checked")


@dataclass(frozen=True)
class PipelinePlans:
    """The plan of each stage by file name, and what determines when they must be recreated."""

    plans: dict[str, Plan]
    reads_local_files: bool = False  # Whether a stage reads files that other clones may lack.
    has_unwatched_data: bool = False  # Whether a stage reads data in which DVC cannot detect changes.


def run_planner(create_plans: Callable[[Repo], PipelinePlans], stage_names: Collection[str]) -> None:
    """Run the stage `plan`, and write the result of `create_plans`.

    `stage_names` are the stages that write their output directories with `write_output`.
    """
    with open_stage() as repo:
        assert repo
        watched_paths = freshness.list_watched_paths(repo)
        # `create_plans` may append to .gitignore.
        with reject_concurrent_edits(repo, [path for path in watched_paths if path != ".gitignore"]):
            result = create_plans(repo)
        require_no_unmanaged_files(repo, stage_names)
        DvcCache(get_workspace()).import_models()
        write_plans(result.plans, PLANS_DIRECTORY)
        planned_files = {file for plan in result.plans.values() for file in plan.list_files()}
        files = sorted(file for file in planned_files if not file.is_relative_to(PACKAGE))  # The pin covers those.
        unwatched_paths = list(map(str, freshness.find_unwatched_files(repo, files, map(Path, watched_paths))))
        freshness.write_local_marker(
            is_local=result.reads_local_files, is_always_stale=result.has_unwatched_data or bool(unwatched_paths)
        )
        freshness.write_sources(freshness.hash_sources(repo, [*watched_paths, *unwatched_paths]))
        write_text(CHECKED_MARKER, "The outputs of this pipeline held no other files when it was planned.\n")


@contextmanager
def reject_concurrent_edits(repo: Repo, paths: list[str]) -> Iterator[None]:
    """Raise `UserError` if any of `paths` changes during the block."""
    initial_hashes = freshness.hash_sources(repo, paths)
    yield
    for path, md5 in freshness.hash_sources(repo, paths).items():
        if md5 != initial_hashes[path]:
            raise build_modified_error(path)


def require_no_unmanaged_files(repo: Repo, stage_names: Collection[str]) -> None:
    """Raise `UserError` if an output of `stage_names` has a file that DVC would delete, and that no stage wrote."""
    for out in repo.index.outs:
        directory = Path(out.fs_path)
        is_guarded = out.stage.addressing.partition("@")[0] in stage_names and directory.is_dir()
        if is_guarded and out.workspace_status() and (path := find_unmanaged_file(repo, directory)):
            raise UserError(
                f"{out} is an output of the stage {out.stage.addressing}, and DVC would delete "
                f"{path.relative_to(Path.cwd())}, which the pipeline did not write. Move your files elsewhere"
            )


def find_unmanaged_file(repo: Repo, directory: Path) -> Path | None:
    """Return a file in `directory` that is neither in its manifest nor in DVC's cache, or None."""
    manifest_names = OutputDirectory(directory, STAGE_WRITER).read_manifest()
    for path, is_directory in walk_directory(directory):
        if is_directory or path.relative_to(directory).as_posix() in manifest_names:
            continue
        if not (path.exists() and repo.cache.local.exists(compute_checksum(path, "md5"))):
            return path
    return None
