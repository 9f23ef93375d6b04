"""Grouping perturbations into families that differ only in strength. Each family is drawn as a curve."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shuffletruffle.analysis.perturbations import CLEAN, Perturbation

VARIABLE = "N"  # Stands for the argument that varies, in a family's name and axis label.
MIN_LOGARITHMIC_RANGE = 16


class Tick(NamedTuple):
    position: float
    label: str


class Family(NamedTuple):
    name: str  # The stem of its chart's file name.
    axis_label: str
    ticks: dict[str, Tick]  # By test.
    is_logarithmic: bool = False


def group_families(perturbations: Sequence[Perturbation], image_sizes: Collection[int]) -> list[Family]:
    """Return the families among `perturbations`, for models whose inputs have `image_sizes`."""
    shuffles = [perturbation for perturbation in perturbations if is_square_shuffle(perturbation)]
    others = [perturbation for perturbation in perturbations if not is_square_shuffle(perturbation)]
    families = group_by_argument(others)
    covered_tests = {test for family in families for test in family.ticks}
    families += group_by_kind([perturbation for perturbation in others if perturbation.name not in covered_tests])
    return [*group_shuffles(shuffles, image_sizes), *families]


def is_square_shuffle(perturbation: Perturbation) -> bool:
    return perturbation.is_shuffle and "grid_rows" not in perturbation.steps[0].arguments


def group_shuffles(shuffles: list[Perturbation], image_sizes: Collection[int]) -> list[Family]:
    """Return one family for `shuffles`. Grids get another if their patch size differs among `image_sizes`."""
    image_size = max(image_sizes)
    pixel_ticks = {}
    fraction_ticks = {}
    for shuffle in shuffles:
        (step,) = shuffle.steps
        grid = step.get_grid(image_size)
        if "grid" in step.arguments and len(image_sizes) > 1:
            fraction_ticks[shuffle.name] = Tick(grid.row_count, f"1/{grid.row_count}")
        else:
            pixel_ticks[shuffle.name] = Tick(image_size / grid.patch_height, str(grid.patch_height))
    families: list[Family] = []
    for unit, ticks in {"pixels": pixel_ticks, "fraction of the image side": fraction_ticks}.items():
        if ticks:
            name = "patch_size_grid" if families else "patch_size"
            axis_label = f"Shuffled patch size ({unit})"
            families.append(Family(name, axis_label, {CLEAN: Tick(1, "original")} | ticks, is_logarithmic=True))
    return families


def group_by_argument(perturbations: list[Perturbation]) -> list[Family]:
    """Return a family for each set of `perturbations` that differ in exactly one argument."""
    ticks_by_family: dict[tuple[str, str], dict[str, Tick]] = defaultdict(dict)
    for perturbation in perturbations:
        for step_index, step in enumerate(perturbation.steps):
            for argument, value in step.arguments.items():
                key = describe_family(perturbation, step_index, argument)
                ticks_by_family[key][perturbation.name] = Tick(value, str(value))
    families = []
    for (name, axis_label), ticks in ticks_by_family.items():
        positions = {tick.position for tick in ticks.values()}
        if len(positions) > 1:
            is_logarithmic = max(positions) >= MIN_LOGARITHMIC_RANGE * min(positions)
            families.append(Family(f"curve_{name}", axis_label, ticks, is_logarithmic))
    return families


def describe_family(perturbation: Perturbation, step_index: int, argument: str) -> tuple[str, str]:
    """Return the name and the label of `perturbation`, with `VARIABLE` for one `argument` of one step."""
    names = []
    labels = []
    for index, step in enumerate(perturbation.steps):
        replacements = {argument: VARIABLE} if index == step_index else {}
        names.append(step.format_name(**replacements))
        labels.append(step.describe(**replacements))
    return "+".join(names), " + ".join(labels)


def group_by_kind(perturbations: list[Perturbation]) -> list[Family]:
    """Return a family, with evenly spaced ticks, for each set of `perturbations` that differ in several arguments."""
    names_by_kinds: dict[tuple[str, ...], dict[tuple[str, ...], str]] = defaultdict(dict)  # Aliases count once.
    for perturbation in perturbations:
        kinds = tuple(step.kind.pattern for step in perturbation.steps)
        names_by_kinds[kinds].setdefault(tuple(step.format_name() for step in perturbation.steps), perturbation.name)
    groups = [list(names.values()) for names in names_by_kinds.values() if len(names) > 1]
    return [
        Family(f"curve_{names[0]}", "Perturbation", {name: Tick(index, name) for index, name in enumerate(names)})
        for names in groups
    ]
