"""Matching the data's classes to a model's outputs. docs/audit.md states the rules."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shuffletruffle.analysis.evaluation import IGNORED_OUTPUT
from shuffletruffle.auditing.class_map import ClassMap, normalize_name
from shuffletruffle.data.readers.image_data import DataSplit, ImageData
from shuffletruffle.data.split_assignment import sort_classes
from shuffletruffle.errors import UserError
from shuffletruffle.models.class_names import deduplicate_names, has_named_classes
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.imagenet import (
    HOMONYMS,
    NUMBER_PREFIX,
    WORDNET_ID,
    are_imagenet_classes,
    list_imagenet_classes,
)
from shuffletruffle.params.base import suggest_matches
from shuffletruffle.params.data import ClassOrder

MAX_REPORTED_ERRORS = 10
ORDER_ADVICE = "Pass `--class-order numeric` (0, 1, 2), `--class-order text` (0, 1, 10) or `--classes FILE`"


@dataclass(frozen=True)
class DataClasses:
    labels: list[str | int]  # The distinct labels of the scored images.
    names: list[str]  # One for each of `labels`.
    all_names: list[str]  # Includes the classes of the other splits, and declared classes without images.
    has_indices: bool  # Whether `labels` are integers that the data itself assigns.
    has_declared_names: bool  # Whether the data names those integers.
    ids: dict[str, str] = field(default_factory=dict)  # By name, if a label table also numbers the classes.


def list_data_classes(data: ImageData, split: DataSplit) -> DataClasses:
    """Return the sorted classes of `split`, along with all the class names of `data`."""
    labels = sort_classes({label for label in split.labels if label is not None}, None)
    has_indices = all(isinstance(label, int) for label in labels)
    names = list(map(data.get_class_name, labels))
    if has_indices and data.class_names:
        return DataClasses(labels, names, data.class_names, has_indices, has_declared_names=True)
    # A split may lack some of the classes. In slow formats, the other splits are read only if labels may be 1-based.
    reads_other_splits = data.format in ("directory", "npz", "parquet") or labels[0] == 1
    other_splits = data.splits.values() if reads_other_splits else []
    all_labels = {*labels, *(label for other in other_splits for label in other.labels if label is not None)}
    all_names = list(map(str, sort_classes(all_labels, None)))
    return DataClasses(labels, names, all_names, has_indices, has_declared_names=False, ids=data.class_ids)


class ClassMatch(NamedTuple):
    outputs: list[list[int]]  # For each of the data's labels, the model's outputs that count as correct.
    rule: str  # How they were matched, such as "by name".


class AliasIndex(NamedTuple):
    """A model's outputs by alias. The fields are in order of precedence, and the last three have normalized keys."""

    name: dict[str, list[int]]
    first_synonym: dict[str, list[int]]
    normalized_name: dict[str, list[int]]
    normalized_first_synonym: dict[str, list[int]]
    normalized_synonyms: dict[str, list[int]]  # Includes the WordNet ids.


@dataclass(frozen=True)
class ModelClasses:
    model_name: str
    declared_names: list[str]
    is_named: bool  # False if `declared_names` are only placeholders: the output indices.

    @classmethod
    def from_model(cls, name: str, model: Classifier) -> "ModelClasses":
        """Return the classes of `model`, which error messages call `name`."""
        return cls(name, model.classes, is_named=has_named_classes(model))

    @cached_property
    def is_imagenet(self) -> bool:
        return self.is_named and are_imagenet_classes(self.declared_names)

    @cached_property
    def names(self) -> list[str]:
        """The output names. Unnamed outputs get ImageNet's names, if an ImageNet variant has as many classes."""
        if self.is_named:
            return self.declared_names
        return list_imagenet_classes(len(self.declared_names)) or self.declared_names

    @cached_property
    def aliases(self) -> AliasIndex:
        reference_names = list_imagenet_classes(len(self.names)) if self.is_imagenet else self.names
        aliases = AliasIndex._make(defaultdict(list) for _ in AliasIndex._fields)
        for output, (name, reference_name) in enumerate(zip(self.names, reference_names, strict=True)):
            synonyms = [*name.split(", "), *reference_name.split(", ")]
            synonyms += HOMONYMS.get(synonyms[-1], [])
            aliases.name[name].append(output)
            aliases.first_synonym[synonyms[0]].append(output)
            aliases.normalized_name[normalize_name(name)].append(output)
            aliases.normalized_first_synonym[normalize_name(synonyms[0])].append(output)
            for synonym in set(map(normalize_name, synonyms)):
                aliases.normalized_synonyms[synonym].append(output)
        return aliases

    def find_outputs(self, name: str) -> list[int]:
        """Return the indices of the outputs that the class `name` may refer to."""
        aliases = self.aliases
        if (wordnet_id := WORDNET_ID.search(name)) and wordnet_id[0] in aliases.normalized_synonyms:
            return aliases.name.get(name) or aliases.normalized_synonyms[wordnet_id[0]]
        for spelling in (name, name.partition(", ")[0], NUMBER_PREFIX.sub("", name)):
            normalized = normalize_name(spelling)
            outputs = (
                aliases.name.get(spelling)
                or aliases.first_synonym.get(spelling)
                or aliases.normalized_name.get(normalized)
                or aliases.normalized_first_synonym.get(normalized)
                or aliases.normalized_synonyms.get(normalized)
            )
            if outputs:
                return outputs
        return []


def match_classes(data: DataClasses, model: ModelClasses, class_map: ClassMap, order: ClassOrder | None) -> ClassMatch:
    """Match `data` to `model` by the first rule that applies: `class_map`, then `order`, then the automatic rules."""
    if class_map:
        return match_by_name(data, model, class_map)
    if order:
        return match_by_order(data, model, order)
    has_same_count = len(data.all_names) == len(model.names)
    if data.has_declared_names and has_same_count and all(map(are_imagenet_classes, [data.all_names, model.names])):
        return match_by_index(data.labels, model)  # Libraries spell a few of the names differently.
    if model.is_named and set(data.names) <= set(model.names):
        return match_by_name(data, model, {})
    if all(name.removeprefix("-").isdecimal() for name in data.names):
        return match_numeric_classes(data, model)
    if not model.is_named and has_same_count and not any(map(model.find_outputs, data.names)):
        if sorted(data.ids) != sorted(data.ids, key=lambda name: int(data.ids[name])):
            raise UserError(
                f"{model.model_name} has no class names, and the label table's class ids are not in the order of its "
                "sorted class names. To match by id, pass the ids' `--label-column`. "
                "To match by sorted name, pass `--class-order text`"
            )
        return match_by_index(data.labels, model) if data.has_indices else match_by_order(data, model, "text")
    return match_by_name(data, model, {})


def match_numeric_classes(data: DataClasses, model: ModelClasses) -> ClassMatch:
    """Match classes whose names are all integers, or raise `UserError` if their meaning is ambiguous."""
    numbers = sorted(map(int, data.all_names))
    lowest, highest = numbers[0], numbers[-1]
    output_count = len(model.names)
    if model.is_imagenet:
        is_consecutive = highest - lowest < len(numbers)
        if len(numbers) < output_count and lowest <= 1 and is_consecutive:
            raise UserError(
                f"the labels {lowest} to {highest} could be the data's own numbering, or indices of "
                f"{model.model_name}'s ImageNet classes. "
                "For indices pass `--class-order numeric`, or else `--classes FILE`"
            )
        return match_by_index([int(name) for name in data.names], model)
    are_in_range = lowest >= 0 and highest < output_count
    if data.has_indices and (len(numbers) == output_count if data.has_declared_names else are_in_range):
        return match_by_index(data.labels, model)
    orders_agree = sort_classes(data.all_names, "text") == sort_classes(data.all_names, "numeric")
    is_unambiguous = len(numbers) == output_count or (lowest == 0 and output_count <= 10)
    if not model.is_named and not data.has_indices and orders_agree and is_unambiguous:
        return match_by_order(data, model, "numeric")
    raise UserError(
        f"cannot tell how the classes {lowest} to {highest} map to the {output_count:,} outputs of "
        f"{model.model_name}. {ORDER_ADVICE}"
    )


def match_by_order(data: DataClasses, model: ModelClasses, order: ClassOrder) -> ClassMatch:
    """Match the sorted classes to the outputs in turn. If their counts differ, a numeric class is an output index."""
    if order == "numeric" and data.has_declared_names and not all(map(str.isdecimal, data.names)):
        return match_by_index(data.labels, model)
    ranks = {name: rank for rank, name in enumerate(sort_classes(data.all_names, order))}
    if len(ranks) == len(model.names):
        return ClassMatch([[ranks[name]] for name in data.names], f"in {order} order")
    if order == "numeric":
        return match_by_index([int(name) for name in data.names], model)
    raise UserError(
        f"`--class-order text` needs a class for each of the {len(model.names):,} outputs of {model.model_name}, "
        f"but the data has {len(ranks):,}. Map them with `--classes FILE`"
    )


def match_by_index(labels: list[int] | list[str | int], model: ModelClasses) -> ClassMatch:
    output_count = len(model.names)
    for label in labels:
        if not 0 <= int(label) < output_count:
            raise UserError(
                f"the label {label} is out of range for {model.model_name}'s {output_count:,} outputs. {ORDER_ADVICE}"
            )
    return ClassMatch([[int(label)] for label in labels], "by index")


def match_by_name(data: DataClasses, model: ModelClasses, class_map: ClassMap) -> ClassMatch:
    """Match each class of `data` to the outputs of `model` that its entry in `class_map`, or else its name, selects."""
    class_index_by_output: dict[int, int] = {}
    unknown_names, conflicts = [], []
    for class_index, (label, name) in enumerate(zip(data.labels, data.names, strict=True)):
        for target in class_map.get(name, [name]):
            outputs = resolve_target(target, model, allows_index=name in class_map)
            if label in outputs and len(data.all_names) == len(model.names):  # The label disambiguates equal names.
                outputs = [int(label)]
            if not outputs:
                unknown_names.append(target)
            elif len(outputs) > 1:
                candidates = " or ".join(f"{model.names[output]!r} ({output})" for output in outputs)
                conflicts.append(f"{target!r} could be {candidates}")
            elif (first_index := class_index_by_output.setdefault(outputs[0], class_index)) != class_index:
                conflicts.append(f"{name!r} and {data.names[first_index]!r} both match {model.names[outputs[0]]!r}")
    if unknown_names or conflicts:
        raise UserError(describe_mismatch(model, unknown_names, conflicts))
    class_outputs: list[list[int]] = [[] for _ in data.labels]
    for output, class_index in class_index_by_output.items():
        class_outputs[class_index].append(output)
    return ClassMatch(class_outputs, "by the class map" if class_map else "by name")


def resolve_target(target: str, model: ModelClasses, *, allows_index: bool) -> list[int]:
    """Return the outputs of `model` named `target`. With `allows_index`, any other number is an output index."""
    outputs = model.find_outputs(target) if model.is_named or not target.isdecimal() else []
    if not outputs and allows_index and target.isdecimal() and int(target) < len(model.names):
        return [int(target)]
    return outputs


def describe_mismatch(model: ModelClasses, unknown_names: list[str], conflicts: list[str]) -> str:
    lines = []
    for name in unknown_names[:MAX_REPORTED_ERRORS]:  # Suggestions are slow, so only the reported names get any.
        suggestions = suggest_matches(normalize_name(name), model.aliases.normalized_synonyms, 3)
        lines.append(f"{name!r} is not a class of the model{suggestions}")
    lines += conflicts[: MAX_REPORTED_ERRORS - len(lines)]
    if remainder := len(unknown_names) + len(conflicts) - len(lines):
        lines.append(f"and {remainder:,} more")
    heading = f"the data's classes do not match the {len(model.names):,} classes of {model.model_name}:"
    return (
        "\n  ".join([heading, *lines])
        + "\nMap them with `--classes FILE` or `--class-order`, learn them from the training split with `--probe knn`, "
        "or count the predictions that change with `--no-labels`"
    )


def index_outputs(
    match: ClassMatch, data: DataClasses, model: ModelClasses, *, subset: bool
) -> tuple[list[str], list[int]]:
    """Return the class names to report, those of `data` first, and the index among them of each output of `model`.

    With `subset`, the outputs that are not in `match` get `IGNORED_OUTPUT`.
    """
    indices = {output: index for index, outputs in enumerate(match.outputs) for output in outputs}
    uses_model_names = data.has_indices and not data.has_declared_names and match.rule == "by index"
    classes = [model.names[outputs[0]] for outputs in match.outputs] if uses_model_names else list(data.names)
    for output, name in enumerate(model.names):
        if output not in indices and not subset:
            indices[output] = len(classes)
            classes.append(name)
    return deduplicate_names(classes), [indices.get(output, IGNORED_OUTPUT) for output in range(len(model.names))]
