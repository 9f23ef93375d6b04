"""`python -m benchmarks.alone PROFILE MODEL...` trains, evaluates and records in results/, without DVC or MLflow."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import EvaluatedModel, record_model
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.shuffled_test_sets import shuffle_test_set
from shuffletruffle.data.images import Images
from shuffletruffle.data.split import compute_inputs, split_dataset
from shuffletruffle.errors import exit_with_message
from shuffletruffle.files import hash_json
from shuffletruffle.params.base import PARAMS_FILE, read_yaml
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.stage_plans import create_training_plan
from shuffletruffle.startup import configure_logging
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.classifier import compute_validation_accuracy
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.training.device import set_up_device
from shuffletruffle.workspace import get_workspace

CHECKPOINT_DIRECTORY = Path(".checkpoints/alone")


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images
    inputs: Inputs


def load_splits(pipeline: PipelineConfig) -> Splits:
    """Load and split the data set of the current profile of `pipeline`, as the data stages do."""
    dataset = pipeline.current_profile.data.load(pipeline.folder, get_workspace())
    train, validation = split_dataset(dataset, pipeline.current_profile.split)
    return Splits(train, validation, dataset.test, compute_inputs(train, dataset))


def get_checkpoint_paths(pipeline: PipelineConfig, name: str) -> dict[str, Path]:
    """Return a path per component. Models that share a component share its checkpoint, so it is trained once."""
    data_settings = pipeline.current_profile.model_dump(include={"data", "split"})
    cache_keys = create_training_plan(pipeline, name).settings["components"]
    return {
        component: CHECKPOINT_DIRECTORY / f"{hash_json([cache_key, data_settings])[:16]}.pt"
        for component, cache_key in cache_keys.items()
    }


def train_and_record(pipeline: PipelineConfig, name: str, splits: Splits) -> dict[str, Any]:
    config = pipeline.get_training_config(name)
    checkpoint_paths = get_checkpoint_paths(pipeline, name)
    model = config.build(splits.inputs)
    device = set_up_device()
    model.to(device)
    print(f"{name}: {config.model.epochs} epochs of the profile {pipeline.profile}, on {device}", flush=True)
    histories = {
        component: create_trainer(model).fit(Checkpoint(checkpoint_paths[component]))
        for component, create_trainer in create_trainer_factories(config, splits.train, splits.validation, name).items()
    }
    validation_accuracy = compute_validation_accuracy(model, splits.validation)

    test_sets = {CLEAN: splits.test}
    for patch_size in config.patch_sizes.sizes:
        test_sets[f"p{patch_size}"] = shuffle_test_set(splits.test, patch_size, pipeline.shuffle_seed)
    predictions = evaluate_model(model, test_sets, Protocol.parse(**pipeline.protocol_settings))
    evaluated = EvaluatedModel(config, model, histories, validation_accuracy, splits.test, predictions)
    return record_model(pipeline.profile, name, evaluated, f"python -m benchmarks.alone {pipeline.profile}")


def main(profile: str, names: list[str]) -> None:
    pipeline = PipelineConfig.parse(read_yaml(PARAMS_FILE) | {"profile": profile, "lineup": names})
    splits = load_splits(pipeline)
    for name in pipeline.lineup:
        print(f"{name}: {train_and_record(pipeline, name, splits)}", flush=True)
    # Deleted last, because a later model may share a component with an earlier one.
    for name in pipeline.lineup:
        for path in get_checkpoint_paths(pipeline, name).values():
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    configure_logging()
    with exit_with_message():
        main(sys.argv[1], sys.argv[2:])
