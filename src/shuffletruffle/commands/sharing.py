"""The `push` and `pull` commands, which transfer DVC's outputs, the experiments and the model store.

A user's own images are withheld by default. `dvc push` is not used, because it transfers only whole directories and
misresolves a remote's relative path for experiments. The listing of a partially pushed directory is stored under
`partial/` on the remote: among DVC's own objects, a listing implies that all of its files are present.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dvc.data_cloud import Remote
from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc_data.hashfile.hash_info import HashInfo

from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.files import copy_files, list_files
from shuffletruffle.models.dvc_cache import DvcCache, find_pipelines
from shuffletruffle.models.model_store import (
    MODEL_FILE,
    RECORD_FILE,
    add_model,
    get_removal_marker,
    list_stored_models,
)
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.pipeline.experiments import list_experiments
from shuffletruffle.pipeline.private_outputs import find_private_stages, has_images_label
from shuffletruffle.pipeline.stage import STAGE_WRITER
from shuffletruffle.privacy import may_show_images
from shuffletruffle.progress import track_progress
from shuffletruffle.workspace import read_git_output

# Directories on the DVC remote.
REMOTE_STORE = "shelf"  # The model store.
PARTIAL_LISTINGS = "partial"


@dataclass(frozen=True)
class LockedOutput:
    """A cached DVC output, as recorded in the workspace or in an experiment's commit."""

    path: str
    hash_info: HashInfo
    remote: str | None  # The output's own remote, if dvc.yaml sets one.
    is_private: bool
    is_source: bool  # Whether it comes from `dvc add` instead of from a stage.
    can_push: bool
    in_workspace: bool

    @property
    def md5(self) -> str:
        return str(self.hash_info.value)


def push_project(remote_name: str | None, git_remote: str, *, share_images: bool) -> None:
    """Push the models and outputs to the DVC remote `remote_name`, and the experiments to `git_remote`.

    A user's own images, and the figures that show them, are pushed only with `share_images`.
    """
    with open_repo() as repo:
        push_models(repo.cloud.get_remote(remote_name))
        with_experiments = has_git_remote(git_remote)
        if with_experiments:
            push_experiments(repo, git_remote)
        withheld_paths = push_outputs(repo, remote_name, with_experiments=with_experiments, share_images=share_images)
    if withheld_paths:
        print(f"Left out: your own images, and the figures that show them, in {', '.join(sorted(withheld_paths))}.")
        print("`shuffletruffle push --share-images` sends them too.")


def push_outputs(repo: Repo, remote_name: str | None, *, with_experiments: bool, share_images: bool) -> set[str]:
    """Push the outputs that are in the local cache, and return the paths of those with withheld files."""
    cache = DvcCache(Path.cwd())
    withheld_paths = set()
    hashes_by_remote: dict[str | None, set[HashInfo]] = defaultdict(set)
    for output in list_outputs(repo, cache, with_experiments):
        if not (output.can_push and cache.get_path(output.md5).exists()):
            continue
        destination = output.remote or remote_name
        listing = cache.read_listing(output.md5)
        withheld_names = list_withheld_files(output, listing) if output.is_private and not share_images else []
        shared_md5s = [md5 for name, md5 in listing.items() if name not in withheld_names]
        hashes_by_remote[destination] |= build_hashes(output, shared_md5s)
        if not withheld_names:
            hashes_by_remote[destination].add(output.hash_info)
            continue
        withheld_paths.add(output.path)
        if listing:
            upload_file(repo.cloud.get_remote(destination), cache.get_path(output.md5), PARTIAL_LISTINGS, output.md5)
    results = [repo.cloud.push(hashes, remote=name) for name, hashes in hashes_by_remote.items()]
    if failed_count := sum(len(result.failed) for result in results):
        raise UserError(f"{failed_count} files could not be uploaded. Run the command again")
    print(f"Output files sent: {sum(len(result.transferred) for result in results)}")
    return withheld_paths


def list_withheld_files(output: LockedOutput, listing: dict[str, str]) -> list[str]:
    """Return the files of the private `output` that must not be pushed. `listing` is empty if it is a single file."""
    names = list(listing or [output.path])
    if output.is_source:  # The user's data directory, whose label tables are as private as its images.
        return names
    is_model = MODEL_FILE in listing or "solver.json" in listing
    return [] if is_model else list(filter(may_show_images, names))


def pull_project(remote_name: str | None, git_remote: str) -> None:
    """Fetch the models and outputs from the DVC remote `remote_name`, and the experiments from `git_remote`."""
    with open_repo() as repo:
        pull_models(repo.cloud.get_remote(remote_name))
        with_experiments = has_git_remote(git_remote)
        if with_experiments:
            names = repo.experiments.pull(git_remote, all_commits=True, pull_cache=False)
            print(f"Experiments fetched: {len(list(names))}", flush=True)
        cache = DvcCache(Path.cwd())
        outputs = list_outputs(repo, cache, with_experiments)
        for name in {output.remote for output in outputs}:
            fetch_outputs(repo, cache, name or remote_name, [output for output in outputs if output.remote == name])
        workspace_outputs = [output for output in outputs if output.in_workspace]
        complete_outputs = [output for output in workspace_outputs if is_cached(cache, output)]
        if complete_outputs:
            repo.checkout([output.path for output in complete_outputs])
    partial_outputs = [output for output in workspace_outputs if output not in complete_outputs]
    for output in partial_outputs:
        check_out_partial_output(cache, output)
    print(f"Outputs checked out: {len(complete_outputs)}")
    if partial_outputs:
        print(f"The remote lacks all or part of {', '.join(output.path for output in partial_outputs)}.")
        print("`push` withholds a user's own images. If you have the images, `dvc repro` rebuilds the rest.")


def check_out_partial_output(cache: DvcCache, output: LockedOutput) -> None:
    """Write the cached files of `output`, unless its directory contains images, which may be the only copy."""
    files = {name: file for name, file in cache.list_files(output.md5).items() if file.exists()}
    if files and not any(map(may_show_images, list_files(Path(output.path)))):
        with OutputDirectory(Path(output.path), STAGE_WRITER).write() as staging:
            copy_files(files, staging)


def fetch_outputs(repo: Repo, cache: DvcCache, remote_name: str | None, outputs: list[LockedOutput]) -> None:
    """Download to `cache` the listings of `outputs`, and then those of their files that the remote has."""
    remote = repo.cloud.get_remote(remote_name)
    hashes = set()
    for output in outputs:
        if output.hash_info.isdir:
            fetch_listing(repo, remote, output.md5)
            hashes |= build_hashes(output, list(cache.read_listing(output.md5).values()))
        else:
            hashes.add(output.hash_info)
    only_on_remote = repo.cloud.status(hashes, remote=remote_name).deleted
    if failed := repo.cloud.pull(only_on_remote, remote=remote_name).failed:
        raise UserError(f"{len(failed)} files could not be downloaded. Run the command again")


def fetch_listing(repo: Repo, remote: Remote, md5: str) -> None:
    for path in (remote.odb.oid_to_path(md5), remote.fs.join(remote.path, PARTIAL_LISTINGS, md5)):
        if not repo.cache.local.exists(md5) and remote.fs.exists(path):
            repo.cache.local.add(path, remote.fs, md5)


def is_cached(cache: DvcCache, output: LockedOutput) -> bool:
    return all(cache.get_path(md5).exists() for md5 in (output.md5, *cache.read_listing(output.md5).values()))


def build_hashes(output: LockedOutput, md5s: list[str]) -> set[HashInfo]:
    return {HashInfo(output.hash_info.name, md5) for md5 in md5s}


def list_outputs(repo: Repo, cache: DvcCache, with_experiments: bool) -> list[LockedOutput]:
    """Return the cached outputs of the workspace and, if `with_experiments`, of every experiment."""
    commits = [experiment.commit for experiment in list_experiments(Path.cwd())] if with_experiments else []
    outputs = []
    for revision in repo.brancher(revs=commits):
        private_stages = find_private_stages(repo, cache)
        outputs += [
            LockedOutput(
                repo.fs.relpath(out.fs_path, repo.root_dir),
                out.hash_info,
                out.remote,
                is_private=out.stage in private_stages,
                is_source=out.stage.is_data_source,
                can_push=out.can_push or has_images_label(out),  # Their flag is set by `plan`, not by the user.
                in_workspace=revision in ("", "workspace"),
            )
            for out in repo.index.outs
            if out.use_cache and out.hash_info and not out.stage.is_import
        ]
    return list(dict.fromkeys(outputs))


def push_models(remote: Remote) -> None:
    for pipeline in find_pipelines(Path.cwd()):
        DvcCache(pipeline).import_models()
    remote_references = list_remote_models(remote)
    missing = [model.directory for model in list_stored_models() if model.directory.name not in remote_references]
    for directory in track_progress("models", missing) if missing else []:
        # The record is uploaded last, because its presence marks the model as complete.
        for name, file in sorted(list_files(directory).items(), key=lambda entry: entry[0] == RECORD_FILE):
            upload_file(remote, file, REMOTE_STORE, directory.name, *name.split("/"))
    print(f"Models sent: {len(missing)}", flush=True)


def pull_models(remote: Remote) -> None:
    references = list_remote_models(remote) - {model.directory.name for model in list_stored_models()}
    missing = sorted(reference for reference in references if not get_removal_marker(reference).exists())
    for reference in track_progress("models", missing) if missing else []:
        with TemporaryDirectory() as temporary:
            remote.fs.get(remote.fs.join(remote.path, REMOTE_STORE, reference), f"{temporary}/model", recursive=True)
            add_model(list_files(Path(temporary, "model")))
    print(f"Models fetched: {len(missing)}", flush=True)


def list_remote_models(remote: Remote) -> set[str]:
    store = remote.fs.join(remote.path, REMOTE_STORE)
    files = [remote.fs.relparts(path, store) for path in remote.fs.find(store)] if remote.fs.exists(store) else []
    return {segments[0] for segments in files if segments[1:] == (RECORD_FILE,)}


def upload_file(remote: Remote, file: Path, *segments: str) -> None:
    remote.fs.put_file(str(file), remote.fs.join(remote.path, *segments))


def has_git_remote(name: str) -> bool:
    """Return whether the git remote `name` exists, and print a notice if it does not."""
    if name in read_git_output(Path(), "remote").split():
        return True
    print(f"There is no git remote named {name!r}, so experiments are skipped.", flush=True)
    return False


def push_experiments(repo: Repo, git_remote: str) -> None:
    """Push the experiments' commits to `git_remote`, without their outputs."""
    result = repo.experiments.push(git_remote, all_commits=True, push_cache=False)
    print(f"Experiments sent: {len(result.get('success', []))}", flush=True)
    if diverged := result.get("diverged"):
        print(
            f"Not sent, since {git_remote} has different experiments with these names: {', '.join(diverged)}",
            flush=True,
        )


@contextmanager
def open_repo() -> Iterator[Repo]:
    try:
        with Repo(str(require_project_root())) as repo:
            yield repo
    except DvcException as error:
        raise UserError(str(error)) from error
