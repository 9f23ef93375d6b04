"""Opening a model from any supported specification: a directory, a reference, a library's name or a callable."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.config import (
    ModelConfig,
    ModelOptions,
    build_classifier,
    parse_classes,
    resolve_inputs,
)
from shuffletruffle.models.external.initialization import ZeroInitialization
from shuffletruffle.models.external.modules import wrap_callable
from shuffletruffle.models.external.timm_models import load_timm_model
from shuffletruffle.models.external.torchvision_models import load_torchvision_model
from shuffletruffle.models.external.transformers_models import load_transformers_model
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.jigsaw.storage import load_solver
from shuffletruffle.models.kinds.custom import Custom
from shuffletruffle.models.kinds.timm import Timm
from shuffletruffle.models.model_store import MODEL_FILE, RECORD_FILE, read_record
from shuffletruffle.models.network import Network
from shuffletruffle.models.references import resolve_model
from shuffletruffle.models.storage import load_model

ModelSpec = str | PathLike[str] | Callable[..., Any]
LIBRARIES = ("timm", "torchvision", "hf")
MODEL_FORMS = (
    "A model is a saved model's directory, a reference that `shuffletruffle models` lists, timm:NAME, "
    "timm:hf-hub:REPOSITORY, torchvision:NAME, hf:REPOSITORY, hf:DIRECTORY or file.py:function. "
    "From Python, it may also be a module or any other callable"
)


@dataclass(frozen=True)
class OpenedModel:
    classifier: Classifier
    provenance: dict[str, Any] = field(default_factory=dict)  # Where its settings and weights came from.
    has_private_data: bool = False  # Whether the pipeline trained it on a user's own images.


def open_model(
    spec: ModelSpec, options: ModelOptions, *, trust: bool = False, data_classes: list[str] | None = None
) -> OpenedModel:
    """Open the model `spec`, with `options` applied.

    A CLIP-style model becomes a zero-shot classifier of `data_classes`. `trust` lets a saved model's code run.
    """
    if isinstance(spec, Classifier):
        return OpenedModel(apply_options(deepcopy(spec), options, "the model"), {"preprocessing": "saved with it"})
    if not (callable(spec) or isinstance(spec, str | PathLike)):
        raise UserError(f"cannot use a {type(spec).__name__} as a model. {MODEL_FORMS}")
    if not (is_user_code(spec) or get_library(spec)):
        return open_saved_model(Path(str(spec)), options, trust)
    return open_external_model(spec, options, data_classes or [])


def open_solver(spec: str | PathLike[str] | JigsawSolver, trust: bool) -> JigsawSolver:
    """Open `spec`: a jigsaw solver, or the directory or reference of a solver or of a model that has one."""
    return spec if isinstance(spec, JigsawSolver) else load_solver(resolve_model(Path(spec)), trust)


def open_external_model(spec: ModelSpec, options: ModelOptions, data_classes: list[str]) -> OpenedModel:
    name = get_short_name(spec)
    try:
        network, config = load_external_model(spec, options, data_classes)
    except ValueError as error:
        hint = "" if callable(spec) else f"\n{MODEL_FORMS}"
        raise UserError(f"{name}: {error}{hint}") from error
    provenance: dict[str, Any] = {"preprocessing": config.origin, "options": options.list_set_options()}
    if options.checkpoint:
        provenance |= {"checkpoint": options.checkpoint.name, "checkpoint_sha256": compute_sha256(options.checkpoint)}
    if config.prompts:
        provenance["prompts"] = config.prompts
    with ZeroInitialization() if isinstance(network, Timm) else nullcontext():
        return OpenedModel(build_classifier(name, network, config, options), provenance)


def load_external_model(spec: ModelSpec, options: ModelOptions, data_classes: list[str]) -> tuple[Network, ModelConfig]:
    if callable(spec):
        return wrap_callable(spec, options, data_classes)
    name = str(spec).partition(":")[2]
    match get_library(spec):
        case "timm":
            return load_timm_model(name, options)
        case "torchvision":
            return load_torchvision_model(name, options)
        case "hf":
            return load_transformers_model(name, options, data_classes)
    network = Custom(kind="custom", target=str(spec))
    with network.import_from_project():
        model = network.create_module(size=0)
        if not callable(model):
            raise ValueError(f"the function must return a torch module or another callable, not {type(model).__name__}")
        return wrap_callable(model, options, data_classes)


def open_saved_model(path: Path, options: ModelOptions, trust: bool) -> OpenedModel:
    try:
        directory = resolve_model(path)
    except UserError as error:
        raise UserError(f"there is no model {path}. {MODEL_FORMS}") from error
    if not (directory / MODEL_FILE).is_file():
        hint = "For a file of weights, name its architecture and pass `--checkpoint`. " if directory.is_file() else ""
        raise UserError(f"{path} is not a saved model, which would contain {MODEL_FILE}. {hint}{MODEL_FORMS}")
    model = apply_options(load_model(directory, trust), options, str(path))
    provenance = {"preprocessing": "saved with it", "options": options.list_set_options()}
    return OpenedModel(model, provenance, has_private_data(directory))


def has_private_data(directory: Path) -> bool:
    if not (directory / RECORD_FILE).exists():
        return False
    record = read_record(directory / RECORD_FILE)
    if record["key"] is None:  # Up to release 0.2.0, a record names only the study's sources.
        return record["tags"].get("data") in ("folder", "npz")
    return not record["public_data"]


def apply_options(model: Classifier, options: ModelOptions, name: str) -> Classifier:
    """Override the resizing and class names of the saved `model`. Its weights depend on every other setting."""
    if not options.list_set_options():
        return model
    saved = model.blueprint.inputs
    try:
        inputs = resolve_inputs(name, ModelConfig("", saved.framing.model_dump(), saved.mean, saved.std), options)
        classes = model.classes if options.classes is None else parse_classes(options.classes)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from error
    conflicts = {
        "size": inputs.framing.size != saved.framing.size,
        "mean": inputs.mean != saved.mean,
        "std": inputs.std != saved.std,
        "classes": len(classes) != len(model.classes),
        "outputs": options.outputs not in (None, model.blueprint.outputs),
        "checkpoint": options.checkpoint,
    }
    if conflicting_options := [option for option, has_conflict in conflicts.items() if has_conflict]:
        raise UserError(f"`{conflicting_options[0]}` conflicts with the settings saved with {name}. Omit it")
    model.classes = classes
    model.blueprint = model.blueprint.model_copy(update={"inputs": inputs.model_copy(update={"classes": classes})})
    return model


def get_library(spec: ModelSpec) -> str | None:
    """Return the library prefix of `spec`, such as "timm", if it has one."""
    prefix, separator, _ = str(spec).partition(":")
    return prefix if separator and prefix in LIBRARIES and not callable(spec) else None


def is_user_code(spec: ModelSpec) -> bool:
    """Return whether `spec` is the user's own code: `file.py:function`, or a callable other than a `Classifier`."""
    if callable(spec):
        return not isinstance(spec, Classifier)
    return ".py:" in str(spec) and not get_library(spec)


def get_short_name(spec: ModelSpec) -> str:
    """Return a display name for `spec`, without its library prefix or parent directories."""
    if callable(spec):
        return getattr(spec, "__name__", type(spec).__name__)
    path = str(spec).partition(":")[2] if get_library(spec) else str(spec)
    return Path(path).name or str(spec)
