"""Opening and naming the models of an audit, and adding their copies with a jigsaw solver."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shuffletruffle.auditing.options import AuditOptions
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.opening import MODEL_FORMS, ModelSpec, get_short_name, is_user_code, open_model
from shuffletruffle.solving.invariance import attach_solver

Models = ModelSpec | list[ModelSpec] | tuple[ModelSpec, ...] | Mapping[str, ModelSpec]


@dataclass(frozen=True)
class AuditedModel:
    name: str
    classifier: Classifier
    provenance: dict[str, Any]
    has_private_data: bool
    name_without_solver: str | None = None  # For a copy with a jigsaw solver, the name of the original.


def open_models(models: Models, options: AuditOptions, data_classes: list[str]) -> list[AuditedModel]:
    """Open each of `models`. A CLIP-style model gets a prompt for each of `data_classes`.

    If some of `models` are a user's own code, `options.model` applies only to those, apart from its prompt.
    """
    specs = assign_model_names(models)
    configured_names = [name for name, spec in specs.items() if is_user_code(spec)] or list(specs)
    if options.model.checkpoint and len(configured_names) > 1:
        raise UserError(f"`--checkpoint` could be for {' or '.join(configured_names)}. Audit them one at a time")
    audited_models = []
    for name, spec in specs.items():
        model_options = options.model if name in configured_names else ModelOptions(prompt=options.model.prompt)
        if options.probe and is_user_code(spec) and not model_options.outputs:
            model_options = replace(model_options, outputs="embeddings", classes=None)
        model = open_model(spec, model_options, trust=options.trust, data_classes=data_classes)
        audited_models.append(AuditedModel(name, model.classifier, model.provenance, model.has_private_data))
    if options.model.prompt and not any("prompts" in model.provenance for model in audited_models):
        raise UserError("`--prompt` applies only to a CLIP-style model that is scored zero-shot")
    return audited_models


def assign_model_names(models: Models) -> dict[str, ModelSpec]:
    """Return `models` by unique name: the short name if that is unique, or else the full spec or a numbered name."""
    specs = list(models) if isinstance(models, Mapping | list | tuple) else [models]
    if not specs:
        raise UserError(f"there is no model to audit. {MODEL_FORMS}")
    if isinstance(models, Mapping):
        return {str(name): spec for name, spec in models.items()}
    short_names = list(map(get_short_name, specs))
    names = [
        short_name if short_names.count(short_name) == 1 or callable(spec) else str(spec)
        for short_name, spec in zip(short_names, specs, strict=True)
    ]
    occurrences: Counter[str] = Counter()
    named_specs = {}
    for name, spec in zip(names, specs, strict=True):
        occurrences[name] += 1
        named_specs[name if names.count(name) == 1 else f"{name} {occurrences[name]}"] = spec
    return named_specs


def add_solver(models: list[AuditedModel], solver: JigsawSolver | None) -> list[AuditedModel]:
    """Return `models`, each followed by a copy with `solver`. A model that is invariant without a solver gets none."""
    extended = []
    for model in models:
        extended.append(model)
        if solver and (model.classifier.solver or not model.classifier.patch_size):
            classifier = attach_solver(model.classifier, solver)
            extended.append(
                replace(model, name=f"{model.name}+solver", classifier=classifier, name_without_solver=model.name)
            )
    if len({model.name for model in extended}) < len(extended):
        raise UserError('a model has the name of another\'s copy with the solver, which ends in "+solver". Rename it')
    return extended
