"""Restoring the runs that MLflow lacks, from the model store and from DVC's outputs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from shuffletruffle.models.dvc_cache import DvcCache, find_pipelines
from shuffletruffle.models.model_store import StoredModel, get_identity, list_stored_models
from shuffletruffle.pipeline.experiments import list_experiments, list_locked_directories
from shuffletruffle.privacy import may_show_images
from shuffletruffle.tracking.provenance import Origin
from shuffletruffle.tracking.run_index import RunIndex
from shuffletruffle.tracking.runs import relocate_experiments
from shuffletruffle.tracking.stage_results import MANIFEST_FILE, StageResult, list_workspace_results, read_manifest
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.tracking.sync import RunRecord, sync_runs

ModelsByIdentity = dict[tuple[str, str], StoredModel]
CachedResults = dict[str, list[StageResult]]  # By the MD5 of the output directory.


def restore_runs(project: Path, store: TrackingStore, *, share_images: bool = False) -> None:
    """Log to `store` whatever it lacks of the models and results of `project`. See `sync_runs` for `share_images`."""
    workspace_results: list[StageResult] = []
    cached_results: CachedResults = {}
    for pipeline in find_pipelines(project):
        cache = DvcCache(pipeline)
        cache.import_models()
        workspace_results += list_workspace_results(pipeline)
        cached_results |= read_cached_results(cache)
    models = {get_identity(model.record): model for model in list_stored_models()}
    index = RunIndex(store)
    records = chain(
        generate_model_records(index, models, workspace_results, cached_results),
        generate_experiment_records(index, models, project, cached_results),
    )
    with store.report_errors():
        relocate_experiments(store)
        sync_runs(index, records, share_images=share_images)


def read_cached_results(cache: DvcCache) -> CachedResults:
    """Return the results in the directories of `cache` that are complete, except for withheld images."""
    return {
        md5: read_manifest(files)
        for md5, files in cache.directories.items()
        if MANIFEST_FILE in files and all(file.exists() or may_show_images(name) for name, file in files.items())
    }


def generate_model_records(
    index: RunIndex, models: ModelsByIdentity, workspace_results: list[StageResult], cached_results: CachedResults
) -> Iterator[RunRecord]:
    """Yield each model and its results. `workspace_results` replace the workspace's older ones; others fill gaps."""
    results_by_model = defaultdict(list)
    for result in chain(workspace_results, *cached_results.values()):
        results_by_model[result.model_identity].append(result)
    replacing_ids = {id(result) for result in workspace_results if result.origin == Origin()}
    for identity, model in models.items():
        yield RunRecord(model)
        results = results_by_model[identity]
        for result in sorted(results, key=lambda result: result.is_shared):
            if not result.is_shared or index.find_run(model.record, result.origin):
                yield RunRecord(model, result, results, replace=id(result) in replacing_ids)


def generate_experiment_records(
    index: RunIndex, models: ModelsByIdentity, project: Path, cached_results: CachedResults
) -> Iterator[RunRecord]:
    """Yield the changed results of each DVC experiment that has no run, as when the run cache supplied its outputs."""
    origins = index.list_origins()
    experiments = [entry for entry in list_experiments(project) if Origin(entry.name, entry.baseline) not in origins]
    commits = {commit for experiment in experiments for commit in (experiment.baseline, experiment.commit)}
    results_by_commit = {
        commit: [result for md5 in set(md5s) for result in cached_results.get(md5, [])]
        for commit, md5s in list_locked_directories(project, commits).items()
    }
    for experiment in experiments:
        baseline = {(result.model_identity, result.digest) for result in results_by_commit[experiment.baseline]}
        results = [result for result in results_by_commit[experiment.commit] if result.model_identity in models]
        changed_results = [result for result in results if (result.model_identity, result.digest) not in baseline]
        for result in [result for result in changed_results if not result.is_shared] or changed_results:
            yield RunRecord(
                models[result.model_identity],
                replace(result, origin=Origin(experiment.name, experiment.baseline)),
                [other for other in results if other.model_identity == result.model_identity],
            )
