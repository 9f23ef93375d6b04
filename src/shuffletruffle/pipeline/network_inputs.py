"""The inputs of a network's construction, apart from its settings: files and pretrained weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.read_tracing import trace_reads
from shuffletruffle.params.inputs import Framing, Inputs
from shuffletruffle.pipeline.plans import FileDigests, hash_files
from shuffletruffle.training.config import TrainingConfig


@dataclass(frozen=True)
class NetworkInputs:
    files: FileDigests  # The network's source files, and the user's files that it reads.
    pretrained_weights: str | None  # A digest, or None if the network loads no weights.


def create_placeholder_inputs(image_size: int) -> Inputs:
    """Return dummy `Inputs` for images of `image_size`, with which a model can be built before the data is read."""
    return Inputs(framing=Framing(size=image_size, resize=image_size), mean=[0] * 3, std=[1] * 3, classes=["any"])


def trace_network_inputs(config: TrainingConfig, image_size: int) -> NetworkInputs:
    """Build the network of `config` for `image_size`, and hash what it reads. Pretrained weights are downloaded."""
    network = config.model.network
    blueprint = config.get_classifier_config().create_blueprint(create_placeholder_inputs(image_size))
    with trace_reads() as trace:
        if network.loads_weights:
            pretrained_weights = hash_pretrained_weights(blueprint)
        else:
            pretrained_weights = None
            with torch.device("meta"):
                Classifier(blueprint)
    files = [*network.list_source_files(), *map(Path, trace.list_user_paths())]
    return NetworkInputs(hash_files(files), pretrained_weights)


def hash_pretrained_weights(blueprint: Blueprint) -> str:
    """Hash the tensors that are equal in two builds with different seeds. They include all loaded weights."""

    def build_tensors(seed: int) -> dict[str, torch.Tensor]:
        torch.manual_seed(seed)
        network = Classifier(blueprint).network
        return dict(network.named_parameters()) | dict(network.named_buffers())

    first = build_tensors(seed=0)
    second = build_tensors(seed=1)
    hasher = hashlib.sha256()
    for name, tensor in first.items():
        if name in second and not torch.nn.parameter.is_lazy(tensor) and torch.equal(tensor, second[name]):
            hasher.update(name.encode())
            hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()[:12]
