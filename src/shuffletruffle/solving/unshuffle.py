"""Restoring shuffled image files with a jigsaw solver."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count, groupby, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from shuffletruffle.data.loading import (
    Sample,
    UnreadableImageError,
    create_samples,
    list_image_files,
    map_samples,
    open_image,
)
from shuffletruffle.data.patches import permute_patches, sort_patches
from shuffletruffle.errors import UserError
from shuffletruffle.files import hash_json, open_atomic, read_json, write_json
from shuffletruffle.models.jigsaw.solver import MAX_GRID_SIDE, JigsawSolver, get_grid_side
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.params.inputs import Framing
from shuffletruffle.privacy import exclude_from_git
from shuffletruffle.training.device import set_up_device

BATCH_PIXELS = 2**21
SOURCES_FILE = ".unshuffle-sources.json"  # For each output, a digest of the path of its input.


def unshuffle_files(solver: JigsawSolver, inputs: list[Path], directory: Path) -> list[tuple[Path, Path, float]]:
    """Restore the images in `inputs` with `solver`, as PNG files in `directory`.

    Return the input path, the output path and the solver's confidence for each image.
    """
    output = OutputDirectory(directory, "unshuffle")
    output.check_writable([])
    owned_names = output.list_owned_files()
    sources = read_json(directory / SOURCES_FILE) if SOURCES_FILE in owned_names else {}
    sources = {name: source for name, source in sources.items() if os.path.lexists(directory / name)}
    paths = list_input_images(inputs, directory, owned_names)
    names = assign_names(paths, sources)
    if overwritten := {path.resolve() for path in paths} & {(directory / name).resolve() for name in names}:
        raise UserError(f"an output would overwrite the input {min(overwritten)}. Choose another `--out`")
    results = []
    with output.write(keep_previous=True) as staging:
        for (pixels, confidence), path, name in zip(restore_images(solver, paths), paths, names, strict=True):
            with open_atomic(staging / name) as file:
                Image.fromarray(pixels).save(file, "png", compress_level=3)
            results.append((path, directory / name, confidence))
        write_json(staging / SOURCES_FILE, sources | dict(zip(names, map(hash_path, paths), strict=True)))
    if exclude_from_git(directory, names):
        print(f"Git now ignores the restored images in {directory}. `git add -f` overrides that.")
    return results


def list_input_images(inputs: list[Path], directory: Path, output_names: Iterable[str]) -> list[Path]:
    """Return the image files in `inputs`, except the earlier outputs `output_names` in `directory`."""
    earlier_outputs = {(directory / name).resolve() for name in output_names}
    if conflicts := earlier_outputs & {path.resolve() for path in inputs}:
        raise UserError(f"{min(conflicts)} is an earlier output in {directory}. Choose another `--out`")
    paths = [path for path in list_image_files(inputs) if path.resolve() not in earlier_outputs]
    if not paths:
        raise UserError(f"the only images are earlier outputs in {directory}. Choose another `--out`")
    return paths


def restore_images(solver: JigsawSolver, paths: list[Path]) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the restored HWC pixels and the confidence for each of `paths`."""
    device = set_up_device()
    patch_size = solver.patch_size
    solver = solver.to(device)
    samples = create_samples(paths)
    inputs = map_samples(lambda sample: load_unresized(sample, patch_size), samples, "unshuffle", len(paths))
    for shape, group in groupby(inputs, np.shape):
        while batch := list(islice(group, max(BATCH_PIXELS // shape[0] ** 2, 1))):
            images = sort_patches(torch.from_numpy(np.stack(batch)).to(device).permute(0, 3, 1, 2), patch_size)
            order, confidence = solver(images)
            restored = permute_patches(images, patch_size, order).permute(0, 2, 3, 1).cpu().numpy()
            yield from zip(restored, confidence.tolist(), strict=True)


def load_unresized(sample: Sample, patch_size: int) -> np.ndarray:
    """Load `sample` at its original size, because resizing would blur the patch boundaries."""
    max_size = MAX_GRID_SIDE * patch_size
    image = open_image(sample, Framing(size=max_size, resize=max_size))
    try:
        get_grid_side(image.height, image.width, patch_size)
    except ValueError as error:
        raise UnreadableImageError(f"{sample.name}: {error}") from error
    return np.asarray(image)


def hash_path(path: Path) -> str:
    return hash_json(str(path.resolve()))[:16]


def assign_names(paths: list[Path], previous_sources: dict[str, str]) -> list[str]:
    """Return an output name for each of `paths`: its name in `previous_sources`, or else an unused one."""
    names = {source: name for name, source in previous_sources.items()}
    used_names = {name.casefold() for name in previous_sources}
    stem_counts = Counter(path.stem.casefold() for path in paths)
    for position, path in enumerate(paths, start=1):
        source = hash_path(path)
        if source not in names:
            unnumbered = [f"{path.stem}.png"] if stem_counts[path.stem.casefold()] == 1 else []
            candidates = chain(unnumbered, (f"{path.stem}.{number}.png" for number in count(position)))
            names[source] = next(name for name in candidates if name.casefold() not in used_names)
            used_names.add(names[source].casefold())
    return [names[hash_path(path)] for path in paths]
