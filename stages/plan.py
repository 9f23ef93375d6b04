"""Validate params.yaml, and write the other stages' plans. Runs first, so that it fails before DVC deletes outputs."""

from dvc.repo import Repo

from shuffletruffle.params.base import PARAMS_FILE, read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.planning import PipelinePlans, run_planner
from shuffletruffle.pipeline.preflight import run_preflight_checks
from shuffletruffle.pipeline.private_outputs import update_push_flags
from shuffletruffle.pipeline.stage_plans import create_stage_plans
from shuffletruffle.pipeline.user_images import exclude_images_from_git, hash_unwatched_images

STAGES = ["fetch_cifar", "split_and_norm", "make_shuffled_tests", "train", "evaluate", "pca", "report"]


def create_plans(repo: Repo) -> PipelinePlans:
    params = read_yaml(PARAMS_FILE)
    # This precedes validation, so that it applies even to invalid params. DVC has already resolved this key.
    exclude_images_from_git(str(params["folder"]["path"]))
    config = PipelineConfig.parse(params)
    run_preflight_checks(config)
    print_unused_params(config)
    source = config.current_profile.data
    update_push_flags(repo, is_public=source.is_public)
    directory_hash = hash_unwatched_images(repo, config.folder.path) if source.reads_user_data else None
    return PipelinePlans(
        create_stage_plans(config, directory_hash),
        reads_local_files=source.reads_user_data,
        has_unwatched_data=bool(directory_hash),
    )


def print_unused_params(config: PipelineConfig) -> None:
    source = config.current_profile.data
    if config.folder.path != "images" and not source.reads_user_data:
        print(f"note: profile {config.profile} reads {source.source}, not folder.path. Try profile own")
    for name in config.lineup:
        for override in config.describe_overrides(name):
            print(f"note: {override}")


if __name__ == "__main__":
    run_planner(create_plans, STAGES)
