"""The `predict` command, which prints the predicted classes and probabilities of image files."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from tabulate import tabulate

from shuffletruffle.analysis.evaluation import get_batch_size, require_valid_outputs
from shuffletruffle.data.loading import create_samples, list_image_files, load_image, map_samples
from shuffletruffle.errors import UserError
from shuffletruffle.models.class_names import list_class_names
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.config import ModelOptions, UnknownPreprocessingError
from shuffletruffle.models.opening import open_model
from shuffletruffle.training.device import set_up_device

Ranking = list[tuple[str, float]]  # Classes and their probabilities, in descending order.


def show_predictions(spec: str, paths: list[Path], top_k: int, *, as_json: bool, trust: bool) -> None:
    """Print the `top_k` classes that the model `spec` predicts for the images in `paths`, or all if `as_json`."""
    files = list_image_files(paths)
    try:
        model = open_model(spec, ModelOptions(), trust=trust).classifier
    except UnknownPreprocessingError as error:
        raise UserError(
            f"{spec} does not specify its preprocessing. Give it `size`, `mean` and `std` attributes"
        ) from error
    if not model.classes:
        raise UserError(f"{spec} outputs embeddings, and has no classes to predict")
    if as_json:
        print_json(rank_classes(model, files, len(model.classes)))
        return
    rows = []
    for image_name, ranking in rank_classes(model, files, top_k):
        (predicted_class, probability), *others = ranking
        alternatives = ", ".join(f"{name} {value:.1%}" for name, value in others)
        rows.append([image_name, predicted_class, f"{probability:.1%}", alternatives])
    print(tabulate(rows, ["image", "class", "probability", "alternatives"], disable_numparse=True))


@torch.no_grad()
def rank_classes(model: Classifier, files: list[Path], top_k: int) -> Iterator[tuple[str, Ranking]]:
    """Yield the name of each of `files`, and its `top_k` most probable classes."""
    model = model.to(set_up_device())
    classes = list_class_names(model)
    framing = model.blueprint.inputs.framing
    images = map_samples(lambda sample: (sample.name, load_image(sample, framing)), create_samples(files))
    for batch in batched(images, get_batch_size(model)):
        names, pixels = zip(*batch, strict=True)
        logits = model(np.stack(pixels))
        require_valid_outputs(logits)
        probabilities, class_indices = logits.softmax(1).sort(descending=True, stable=True)
        rows = zip(names, probabilities[:, :top_k].tolist(), class_indices[:, :top_k].tolist(), strict=True)
        for name, values, indices in rows:
            yield name, [(classes[index], value) for index, value in zip(indices, values, strict=True)]


def print_json(rankings: Iterator[tuple[str, Ranking]]) -> None:
    """Buffer `rankings` in a temporary file, so that memory use is constant and an error prints no partial JSON."""
    with TemporaryFile("w+") as file:
        for index, (image, ranking) in enumerate(rankings):
            probabilities = {name: round(probability, 6) for name, probability in ranking}
            entry = json.dumps({"image": image, "class": ranking[0][0], "probabilities": probabilities}, indent=2)
            file.write((",\n" if index else "[\n") + textwrap.indent(entry, "  "))
        file.write("\n]\n")
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout)
