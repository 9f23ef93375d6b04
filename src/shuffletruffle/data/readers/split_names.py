"""Recognizing split names in the names of directories, files and arrays, and in table cells."""

import re
from functools import lru_cache

SPLIT_PATTERNS = {
    "train": "train|training|trainval|trn",
    "validation": "val|valid|validation|validate|validating|dev|eval|evaluation",
    "test": "test|testing|tst|holdout|heldout",
}
GENERIC_WORDS = "(?:set|data|dataset|split|folder|dir|files|images?|imgs?|photos?|pictures?|pics|jpe?g|png)*"


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`. "seg_train", "SegTrain" and "SEG TRAIN 2017" all give seg and train."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_generic(name: str) -> bool:
    """Return whether `name` consists only of `GENERIC_WORDS`, as "images" and "data_set" do."""
    return re.fullmatch(GENERIC_WORDS, "".join(split_words(name)) or "-") is not None


@lru_cache(maxsize=4096)
def find_split(name: str) -> str | None:
    """Return the split that any word of `name` denotes. "seg_train" matches, but so does "bullet_train"."""
    words = split_words(name)
    splits = [
        split
        for split, pattern in SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"{GENERIC_WORDS}(?:{pattern}){GENERIC_WORDS}", word) for word in words)
    ]
    return splits[0] if len(splits) == 1 or splits == ["train", "validation"] else None


def parse_split(name: str) -> str | None:
    """Like `find_split`, but all other words of `name` must be generic: "Training", "val2017", "test_images"."""
    return find_split(name) if all(find_split(word) or is_generic(word) for word in split_words(name)) else None
