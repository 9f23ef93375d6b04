"""Inferring the split and class of each image from its directories. docs/own-data.md states the rules."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shuffletruffle.data.readers.split_names import GENERIC_WORDS, find_split, is_generic, parse_split, split_words
from shuffletruffle.errors import UserError

UNLABELLED_NAME = f"(?:seg|to)?(?:unlabell?ed|unsorted|pred|predict|predictions?|inference){GENERIC_WORDS}"
SPLIT_HOMONYMS = {"train", "valid", "dev"}  # Next to class directories, these names denote classes.


@dataclass(eq=False)
class Directory:
    path: Path
    name: str
    images: list[str] = field(default_factory=list)  # Relative to the root.
    children: list["Directory"] = field(default_factory=list)  # Those with an image somewhere below.
    empty_children: list["Directory"] = field(default_factory=list)

    def walk_images(self) -> Iterator[str]:
        """Yield the relative paths of the images in this directory and below it."""
        yield from self.images
        for child in self.children:
            yield from child.walk_images()


class Annotation(NamedTuple):
    split: str | None
    label: str | None


@dataclass
class Layout:
    """The annotation of each image by its relative path. Images outside the split directories have no entry."""

    annotations: dict[str, Annotation] = field(default_factory=dict)
    empty_classes: list[Directory] = field(default_factory=list)

    @property
    def classes(self) -> set[str]:
        return {label for _, label in self.annotations.values() if label}


def read_layout(root: Directory) -> Layout:
    """Infer the splits and classes of the images below `root` from the directory names."""
    top = skip_wrappers(root)
    layout = Layout()
    for split, directory in find_split_directories(top).items():
        annotate_classes(skip_wrappers_in_split(directory, split, layout), split, layout)
    if not layout.annotations:
        annotate_classes(top, None, layout)
    return layout


def skip_wrappers(directory: Directory) -> Directory:
    """Descend while the only subdirectory is neither a split nor a class, as `archive/` and `images/` are."""
    while len(directory.children) == 1:
        (child,) = directory.children
        if split := find_split(child.name):
            # A directory with a split name is a wrapper only if it contains another split, as in test_data/train/.
            nested_splits = {parse_split(grandchild.name) for grandchild in child.children if grandchild.children}
            is_wrapper = bool(nested_splits - {None, split})
        else:
            is_wrapper = bool(child.children) or (is_generic(child.name) and not directory.images)
        if not is_wrapper:
            break
        directory = child
    return directory


def skip_wrappers_in_split(directory: Directory, split: str, layout: Layout) -> Directory:
    """Descend through wrappers such as `test/test/` and `test/images/`, but not into a class of an earlier split."""
    classes = layout.classes
    while len(directory.children) == 1 and (child := directory.children[0]).name not in classes:
        is_uninformative = (
            find_split(child.name) == split or is_generic(child.name) or child.name.casefold() == "unknown"
        )
        if not (is_uninformative or len(child.children) > 1):
            break
        layout.annotations |= dict.fromkeys(directory.images, Annotation(split, None))
        directory = child
    return directory


def find_split_directories(top: Directory) -> dict[str, Directory]:
    """Return the subdirectories of `top` by split, with the training split first. Empty if they are classes."""
    children = [child for child in top.children if not is_unlabelled(child.name)]
    candidates = [child for child in children if find_split(child.name)]
    are_all_distinct_splits = len(children) == len({find_split(child.name) for child in candidates}) > 1
    matches = [child for child in candidates if are_all_distinct_splits or child.children or parse_split(child.name)]
    other_children = [child for child in children if child not in matches and not is_generic(child.name)]
    if len(matches) == 1 and other_children:
        (match,) = matches
        if match.name.casefold() in SPLIT_HOMONYMS and not match.children:
            return {}
        raise UserError(
            f"{top.path} has {match.name}/ beside {other_children[0].name}/, so {match.name}/ could be a class or a "
            f"split. If it is a class, move all the classes into a new train/. If not, give {match.path} as the data"
        )
    # For one split, an exact name such as test/ takes precedence over a partial one such as seg_test/.
    matches.sort(key=lambda child: (find_split(child.name) != "train", not parse_split(child.name)))
    directories: dict[str, Directory] = {}
    for child in matches:
        split = str(find_split(child.name))
        first = directories.setdefault(split, child)
        if first is not child and bool(parse_split(first.name)) == bool(parse_split(child.name)):
            raise UserError(f"{top.path} has both {first.name}/ and {child.name}/ for the {split} split. Move one away")
    return directories


def annotate_classes(parent: Directory, split: str | None, layout: Layout) -> None:
    """Add each subdirectory of `parent` to `layout` as a class. If `split` is None, a class may contain splits."""
    layout.annotations |= dict.fromkeys(parent.images, Annotation(split, None))
    if parent.children and split in (None, "train"):
        layout.empty_classes += [child for child in parent.empty_children if not parse_split(child.name)]
    for child in parent.children:
        if parse_split(child.name) and len(child.children) > 1:
            raise UserError(f"{child.path} is named like a split, but is at the class level. Move or rename it")
        label = None if is_unlabelled(child.name) else child.name
        layout.annotations |= dict.fromkeys(child.walk_images(), Annotation(split, label))
        if split is None:
            annotate_splits_in_class(child, label, layout)


def annotate_splits_in_class(class_directory: Directory, label: str | None, layout: Layout) -> None:
    """Handle the layout `CLASS/train/` and `CLASS/test/`."""
    for child in class_directory.children:
        if split := parse_split(child.name):
            if len(child.children) > 1:
                raise UserError(f"{class_directory.path} is a whole data set beside other images. Give it as the data")
            layout.annotations |= dict.fromkeys(child.walk_images(), Annotation(split, label))


def is_unlabelled(name: str) -> bool:
    return re.fullmatch(UNLABELLED_NAME, "".join(split_words(name))) is not None
