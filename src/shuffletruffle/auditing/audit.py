"""The steps of an audit: open the data and the models, match their classes, score them, and build the report data."""

from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from shuffletruffle.analysis.attention_examples import draw_attention_examples
from shuffletruffle.analysis.evaluation import Evaluator, get_batch_size
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.saved_outputs import OutputRecorder, OutputStore
from shuffletruffle.auditing.audited_models import AuditedModel, Models, add_solver, open_models
from shuffletruffle.auditing.batches import BatchLoader, get_framing
from shuffletruffle.auditing.class_map import ClassMap, read_class_map
from shuffletruffle.auditing.class_matching import (
    ClassMatch,
    DataClasses,
    ModelClasses,
    index_outputs,
    list_data_classes,
    match_by_name,
    match_classes,
)
from shuffletruffle.auditing.decisions import describe_data, describe_model, describe_solver, list_notes
from shuffletruffle.auditing.inference.optimized_network import get_original_network, optimize_network
from shuffletruffle.auditing.knn_probe import fit_knn_heads
from shuffletruffle.auditing.options import AuditOptions
from shuffletruffle.auditing.pixel_scale import detect_pixel_scale
from shuffletruffle.auditing.requested_tests import resolve_tests
from shuffletruffle.auditing.scoring import ScoredImages, score_split
from shuffletruffle.auditing.selection import has_labels, is_held_out, open_data, select_split
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, ImageData, format_examples
from shuffletruffle.errors import UserError
from shuffletruffle.models.class_names import deduplicate_names
from shuffletruffle.models.opening import open_solver
from shuffletruffle.report.results import ModelResult, ReportData
from shuffletruffle.training.device import describe_device, get_training_dtype, use_device

MAX_MAIN_TESTS = 3


class AuditData(NamedTuple):
    """The data of an audit, and the split of it that is scored."""

    dataset: ImageData
    split_name: str
    split: DataSplit
    classes: DataClasses | None  # None if the images are scored without labels.
    class_map: ClassMap
    excludes_training_images: bool  # Whether to skip the images that a model was trained or validated on.


def run_audit(
    model_specs: Models, data_spec: Any, options: AuditOptions, store: OutputStore | None = None
) -> ReportData:
    """Score each of `model_specs` on one split of `data_spec`, under each perturbation in `options`.

    `store` gets the logits and embeddings.
    """
    with use_device() as device:
        uses_bf16 = options.bf16 and get_training_dtype(device) == torch.bfloat16
        data = open_audit_data(data_spec, options)
        solver = None if options.solver is None else open_solver(options.solver, options.trust)
        models = open_models(model_specs, options, list_zero_shot_classes(data, options))
        image_sizes = {model.classifier.image_size for model in models}
        protocol = Protocol(resolve_tests(options.tests, image_sizes), int(options.seed), int(options.repeats))
        require_training_image_hashes(models, data)
        loader = create_loader(models, data.split, options, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16):
            if not (store and store.saves_embeddings):  # Those are recorded by hooks on the original layers.
                for model in models:
                    optimize_network(model.classifier)
            if options.probe:
                fit_probes(loader, data)
            models = add_solver(models, solver)
            matches = {model.name: match_model(model, data, options) for model in models}
            evaluators = [
                create_evaluator(model, data.classes, matches[model.name], options, store) for model in models
            ]
            labels = data.classes.labels if data.classes else None
            scored = score_split(evaluators, loader, data.split, labels, protocol, data.excludes_training_images)
        results = [
            build_model_result(
                model, evaluator, draw_attention(model, scored, protocol) if options.draws_attention else None
            )
            for model, evaluator in zip(models, evaluators, strict=True)
        ]
    decisions = {
        "settings": {
            "tests": ", ".join(protocol.tests),
            "seed": protocol.seed,
            "repeats": protocol.repeats,
            "precision": "bf16" if uses_bf16 else "fp32",
            "device": describe_device(device),
        },
        "data": describe_data(data.dataset, data.split_name, data.classes, loader, scored),
        "solver": solver and describe_solver(solver, options.solver),
        "models": {
            model.name: describe_model(model, data.classes, matches[model.name], loader, options) for model in models
        },
    }
    report_data = build_report_data(results, data, protocol, scored, decisions)
    if options.bf16 and not uses_bf16:
        report_data.notes.append("This device has no bf16 instructions, so fp32 was used.")
    return report_data


def open_audit_data(data_spec: Any, options: AuditOptions) -> AuditData:
    dataset = open_data(data_spec, options.data, with_labels=not options.no_labels)
    split_name, split = select_split(dataset, options.split, with_labels=not options.no_labels)
    classes = find_data_classes(dataset, split_name, split, options)
    class_map: ClassMap = {}
    if classes and options.class_map:
        class_map = read_class_map(options.class_map, classes.all_names, options.data.encoding)
    excludes_training_images = not options.split and not is_held_out(dataset, split_name)
    return AuditData(dataset, split_name, split, classes, class_map, excludes_training_images)


def find_data_classes(
    dataset: ImageData, split_name: str, split: DataSplit, options: AuditOptions
) -> DataClasses | None:
    """Return the classes of `split`, or None if its images are scored without labels."""
    if not split.labels:
        raise UserError(f"{dataset.name} contains no images")
    if options.no_labels or not has_labels(split):
        if label_options := options.list_label_options():
            raise UserError(
                f"`{label_options[0]}` needs labels, but the images of {dataset.name} are scored without any"
            )
        return None
    if options.probe and (
        split_name in ("train", UNSPLIT) or "train" not in dataset.splits or not has_labels(dataset.splits["train"])
    ):
        raise UserError("`--probe knn` needs data with a labelled training split, and another split to score")
    return list_data_classes(dataset, split)


def list_zero_shot_classes(data: AuditData, options: AuditOptions) -> list[str]:
    """Return the class names for the prompts of a CLIP-style model."""
    if data.classes is None or options.probe:
        return []
    names = data.classes.names if options.subset else data.classes.all_names
    return [target for name in names for target in data.class_map.get(name, [name])]


def require_training_image_hashes(models: list[AuditedModel], data: AuditData) -> None:
    """Raise `UserError` if a model's training images must be excluded from `data`, but cannot be identified."""
    if not (data.excludes_training_images and data.classes):
        return
    for model in models:
        if model.has_private_data and model.classifier.training_image_hashes is None:
            raise UserError(
                f"{model.name} does not record which of your images it was trained on, and {data.dataset.name} has no "
                "test split. If it was trained on none of these images, pass `--split all`"
            )


def create_loader(
    models: list[AuditedModel], split: DataSplit, options: AuditOptions, device: torch.device
) -> BatchLoader:
    """Move `models` to `device` in eval mode, and return a loader that preprocesses the images of `split` for them."""
    classifiers = [model.classifier.eval().to(device) for model in models]
    # A model that stores its own black and white levels scales the pixel values itself.
    inputs_without_levels = [model.blueprint.inputs for model in classifiers if not get_framing(model).levels]
    return BatchLoader(
        classifiers,
        batch_size=min(map(get_batch_size, classifiers)),
        scale=detect_pixel_scale(split, inputs_without_levels) if inputs_without_levels else None,
        resizes_all_arrays=options.model.resize is not None,
    )


def fit_probes(loader: BatchLoader, data: AuditData) -> None:
    train_split = data.dataset.splits["train"]
    train_classes = list_data_classes(data.dataset, train_split)
    if missing_classes := set(data.classes.names if data.classes else []) - set(train_classes.names):
        raise UserError(f"`--probe knn` has no training images of {format_examples(sorted(missing_classes))}")
    fit_knn_heads(loader, train_split, train_classes.labels, train_classes.names)


def match_model(model: AuditedModel, data: AuditData, options: AuditOptions) -> ClassMatch | None:
    """Match the classes of `data` to the outputs of `model`. Return None if either has no classes."""
    if data.classes is None or not model.classifier.classes:
        return None
    if options.probe or "prompts" in model.provenance:  # The outputs were built from the data's own class names.
        model_classes = ModelClasses(model.name, model.classifier.classes, is_named=True)
        return match_by_name(data.classes, model_classes, data.class_map)
    model_classes = ModelClasses.from_model(model.name, model.classifier)
    return match_classes(data.classes, model_classes, data.class_map, options.data.class_order)


def create_evaluator(
    model: AuditedModel,
    classes: DataClasses | None,
    match: ClassMatch | None,
    options: AuditOptions,
    store: OutputStore | None,
) -> Evaluator:
    model_classes = ModelClasses.from_model(model.name, model.classifier)
    recorder = OutputRecorder(store, prefix=f"{model.name}/") if store else None
    if classes is None or match is None:
        return Evaluator(model.classifier, deduplicate_names(model_classes.names), recorder=recorder)
    class_names, output_classes = index_outputs(match, classes, model_classes, subset=options.subset)
    return Evaluator(model.classifier, class_names, output_classes, recorder)


def draw_attention(model: AuditedModel, scored: ScoredImages, protocol: Protocol) -> Figure | None:
    """Draw the attention of `model` on the examples in `scored`, beside the median shuffle of `protocol`."""
    shuffles = protocol.list_shuffles(model.classifier.image_size)
    if model.name_without_solver or not shuffles:
        return None
    shuffle = protocol.get_perturbation(shuffles[(len(shuffles) - 1) // 2])
    images = np.concatenate([batch.images[get_framing(model.classifier)] for batch in scored.examples])
    keys = [key for batch in scored.examples for key in batch.keys]
    model.classifier.network = get_original_network(model.classifier)
    return draw_attention_examples(
        model.classifier, images, shuffle.apply(images, protocol.seed, keys), shuffle.description
    )


def build_model_result(model: AuditedModel, evaluator: Evaluator, attention: Figure | None) -> ModelResult:
    blueprint = model.classifier.blueprint
    return ModelResult(
        model.name,
        evaluator.compute_predictions(),
        blueprint.inputs,
        patch_size=model.classifier.patch_size,
        has_solver=bool(model.classifier.solver),
        embeds_as_logits=blueprint.own_head and blueprint.outputs != "embeddings",
        uses_mirror=blueprint.mirror,
        attention=attention,
        name_without_solver=model.name_without_solver,
    )


def select_main_tests(protocol: Protocol, image_size: int) -> list[str]:
    """Return all tests of `protocol` if they are few, or else the middle and the last shuffle, or other test."""
    if len(protocol.tests) <= MAX_MAIN_TESTS:
        return protocol.tests
    tests = protocol.list_shuffles(image_size) or protocol.tests
    return list(dict.fromkeys([tests[len(tests) // 2 - 1], tests[-1]]))


def build_report_data(
    results: list[ModelResult], data: AuditData, protocol: Protocol, scored: ScoredImages, decisions: dict[str, Any]
) -> ReportData:
    return ReportData(
        [result for result in results if result.predictions.classes],
        embedding_results=[result for result in results if not result.predictions.classes],
        data_description=data.dataset.name,
        protocol=protocol,
        main_tests=select_main_tests(protocol, results[0].predictions.image_size),
        image_names=scored.names,
        settings=decisions["settings"],
        precision=decisions["settings"]["precision"],
        notes=list_notes(data.dataset, data.split_name, scored),
        decisions=decisions,
    )
