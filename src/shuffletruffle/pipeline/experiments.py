"""Reading DVC experiments directly from their git commits."""

__lazy_modules__ = ["dvc.api"]

import hashlib
import io
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import dvc.api
from dvc.repo.experiments.utils import exp_refs
from dvc.scm import SCM
from ruamel.yaml import YAML

from shuffletruffle.models.dvc_cache import DIRECTORY_HASH, DvcCache
from shuffletruffle.models.model_store import RECORD_FILE, TrainingRecord, read_record
from shuffletruffle.workspace import read_git_output, run_git

MetricsByModel = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Experiment:
    """A DVC experiment, as seen from the pipeline in the directory `pipeline`."""

    pipeline: Path
    name: str
    commit: str
    baseline: str  # The commit that the experiment started from.

    @property
    def belongs_to_pipeline(self) -> bool:
        """Whether it changed this pipeline's dvc.lock. All pipelines in a repository share one list of experiments."""
        return bool(read_git_output(self.pipeline, "diff", "--name-only", self.baseline, self.commit, "--", "dvc.lock"))

    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name` at this experiment's commit, from git or from DVC's cache."""
        path = read_git_output(self.pipeline, "rev-parse", "--show-prefix") + name  # From the git repository's root.
        return dvc.api.read(path, repo=str(self.pipeline), rev=self.commit, mode="rb")

    def read_record(self, model_name: str) -> TrainingRecord | None:
        """Return the training record of `model_name` in this experiment, or None if DVC's cache does not have it."""
        stage = read_locked_stages(self.pipeline, self.commit).get(f"train@{model_name}", {})
        paths = [DvcCache(self.pipeline).list_files(out["md5"]).get(RECORD_FILE) for out in stage.get("outs", [])]
        return next((read_record(path) for path in paths if path and path.exists()), None)

    def read_params(self, commit: str) -> dict[str, Any]:
        """Return the params.yaml of `commit`."""
        return read_committed_params(self.pipeline, commit)

    def read_metrics(self, commit: str) -> MetricsByModel:
        """Return the metrics at `commit` of the models in this experiment's lineup. Those without any are omitted."""
        params = self.read_params(self.commit)
        contents = read_committed_metrics(self.pipeline, commit)
        paths = {name: f"metrics/{params['profile']}/{name}.json" for name in params["lineup"]}
        return {name: json.loads(contents[path]) for name, path in paths.items() if path in contents}

    def read_current_metrics(self) -> MetricsByModel:
        """Return the metrics that this experiment's params produced. A run with a target can leave stale ones."""
        stages = read_locked_stages(self.pipeline, self.commit)
        producers = {out["path"]: name for name, stage in stages.items() for out in stage.get("outs", [])}
        hashes = hash_committed_plans(self.pipeline, self.commit)
        hashes |= {out["path"]: out["md5"] for stage in stages.values() for out in stage.get("outs", [])}

        @cache
        def is_current(name: str) -> bool:
            deps = [dep for dep in stages[name].get("deps", []) if dep["path"] in hashes]
            parents = [producers[dep["path"]] for dep in deps if dep["path"] in producers]
            return all(dep["md5"] == hashes[dep["path"]] for dep in deps) and all(map(is_current, parents))

        current_stages = {name for name in stages if name.startswith("evaluate@") and is_current(name)}
        profile = self.read_params(self.commit)["profile"]
        return {
            name: metrics
            for name, metrics in self.read_metrics(self.commit).items()
            if producers.get(f"metrics/{profile}/{name}.json") in current_stages
        }


@cache
def read_locked_stages(pipeline: Path, commit: str) -> dict[str, Any]:
    """Return the stages in dvc.lock at `commit`. Their params, which are most of its lines, are not parsed."""
    lock_text = read_git_output(pipeline, "show", f"{commit}:./dvc.lock")
    return YAML(typ="safe").load(re.sub(r"(?m)^    params:\n(?: {6}.*\n)*", "", lock_text))["stages"]


def hash_committed_plans(pipeline: Path, commit: str) -> dict[str, str]:
    """Return the MD5 of each plan at `commit`, by path. A commit of release 0.1.0 has no plans."""
    if not (archive := run_git(pipeline, "archive", commit, "--", "plans")):
        return {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {member.name: tar.extractfile(member) for member in tar if member.isfile()}
        return {name: hashlib.md5(file.read()).hexdigest() for name, file in files.items() if file}


@cache
def read_committed_params(pipeline: Path, commit: str) -> dict[str, Any]:
    return YAML(typ="safe").load(read_git_output(pipeline, "show", f"{commit}:./params.yaml")) or {}


@cache
def read_committed_metrics(pipeline: Path, commit: str) -> dict[str, str]:
    """Return the content of each file under metrics/ at `commit`, by path."""
    contents: dict[str, str] = defaultdict(str)
    for _, path, line in search_commits(pipeline, {commit}, "metrics", ".+"):
        contents[path] += line
    return contents


def search_commits(directory: Path, commits: set[str], pathspec: str, pattern: str) -> Iterator[tuple[str, str, str]]:
    """Yield the commit, path and text of each match of the regular expression `pattern`, from one `git grep`."""
    if not commits:
        return
    options = ["--null", "--no-full-name", "--no-color", "--only-matching", "--extended-regexp"]
    for line in read_git_output(directory, "grep", *options, pattern, *commits, "--", pathspec).splitlines():
        location, *_, text = line.split("\0")
        commit, _, path = location.partition(":")
        yield commit, path, text


def list_experiments(pipeline: Path) -> list[Experiment]:
    """Return the DVC experiments of the repository that contains `pipeline`, oldest first."""
    if not read_git_output(pipeline, "rev-parse", "--git-dir"):
        return []
    # Unlike `dvc.api.exp_show`, this takes no lock and loads no experiment's stages.
    with closing(SCM(str(pipeline))) as scm:
        experiments = [Experiment(pipeline, ref.name, scm.get_ref(str(ref)), ref.baseline_sha) for ref in exp_refs(scm)]
        return sorted(experiments, key=lambda entry: (scm.resolve_commit(entry.commit).commit_time, entry.name))


def list_locked_directories(project: Path, commits: set[str]) -> dict[str, list[str]]:
    """Return, for each of `commits`, the MD5 of every directory in the dvc.lock files of `project`."""
    md5s_by_commit: dict[str, list[str]] = {commit: [] for commit in commits}
    for commit, _, md5 in search_commits(project, commits, "*dvc.lock", DIRECTORY_HASH):
        md5s_by_commit[commit].append(md5)
    return md5s_by_commit
