"""Finding the image that a table's cell names: by path, by file name, or by file name without its suffix."""

from collections import defaultdict
from collections.abc import Iterable

from shuffletruffle.data.readers.split_names import find_split, parse_split


class ImageIndex:
    """Maps every trailing part of the relative paths `images`, with and without the suffix, to those images."""

    def __init__(self, images: Iterable[str]) -> None:
        self.images_by_path_tail: dict[str, list[str]] = defaultdict(list)
        for image in images:
            *directories, name = image.casefold().split("/")
            stem = name.rpartition(".")[0]
            unpadded_stem = str(int(stem)) if stem.isdecimal() else stem  # Spreadsheets turn 007 into 7.
            for alias in {name, stem, unpadded_stem}:
                self.images_by_path_tail[alias].append(image)
                for start in range(len(directories)):
                    self.images_by_path_tail["/".join([*directories[start:], alias])].append(image)

    def find_images(self, cell: str) -> list[str]:
        """Return the images whose paths share the longest tail with `cell`, which may come from another machine."""
        segments = cell.casefold().replace("\\", "/").split("/")
        split = next(filter(None, map(parse_split, reversed(segments[:-1]))), None)
        for start in range(len(segments)):
            images = self.images_by_path_tail.get("/".join(segments[start:]), [])
            if start and split:
                images = [image for image in images if find_enclosing_split(image) in (split, None)]
            if images:
                return images
        return []


def find_enclosing_split(path: str) -> str | None:
    """Return the split that the innermost directory with a split name in `path` denotes."""
    return next(filter(None, map(find_split, reversed(path.split("/")[:-1]))), None)
