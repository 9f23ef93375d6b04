"""The record of how an audit interpreted its data and models. It is written as audit.json, and shown in the report."""

import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch

from shuffletruffle.auditing.audited_models import AuditedModel
from shuffletruffle.auditing.batches import BatchLoader
from shuffletruffle.auditing.class_matching import ClassMatch, DataClasses, ModelClasses
from shuffletruffle.auditing.knn_probe import NEIGHBOR_COUNT, TEMPERATURE
from shuffletruffle.auditing.options import AuditOptions
from shuffletruffle.auditing.scoring import ScoredImages
from shuffletruffle.data.readers.image_data import UNSPLIT, Exclusion, ImageData, format_examples
from shuffletruffle.models.jigsaw.solver import JigsawSolver


def describe_data(
    data: ImageData, split_name: str, classes: DataClasses | None, loader: BatchLoader, scored: ScoredImages
) -> dict[str, Any]:
    """Return the `data` section of audit.json, for the images in `scored` from the split `split_name` of `data`."""
    return {
        "name": data.name,
        "format": data.format,
        "split": split_name,
        "other_splits": list_other_splits(data, split_name),
        "images": len(scored.names),
        "labels": data.label_source if classes else None,
        "unused_tables": data.unused_tables,
        "pixel_values": loader.scale.description if loader.scale else "as stored",
        "left_out": [
            {"what": f"{noun}s", "reason": reason, "count": len(names), "names": names}
            for noun, reason, names in list_exclusions(data, scored)
        ],
        "scored_training_images": scored.scored_training_images,
    }


def describe_model(
    model: AuditedModel,
    classes: DataClasses | None,
    match: ClassMatch | None,
    loader: BatchLoader,
    options: AuditOptions,
) -> dict[str, Any]:
    """Return the entry of `model` in audit.json: its preprocessing, its outputs, and their `match` with `classes`."""
    config = model.classifier.blueprint
    framing = config.inputs.framing
    description: dict[str, Any] = {
        "size": framing.size,
        "resize": framing.resize,
        "resized_sides": "both" if framing.squash else "shorter",
        "interpolation": framing.interpolation,
        "resizes_arrays_of_its_size": framing.size not in loader.preprocessed_sizes,
        "color_profile": framing.colour_profile,
        "levels": framing.levels and framing.levels.model_dump(),
        "mean": config.inputs.mean,
        "std": config.inputs.std,
        "outputs": config.outputs,
        "output_count": model.classifier.width if config.own_head else len(config.inputs.classes),
        **model.provenance,
        "probe": options.probe and f"{NEIGHBOR_COUNT} nearest training images, at temperature {TEMPERATURE}",
        "subset": options.subset,
        "class_matching": match and match.rule,
        "class_mapping": [],
    }
    if classes and match:
        output_names = ModelClasses.from_model(model.name, model.classifier).names
        description["class_mapping"] = [
            {"class": name, "outputs": outputs, "output_names": [output_names[output] for output in outputs]}
            for name, outputs in zip(classes.names, match.outputs, strict=True)
        ]
    return description


def describe_solver(solver: JigsawSolver, spec: Any) -> dict[str, Any]:
    """Return the `solver` section of audit.json, for the `solver` that was opened from `spec`."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in solver.state_dict().items()}
    size = solver.patch_size
    return {
        "name": "a module" if isinstance(spec, JigsawSolver) else Path(spec).name,
        "weights_sha256": hashlib.sha256(safetensors.torch.save(weights)).hexdigest(),
        "patch_size": size,
        **solver.settings.model_dump(),
        "limits": f"It undoes only shuffles that keep the {size}-pixel patches whole, and no other perturbation. "
        "It also rearranges the original images, so it can lower their accuracy.",
    }


def list_other_splits(data: ImageData, split_name: str) -> list[str]:
    return [] if split_name == UNSPLIT else [name for name in data.splits if name != split_name]


def list_exclusions(data: ImageData, scored: ScoredImages) -> list[Exclusion]:
    exclusions = [
        Exclusion("image", "a model was trained or validated on them", scored.excluded_training_images),
        Exclusion("image", "no class", scored.unlabelled),
        *data.exclusions,
        Exclusion("class name", "its directory has no images", data.empty_classes),
    ]
    return [exclusion for exclusion in exclusions if exclusion.names]


def list_notes(data: ImageData, split_name: str, scored: ScoredImages) -> list[str]:
    """Return the report's notes on the splits, images and label tables of `data` that were not used."""
    notes = [f"Left out {exclusion.describe()}." for exclusion in list_exclusions(data, scored)]
    if other_splits := list_other_splits(data, split_name):
        notes.insert(0, f"The {split_name} split was scored. Other splits: {', '.join(other_splits)}.")
    if data.unused_tables and data.label_source:
        tables = format_examples(data.unused_tables)
        notes.append(f"No labels were read from {tables}. To use a table, pass `--labels FILE`.")
    if count := len(scored.scored_training_images):
        notes.append(f"{count:,} of the scored images are identical to one that a model was trained or validated on.")
    return notes
