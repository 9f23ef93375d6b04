"""The names of ImageNet's classes."""

__lazy_modules__ = ["timm.data.imagenet_info"]

import re
from functools import cache

from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

NUMBER_PREFIX = re.compile(r"^\d+\.(?=\D)")  # As in CUB's `001.Name`.
WORDNET_ID = re.compile(r"n\d{8}")
# By WordNet id, the names with which torchvision and the Hugging Face Hub tell apart classes of the same name.
HOMONYMS = {"n02012849": ["crane bird"], "n03126707": ["crane2"], "n03710721": ["maillot tank suit"]}
READABLE_NAMES = {"n02012849": "crane bird", "n03710721": "tank suit"}


@cache
def list_imagenet_classes(class_count: int) -> list[str]:
    """Return the synonyms and WordNet id of each class of the ImageNet subset with `class_count` classes, if any."""
    if class_count < 1000:  # Avoids importing timm, which takes seconds.
        return []
    subset = infer_imagenet_subset({"num_classes": class_count})
    if not subset:
        return []
    info = ImageNetInfo(subset)
    return [
        f"{synonyms}, {wordnet_id}"
        for synonyms, wordnet_id in zip(info.label_descriptions(), info.label_names(), strict=True)
    ]


def are_imagenet_classes(classes: list[str]) -> bool:
    """Whether over 90% of `classes` match ImageNet's, in order. Libraries spell a few of the names differently."""
    references = list_imagenet_classes(len(classes))
    matches = [
        name.partition(",")[0].replace("_", " ").casefold() in reference.casefold().split(", ")
        for name, reference in zip(classes, references, strict=False)
    ]
    return sum(matches) > 0.9 * len(classes)


def get_readable_name(name: str) -> str:
    """Return the first synonym of the WordNet id in `name`, or else `name` without underscores or a number prefix."""
    if match := WORDNET_ID.search(name):
        wordnet_id = match[0]
        if wordnet_id in READABLE_NAMES:
            return READABLE_NAMES[wordnet_id]
        name = next((entry for entry in list_imagenet_classes(1000) if entry.endswith(wordnet_id)), name)
    return NUMBER_PREFIX.sub("", name.partition(", ")[0]).replace("_", " ")
