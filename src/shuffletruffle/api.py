"""The public functions of the `shuffletruffle` package."""

# Only `audit`, `shuffle` and `train` need these, so that `load` imports neither pandas nor Matplotlib.
__lazy_modules__ = [
    "pandas",
    "shuffletruffle.analysis.perturbations",
    "shuffletruffle.analysis.saved_outputs",
    "shuffletruffle.auditing.audit",
    "shuffletruffle.auditing.options",
    "shuffletruffle.auditing.output",
    "shuffletruffle.auditing.selection",
    "shuffletruffle.commands.project",
    "shuffletruffle.pipeline.overrides",
    "shuffletruffle.pipeline.standalone",
    "shuffletruffle.pipeline.standalone_data",
    "shuffletruffle.report.exports",
]

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from shuffletruffle.analysis.perturbations import Perturbation
from shuffletruffle.analysis.saved_outputs import OutputStore
from shuffletruffle.auditing.audit import run_audit
from shuffletruffle.auditing.options import AuditOptions, parse_data_options
from shuffletruffle.auditing.output import check_output_directory, write_audit
from shuffletruffle.auditing.selection import open_data
from shuffletruffle.commands.project import get_template_directory
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.jigsaw.storage import SOLVER_FILE, load_solver
from shuffletruffle.models.layers import OutputKind
from shuffletruffle.models.opening import ModelSpec, get_short_name, open_model, open_solver
from shuffletruffle.models.references import resolve_model
from shuffletruffle.models.storage import CODE_DIRECTORY, load_model, save_and_verify
from shuffletruffle.models.trust import get_user_trust_directory, mark_trusted
from shuffletruffle.params.base import PARAMS_FILE
from shuffletruffle.params.data import ClassOrder
from shuffletruffle.params.inputs import Interpolation
from shuffletruffle.pipeline.overrides import override_settings
from shuffletruffle.pipeline.standalone import fit_model, read_config, set_image_size, use_isolated_torch_state
from shuffletruffle.pipeline.standalone_data import read_training_data, split_training_data
from shuffletruffle.pipeline.study import combine_settings, resolve_model_class
from shuffletruffle.report.exports import build_audit_rows
from shuffletruffle.solving.invariance import attach_solver
from shuffletruffle.workspace import find_project

PathArgument = str | PathLike[str]
ImageSize = int | tuple[int, int]
ChannelValues = Sequence[float] | Tensor | np.ndarray
NamedFunctions = Mapping[str, Callable[..., Any]]
ClassNames = Sequence[str] | Mapping[Any, Any]


def load(path: PathArgument, *, trust: bool = False) -> Any:
    """Load a saved model or jigsaw solver as a frozen module in eval mode.

    `path` is its directory, or a model's reference. `trust` allows the code in that directory to run.
    """
    directory = resolve_model(Path(path))
    if (directory / SOLVER_FILE).exists():
        return load_solver(directory, trust)
    return set_display_name(load_model(directory, trust), get_short_name(path))


@torch.random.fork_rng(devices=[])
def immunise(
    model: ModelSpec,
    solver: PathArgument | JigsawSolver,
    *,
    size: ImageSize | None = None,
    resize: int | None = None,
    interpolation: Interpolation | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    classes: ClassNames | None = None,
    outputs: OutputKind | None = None,
    checkpoint: PathArgument | None = None,
    checkpoint_key: str | None = None,
    prompt: str | None = None,
    trust: bool = False,
) -> Classifier:
    """Return a copy of `model` that reassembles its input with the jigsaw `solver` before it classifies it.

    The copy is invariant to permutations of the solver's patches. `model` and the keyword arguments are as for `audit`.
    """
    checkpoint = Path(checkpoint) if checkpoint else None
    options = ModelOptions(size, resize, interpolation, mean, std, classes, outputs, checkpoint, checkpoint_key, prompt)
    solver = open_solver(solver, trust)
    invariant_model = attach_solver(open_model(model, options, trust=trust).classifier, solver)
    return set_display_name(invariant_model, f"{get_short_name(model)} (immunised)")


def set_display_name(model: Classifier, name: str) -> Classifier:
    """Give `model` the `name` that `audit` shows for it, and return `model`."""
    vars(model)["__name__"] = name
    return model


@torch.random.fork_rng(devices=[])
def save(
    model: nn.Module,
    path: PathArgument,
    *,
    size: ImageSize | None = None,
    resize: int | None = None,
    interpolation: Interpolation | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    classes: ClassNames | None = None,
    outputs: OutputKind | None = None,
) -> None:
    """Save `model` to the directory `path`, for `load` to read. `model` itself is not changed.

    `model` comes from `load` or `immunise`, possibly fine-tuned, or is any other module. The keyword arguments are as
    for `audit`.
    """
    options = ModelOptions(size, resize, interpolation, mean, std, classes, outputs)
    save_and_verify(open_model(model, options).classifier, Path(path))
    mark_trusted(Path(path) / CODE_DIRECTORY, get_user_trust_directory())


def train(
    model: str,
    data: Any,
    *,
    profile: str | None = None,
    size: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    l2_regularization: float | None = None,
    seed: int | None = None,
    validation_share: float = 0.2,
    class_order: ClassOrder | None = None,
    labels: PathArgument | None = None,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> Classifier:
    """Train a model on `data` with the pipeline's trainer. Nothing is written or logged.

    Args:
        model: An entry of `models` in the project's params.yaml or, outside a project, in the packaged one; or a name
            in the original report.
        data: Labelled images, in any form that `audit` accepts. The split that `audit` would score is not used.
        profile: It supplies the image size and the `auto` settings. By default "own", or "full" for a name in the
            original report.
        size: The side of the model's input, in pixels. The profile's patch sizes are scaled with it.
        epochs: Sets `epochs`.
        batch_size: Sets `batch_size`.
        learning_rate: Sets `lr`.
        l2_regularization: Sets `weight_decay`.
        seed: Seeds the weights, batch order, augmentation and dropout. By default `seed` in params.yaml.
        validation_share: The fraction of the training split to validate on, if the data has no split for that.
        class_order: The sort order of the classes, "text" or "numeric".
        labels: As for `audit`, like `image_column`, `label_column`, `split_column` and `encoding`.
        **settings: Any other settings of the model, such as `augment={"mix": 0.5}` or `network={"width": 64}`.

    Returns:
        The model with the weights of its best epoch, frozen and on the CPU. `history` has the metrics of each epoch.
    """
    if not isinstance(model, str):
        raise TypeError(f"`model` must be a name such as 'n_cnn', not a {type(model).__name__}")
    if not 0 < validation_share < 1:
        raise UserError(f"`validation_share` must be between 0 and 1, not {validation_share}")
    name, profile = resolve_model_class(model, profile)
    settings = combine_settings(settings, epochs, batch_size, learning_rate, l2_regularization)
    options = parse_data_options(labels, image_column, label_column, split_column, encoding, class_order)
    params_path = (find_project(Path.cwd()) or get_template_directory()) / PARAMS_FILE
    with use_isolated_torch_state() as device:
        config = read_config(params_path, name, profile or "own", seed)
        if size is not None:
            config = set_image_size(config, size)
        training = override_settings(config, name, settings)
        image_size = config.current_profile.data.image_size
        dataset = read_training_data(open_data(data, options, with_labels=True), image_size, class_order)
        train_set, validation_set = split_training_data(dataset, validation_share, config.current_profile.split.seed)
        classifier, history = fit_model(training, dataset, train_set, validation_set, device, name)
    vars(classifier)["history"] = history
    return set_display_name(classifier, name)


def shuffle[Array: (Tensor, np.ndarray)](images: Array, test: int | str, *, seed: int = 0) -> Array:
    """Return a perturbed copy of `images`: one square RGB image or a batch, with channels first or last.

    `test` is a perturbation such as "g4", or the size of the patches to shuffle. For a fixed `seed`, an image is
    perturbed in the same manner whether it is uint8 or floats from 0 to 1.
    """
    if isinstance(images, Tensor):
        array = images.detach().cpu()
        array = array.float() if array.dtype == torch.bfloat16 else array
        return torch.from_numpy(shuffle(array.numpy(), test, seed=seed)).to(images)
    perturbation = Perturbation.parse(test if isinstance(test, str) else f"p{test}")
    is_channels_first = images.shape[-3:-2] == (3,) and images.shape[-1] != 3
    pixels = np.moveaxis(images, -3, -1) if is_channels_first else images
    if pixels.ndim not in (3, 4) or pixels.shape[-3:] != (pixels.shape[-2], pixels.shape[-2], 3):
        raise ValueError(f"`images` must be square and have three channels, got shape {list(images.shape)}")
    perturbation.validate_size(pixels.shape[-2])
    batch = pixels.reshape(-1, *pixels.shape[-3:])
    perturbed = perturbation.apply_to_any_dtype(batch, seed).reshape(pixels.shape)
    return np.moveaxis(perturbed, -1, -3) if is_channels_first else perturbed


def audit(
    model: ModelSpec | list[ModelSpec] | Mapping[str, ModelSpec],
    data: Any,
    tests: Sequence[str | Callable[..., Any] | NamedFunctions] | NamedFunctions | None = None,
    *,
    out: PathArgument | None = None,
    seed: int = 0,
    repeats: int = 1,
    save_logits: bool = False,
    save_embeddings: bool = False,
    solver: PathArgument | JigsawSolver | None = None,
    bf16: bool = False,
    trust: bool = False,
    share_images: bool = False,
    size: ImageSize | None = None,
    resize: int | None = None,
    interpolation: Interpolation | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    classes: ClassNames | None = None,
    outputs: OutputKind | None = None,
    checkpoint: PathArgument | None = None,
    checkpoint_key: str | None = None,
    prompt: str | None = None,
    class_map: PathArgument | Mapping[Any, Any] | None = None,
    class_order: ClassOrder | None = None,
    subset: bool = False,
    probe: Literal["knn"] | None = None,
    split: str | None = None,
    no_labels: bool = False,
    labels: PathArgument | None = None,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
    encoding: str | None = None,
) -> "pd.DataFrame":
    """Measure how the accuracy, predictions and embeddings of models change when images are perturbed.

    Args:
        model: A saved model's directory or reference, "timm:NAME", "torchvision:NAME", "hf:REPOSITORY",
            "file.py:function", a module or another callable; or a list or dictionary of these.
        data: "cifar10", "cifar100", "hf:REPOSITORY", a directory, an .npz file, parquet files or tar shards; an array
            or tensor, or a pair of images and labels; a torch Dataset or DataLoader; or a Hugging Face data set.
        tests: Perturbations, such as ["g4", "g4+grey", "reliance"]. By default, four grid shuffles. One may also be a
            function `(image, rng)` that returns a uint8 H x W x 3 array like `image`, or a dictionary of those.
        out: The directory for the report and its files. By default nothing is written.
        seed: Seeds the perturbations.
        repeats: The number of draws of each random perturbation.
        save_logits: Write every image's logits to logits.npz in `out`.
        save_embeddings: Write every image's embedding to embeddings.npz in `out`.
        solver: A jigsaw solver. Each model is then also scored on the images that it reassembles.
        bf16: Use bfloat16 if the hardware supports it.
        trust: Let a saved model run code that is not from this project.
        share_images: Keep the example images in MLflow's copy of the report, and do not hide the local one from git.
        size: The side of the model's input, in pixels.
        resize: The shorter side before the center crop. By default the model's own, or else `size`.
        interpolation: The resize filter. By default the model's own, or else "bilinear".
        mean: The normalization mean of each channel, on a scale of 0 to 1.
        std: The normalization standard deviation of each channel, on the same scale.
        classes: The names of the model's outputs.
        outputs: What the model returns, where that cannot be detected.
        checkpoint: A .pt or .safetensors file with a fine-tuned state dict for the model.
        checkpoint_key: Which state dict to use, where `checkpoint` holds several.
        prompt: The zero-shot template, with {} for the class name.
        class_map: A map from each class of the data to the model's classes, as a dictionary or a file.
        class_order: The sort order, "text" or "numeric", that matches the data's classes to the model's outputs.
        subset: Restrict the predictions to the data's classes.
        probe: "knn" classifies each embedding by its nearest neighbors in the training split.
        split: The split to score, or "all". By default the test split, or else the validation split.
        no_labels: Ignore any labels, and count the predictions that change.
        labels: A table of a directory's images, with their labels or splits.
        image_column: The table's column of images, as a header or a 1-based index.
        label_column: The column of labels, in the same form.
        split_column: The column of split names, in the same form.
        encoding: The text encoding of the tables, if not UTF-8, UTF-16 or Windows-1252.

    Returns:
        The rows of audit.csv. `attrs["decisions"]` has the content of audit.json.
    """
    if (save_logits or save_embeddings) and not out:
        raise UserError("`save_logits` and `save_embeddings` need `out`, the directory to write to")
    checkpoint = Path(checkpoint) if checkpoint else None
    options = AuditOptions(
        tests=tests,
        seed=seed,
        repeats=repeats,
        class_map=class_map,
        solver=solver,
        bf16=bf16,
        trust=trust,
        subset=subset,
        probe=probe,
        split=split,
        no_labels=no_labels,
        draws_attention=bool(out),
        model=ModelOptions(
            size, resize, interpolation, mean, std, classes, outputs, checkpoint, checkpoint_key, prompt
        ),
        data=parse_data_options(labels, image_column, label_column, split_column, encoding, class_order),
    )
    with OutputStore(logits=save_logits, embeddings=save_embeddings) as store:
        if out:
            check_output_directory(Path(out), store)
        report_data = run_audit(model, data, options, store)
        if out:
            write_audit(report_data, store, Path(out), share_images=share_images)
    table = pd.DataFrame(build_audit_rows(report_data))
    table.attrs["decisions"] = report_data.decisions
    return table
