"""Train one model of the lineup."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from shuffletruffle.data.images import Images, hash_images
from shuffletruffle.files import read_json
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.pipeline.network_inputs import trace_network_inputs
from shuffletruffle.pipeline.stage import StageContext, StalePlanError, run
from shuffletruffle.pipeline.train_job import Component, TrainingJob, run_training_job
from shuffletruffle.tracking.datasets import build_split_tags
from shuffletruffle.training.classifier import compute_validation_accuracy
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.device import set_up_device
from shuffletruffle.training.loop import Trainer


def main(
    split_directory: Path,
    output_directory: Path,
    *,
    name: str,
    config: TrainingConfig,
    tags: dict[str, str],
    has_public_data: bool,
    pretrained_weights: str | None,
    components: dict[str, str],
    context: StageContext,
) -> None:
    """`pretrained_weights` is their planned digest, and `components` has the plan digest of each component."""
    train_path = split_directory / "train.npz"
    validation_path = split_directory / "validation.npz"
    inputs_path = split_directory / "inputs.json"

    @cache
    def load_splits() -> tuple[Images, Images]:
        return Images.load(train_path), Images.load(validation_path)

    def build_model() -> Classifier:
        inputs = Inputs.model_validate(read_json(inputs_path))
        if pretrained_weights:
            traced = trace_network_inputs(config, inputs.framing.size)
            if traced.pretrained_weights != pretrained_weights or traced.files.keys() - context.plan.code.keys():
                raise StalePlanError(f"{name}: the weights or files that its network reads keep changing")
        model = config.build(inputs).to(set_up_device())
        if not has_public_data:
            model.training_image_hashes = hash_images(image for images in load_splits() for image in images.data)
        return model

    def create_trainer(component: str, model: Classifier) -> Trainer:
        images, validation = load_splits()
        return create_trainer_factories(config, images, validation, name)[component](model)

    split_tags = build_split_tags(train=count_images(train_path), validation=count_images(validation_path))
    job = TrainingJob(
        name,
        experiment="shuffletruffle",
        context=context,
        data_files=[train_path, validation_path, inputs_path],
        has_public_data=has_public_data,
        params=config.to_params(),
        tags=tags | split_tags | {"family": config.model.network.family, "variant": config.model.variant},
        build_model=build_model,
        components={key: Component(digest, partial(create_trainer, key)) for key, digest in components.items()},
        validate=lambda model: compute_validation_accuracy(model, load_splits()[1]),
    )
    run_training_job(job, output_directory)


def count_images(split_path: Path) -> int:
    with np.load(split_path) as arrays:  # Only the labels are read.
        return len(arrays["labels"])


if __name__ == "__main__":
    run(main)
