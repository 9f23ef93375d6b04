"""The class names that a model's predictions are reported with."""

from collections import Counter

from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.imagenet import list_imagenet_classes


def list_class_names(model: Classifier) -> list[str]:
    """Return a distinct name for each output of `model`. Unnamed outputs get ImageNet's names, if the count matches."""
    imagenet_names = [] if has_named_classes(model) else list_imagenet_classes(len(model.classes))
    return deduplicate_names(imagenet_names or model.classes)


def has_named_classes(model: Classifier) -> bool:
    """Return False if the classes of `model` are only placeholders: the output indices of its own head."""
    return not (model.blueprint.own_head and model.classes == list(map(str, range(len(model.classes)))))


def deduplicate_names(names: list[str]) -> list[str]:
    """Append its index to each of `names` that has a duplicate, as ImageNet's "crane" does."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
