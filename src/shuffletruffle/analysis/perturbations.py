"""The image perturbations under which a model is evaluated, and their names. Params and options call them `tests`."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from shuffletruffle.analysis import transforms
from shuffletruffle.analysis.patch_grid import PatchGrid
from shuffletruffle.analysis.user_functions import UserFunction, apply_per_image, takes_rng
from shuffletruffle.params.base import require
from shuffletruffle.plugins import import_plugin

CLEAN = "clean"  # The name that stands for the unperturbed images.
GRID_ARGUMENTS = ("patch", "grid", "grid_rows", "grid_columns")
PLACEHOLDER = re.compile(r"{(\w+)(:f)?}")
INTEGER_REGEX = r"[1-9]\d{0,3}"
DECIMAL_REGEX = rf"{INTEGER_REGEX}|(?:0|{INTEGER_REGEX})\.\d{{0,2}}[1-9]|{INTEGER_REGEX}\.0"
CHUNK_PIXELS = 2**20  # Bounds the memory of the intermediate floats.
Pixels = NDArray[np.uint8]  # An image (H x W x 3), or a stack of images or patches (N x H x W x 3).


class PerturbationKind(NamedTuple):
    """A family of perturbations, whose names differ in the numbers that fill the placeholders of `pattern`.

    `function` is called as `function(pixels, rng, **arguments)`. With a placeholder of `GRID_ARGUMENTS`, `pixels` is
    the stack of an image's patches, and otherwise the whole image. The other placeholders are the `arguments`.
    """

    pattern: str  # `{name}` matches an integer from 1 to 9999, and `{name:f}` also a decimal.
    example: str
    description: str  # The label in tables and charts, with the placeholders of `pattern`.
    function: Callable[..., Any]
    is_batched: bool = False  # Whether `function` takes a batch and a generator per image, as in `transforms`.
    is_random: bool = True
    limits: Mapping[str, float] = {}  # The maximum of an argument.


def permute_patches(patches: np.ndarray, rng: Generator) -> np.ndarray:
    """Return one image's `patches`, or their indices, in a random order from `rng`. It marks a kind as a shuffle."""
    return patches[rng.permutation(len(patches))]


RandomKind = partial(PerturbationKind, is_batched=True)
FixedKind = partial(PerturbationKind, is_batched=True, is_random=False)
PERTURBATION_KINDS = [
    PerturbationKind("p{patch}", "p8", "{patch}-pixel patches shuffled", permute_patches),
    PerturbationKind("g{grid}", "g4", "{grid}×{grid} grid shuffled", permute_patches),
    PerturbationKind(
        "g{grid_rows}x{grid_columns}", "g2x4", "{grid_rows}×{grid_columns} grid shuffled", permute_patches
    ),
    RandomKind("rotate{patch}", "rotate8", "{patch}-pixel patches rotated", transforms.rotate_patches),
    RandomKind("rotate_g{grid}", "rotate_g4", "{grid}×{grid} grid, patches rotated", transforms.rotate_patches),
    RandomKind(
        "drop{patch}_{percent}",
        "drop8_25",
        "{percent}% of {patch}-pixel patches dropped",
        transforms.drop_patches,
        limits={"percent": 100},
    ),
    RandomKind("pixels{patch}", "pixels8", "pixels shuffled in {patch}-pixel patches", transforms.shuffle_pixels),
    RandomKind("channels", "channels", "color channels shuffled", transforms.shuffle_channels),
    RandomKind("noise{sigma:f}", "noise10", "Gaussian noise, sigma {sigma}/255", transforms.add_noise),
    FixedKind("grey", "grey", "grayscale", transforms.convert_to_gray),
    FixedKind(
        "blur{sigma:f}",
        "blur2",
        "Gaussian blur, sigma {sigma} px",
        transforms.apply_gaussian_blur,
        limits={"sigma": 100},
    ),
    FixedKind(
        "bilateral{diameter}",
        "bilateral8",
        "bilateral filter, {diameter} px",
        transforms.apply_bilateral_filter,
        limits={"diameter": 32},
    ),
    FixedKind("contrast{percent}", "contrast50", "contrast at {percent}%", transforms.scale_contrast),
    FixedKind(
        "jpeg{quality}",
        "jpeg50",
        "JPEG quality {quality}",
        transforms.compress_as_jpeg,
        is_batched=False,
        limits={"quality": 100},
    ),
]
ALIASES = {"gray": "grey", "bilateral": "bilateral12", r"drop(\d+)": r"drop\1_50"}
# Burgert et al. (arXiv 2509.20234) suppress each feature in two ways. The values are the features.
RELIANCE_TESTS = {
    "g3": "global shape",
    "g6": "local shape",
    "rotate_g6": "local shape",
    "bilateral": "texture",
    "blur2": "texture",
    "grey": "color",
    "channels": "color",
}
TEST_SETS = {"reliance": list(RELIANCE_TESTS)}


@dataclass(frozen=True)
class Step:
    """One kind of perturbation, with the values of its placeholders."""

    kind: PerturbationKind
    arguments: dict[str, Any]

    @classmethod
    def parse(cls, name: str) -> Self:
        """Return the step called `name`. plugins/perturbations.py takes precedence, but cannot redefine a shuffle."""
        plugin_kinds = getattr(import_plugin("perturbations"), "PERTURBATION_KINDS", [])
        aliases = (match.expand(target) for alias, target in ALIASES.items() if (match := re.fullmatch(alias, name)))
        built_in = cls.match_kinds(next(aliases, name), PERTURBATION_KINDS)
        matches = cls.match_kinds(name, plugin_kinds)
        matches += [step for step in built_in if step.is_shuffle or not matches]
        examples = ", ".join(kind.example for kind in [*PERTURBATION_KINDS, *plugin_kinds])
        require(matches, f"unknown test {name!r}; tests are spelled like {examples}, g4+grey, {', '.join(TEST_SETS)}")
        require(len(matches) == 1, f"the test {name!r} matches two patterns. Rename one in plugins/perturbations.py")
        return matches[0]

    @classmethod
    def match_kinds(cls, name: str, kinds: Iterable[PerturbationKind]) -> list[Self]:
        steps = []
        for kind in kinds:
            if match := re.fullmatch(PLACEHOLDER.sub(convert_placeholder, kind.pattern), name):
                numbers = {key: float(text) for key, text in match.groupdict().items()}
                steps.append(cls(kind, {key: int(n) if n.is_integer() else n for key, n in numbers.items()}))
        return steps

    @property
    def is_shuffle(self) -> bool:
        return self.kind.function is permute_patches

    @property
    def is_patchwise(self) -> bool:
        return any(key in self.arguments for key in GRID_ARGUMENTS)

    def format_name(self, **replacements: str) -> str:
        """Return the canonical name of this step, with `replacements` in place of its arguments."""
        values = self.arguments | replacements
        return PLACEHOLDER.sub(lambda placeholder: str(values.get(placeholder[1], placeholder[0])), self.kind.pattern)

    def describe(self, **replacements: str) -> str:
        """Return the label of this step, with `replacements` in place of its arguments."""
        return self.kind.description.format(**self.arguments | replacements)

    def get_grid(self, image_size: int) -> PatchGrid:
        """Return the patches that this step acts on, in images of `image_size`."""
        if patch_size := self.arguments.get("patch"):
            return PatchGrid(image_size // patch_size, image_size // patch_size, patch_size, patch_size)
        row_count, column_count = (self.arguments.get(key, self.arguments.get("grid", 1)) for key in GRID_ARGUMENTS[2:])
        return PatchGrid(row_count, column_count, image_size // row_count, image_size // column_count)

    def apply(self, images: Tensor, rngs: Sequence[Generator]) -> Tensor:
        if self.is_shuffle:
            grid = self.get_grid(images.shape[1])
            order = transforms.sample_per_image(
                rngs, partial(permute_patches, np.arange(grid.patch_count)), images.device
            )
            return grid.reorder_patches(images, order)
        arguments = {name: value for name, value in self.arguments.items() if name not in GRID_ARGUMENTS}
        function = self.kind.function
        if not self.kind.is_batched:
            function = partial(apply_per_image, self.describe(), function)
        if self.is_patchwise:
            grid = self.get_grid(images.shape[1])
            return grid.transform_patches(images, lambda patches: function(patches, rngs, **arguments))
        return function(images, rngs, **arguments).contiguous()


def convert_placeholder(placeholder: re.Match[str]) -> str:
    return f"(?P<{placeholder[1]}>{DECIMAL_REGEX if placeholder[2] else INTEGER_REGEX})"


@dataclass(frozen=True)
class Perturbation:
    name: str
    steps: tuple[Step, ...]  # In the order in which they are applied.

    @classmethod
    def parse(cls, name: str) -> Self:
        """Return the perturbation called `name`, which joins the names of its steps with `+`."""
        return cls(name, tuple(Step.parse(step_name.strip()) for step_name in name.split("+")))

    @classmethod
    def from_function(cls, name: str, function: UserFunction) -> Self:
        """Return the perturbation `name` that calls `function(image, rng)`, or `function(image)`."""
        call = function if takes_rng(function) else lambda image, _rng: function(image)
        description = name.replace("{", "{{").replace("}", "}}")
        return cls(name, (Step(PerturbationKind(name, name, description, call), {}),))

    @property
    def description(self) -> str:
        """The label in tables and charts, such as "8-pixel patches shuffled"."""
        return " + ".join(step.describe() for step in self.steps)

    @property
    def is_shuffle(self) -> bool:
        return len(self.steps) == 1 and self.steps[0].is_shuffle

    @property
    def is_random(self) -> bool:
        return any(step.kind.is_random for step in self.steps)

    def validate_size(self, image_size: int) -> None:
        """Raise `ValueError` unless the perturbation can be applied to images of `image_size`."""
        for step in self.steps:
            for argument, limit in step.kind.limits.items():
                require(step.arguments[argument] <= limit, f"the {argument} in {self.name} must be at most {limit}")
            if step.is_patchwise:
                grid = step.get_grid(image_size)
                fits = min(grid) > 0 and (grid.patch_count > 1 or not step.is_shuffle)
                require(fits, f"{self.name} does not fit images of {image_size} pixels")

    def apply_to_tensor(self, images: Tensor, seed: int, keys: Sequence[int], repeat: int = 0) -> Tensor:
        """Return a perturbed copy of the NHWC `images`, on their device.

        An image's random draw depends only on `seed`, its entry in `keys`, and the index `repeat`. The first random
        step gets the draw that it would get alone, and each later one an independent draw.
        """
        random_step_count = 0
        with torch.autocast(images.device.type, enabled=False):
            for step in self.steps:
                rngs = []
                if step.kind.is_random or not step.kind.is_batched:
                    rngs = [np.random.default_rng([seed, key, repeat, random_step_count]) for key in keys]
                random_step_count += step.kind.is_random
                images = step.apply(images, rngs)
        return images

    def apply(self, images: Pixels, seed: int, keys: Sequence[int] | None = None) -> Pixels:
        """Return a perturbed copy of the array `images`, like `apply_to_tensor`. `keys` default to `compute_keys`."""
        keys = compute_keys(images) if keys is None else keys
        perturbed = images.copy(order="C")
        chunk_size = max(CHUNK_PIXELS // images.shape[1] ** 2, 1)
        for start in range(0, len(images), chunk_size):
            rows = slice(start, start + chunk_size)
            perturbed[rows] = self.apply_to_tensor(torch.from_numpy(perturbed[rows]), seed, keys[rows]).numpy()
        return perturbed

    def apply_to_any_dtype(self, images: np.ndarray, seed: int) -> np.ndarray:
        """Like `apply`. Floats from 0 to 1 and wider integers get the random draw of the same `images` as uint8."""
        if images.dtype == np.uint8 or not images.size:
            return self.apply(images, seed)
        is_float = images.dtype.kind == "f"
        is_patchwise = all(step.is_patchwise for step in self.steps)
        max_value = 1 if is_float else 255
        if not (images.min() >= -0.01 * max_value and images.max() <= 1.01 * max_value):
            require(is_patchwise, f"{self.name} needs uint8 images, or floats from 0 to 1")
            # torch implements few operations for unsigned integers of more than 8 bits.
            return self.apply(images if is_float else images.astype(np.int64), seed).astype(images.dtype, copy=False)
        pixels = (images * np.float32(255 / max_value)).clip(0, 255).round().astype(np.uint8, order="C")
        if is_patchwise and is_float:
            return self.apply(images, seed, compute_keys(pixels))
        return (self.apply(pixels, seed) / (255 / max_value)).astype(images.dtype)


def compute_keys(images: np.ndarray) -> list[int]:
    """Return the CRC-32 of the pixels of each of `images`, which seeds that image's random draws."""
    return [zlib.crc32(image.tobytes()) for image in images]


def expand_tests(names: Iterable[str]) -> list[str]:
    """Return `names` without duplicates or `CLEAN`, and with each name in `TEST_SETS` replaced by its tests."""
    tests = (test for name in names for test in TEST_SETS.get(name, [name]))
    return [test for test in dict.fromkeys(tests) if test != CLEAN]


def describe_perturbation(name: str) -> str:
    """Return the label of the perturbation `name`, or of `CLEAN`, in tables and charts."""
    return "original" if name == CLEAN else Perturbation.parse(name).description
