"""Finding the DVC outputs that derive from a user's images, and excluding them from `dvc push`."""

import json
import logging
from pathlib import Path

import networkx
from dvc.output import Output
from dvc.repo import Repo
from dvc.stage import Stage

from shuffletruffle.models.dvc_cache import DvcCache
from shuffletruffle.params.editing import edit_yaml

logger = logging.getLogger(__name__)

IMAGES_LABEL = "images"  # In dvc.yaml, on the outputs that may show images.
DATASET_PATHS = ["data/raw", "data/split", "data/photographs"]
DVC_FILE = Path("dvc.yaml")


def is_public_dataset(cache: DvcCache, md5: str) -> bool:
    """Return whether the summary of the dataset with `md5` marks it as public. False if it is not in `cache`."""
    summary_path = cache.list_files(md5).get("summary.json")
    if not (summary_path and summary_path.exists()):
        return False
    summary = json.loads(summary_path.read_bytes())
    return bool(summary.get("public", not summary["own"]))  # Release 0.2.0 recorded only `own`.


def find_private_stages(repo: Repo, cache: DvcCache) -> set[Stage]:
    """Return the stages that read or write a private dataset, with their data sources and descendants.

    They are those of the revision that `repo` is set to. The datasets' summaries are read from `cache`.
    """
    graph = repo.index.graph
    private_stages = set()
    for stage in repo.index.stages:
        datasets = [entry for entry in (*stage.deps, *stage.outs) if entry.def_path in DATASET_PATHS]
        if any(entry.hash_info and not is_public_dataset(cache, entry.hash_info.value) for entry in datasets):
            sources = (parent for parent in graph.successors(stage) if parent.is_data_source)
            private_stages |= {stage, *sources, *networkx.ancestors(graph, stage)}  # An edge points to a dependency.
    return private_stages


def has_images_label(out: Output) -> bool:
    """Return whether dvc.yaml gives `out` the label `images`."""
    return IMAGES_LABEL in out.annot.labels


def update_push_flags(repo: Repo, *, is_public: bool) -> None:
    """Set `push` on the outputs labelled `images` in the dvc.yaml of `repo`. DVC cannot take it from a variable.

    It is false unless the dataset `is_public` and dvc.lock names no private output that is in the cache.
    """
    if repo.config["core"].get("no_scm"):  # The demo's copy, which is never pushed.
        return
    cache = DvcCache(Path.cwd())
    private_stages = find_private_stages(repo, cache)
    outs = list(filter(has_images_label, repo.index.outs))
    cached_outs = [out for out in outs if out.hash_info and cache.get_path(out.hash_info.value).exists()]
    can_push = is_public and not any(out.stage in private_stages for out in cached_outs)
    if any(out.can_push != can_push for out in outs):
        write_push_flags(can_push=can_push)
        status = "are pushed again" if can_push else "are excluded from `dvc push`, since they show your own images"
        logger.info("%s: the outputs labelled `%s` %s.", DVC_FILE, IMAGES_LABEL, status)


def write_push_flags(*, can_push: bool) -> None:
    with edit_yaml(DVC_FILE, indent_sequences=True) as document:
        for stage in document["stages"].values():
            outs = stage.get("do", stage).get("outs", [])  # A `foreach` stage has its definition under `do`.
            out_options = [options for out in outs if isinstance(out, dict) for options in out.values()]
            for options in out_options:
                if IMAGES_LABEL in options.get("labels", []):
                    options["push"] = can_push
