"""Resolving the `tests` of an audit, which are names or a user's functions, to perturbations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from shuffletruffle.analysis.perturbations import CLEAN, Perturbation, expand_tests
from shuffletruffle.analysis.user_functions import UserFunction
from shuffletruffle.errors import UserError

# A string may list several names, separated by commas. A dictionary names its functions.
Tests = str | UserFunction | Mapping[str, UserFunction] | Sequence["Tests"]


def resolve_tests(tests: Tests | None, image_sizes: set[int]) -> list[Perturbation]:
    """Return the validated perturbations of `tests`, or by default four grid shuffles that suit `image_sizes`."""
    if tests is None:
        grid_sizes = (2, 4, 7, 14) if all(size % 28 == 0 for size in image_sizes) else (2, 4, 8, 16)
        tests = [f"g{grid_size}" for grid_size in grid_sizes if grid_size <= min(image_sizes)]
    perturbations: dict[str, Perturbation] = {}
    try:
        for perturbation in iter_perturbations(tests):
            perturbation.validate_size(min(image_sizes))
            name = perturbation.name
            if name == CLEAN or perturbations.setdefault(name, perturbation) != perturbation:
                raise UserError(f"two tests are called {name!r}. Name each function, as in `{{'flip': function}}`")
    except ValueError as error:
        raise UserError(str(error)) from error
    return list(perturbations.values())


def iter_perturbations(tests: Tests) -> Iterator[Perturbation]:
    if isinstance(tests, Mapping):
        for name, function in tests.items():
            if not callable(function):
                raise UserError(f"the test {name!r} must be a function, not {function!r}")
            yield Perturbation.from_function(str(name), function)
    elif callable(tests):
        yield Perturbation.from_function(getattr(tests, "__name__", type(tests).__name__), tests)
    elif isinstance(tests, Iterable) and not isinstance(tests, str):
        for item in tests:
            yield from iter_perturbations(item)
    else:
        yield from map(Perturbation.parse, expand_tests(filter(None, map(str.strip, str(tests).split(",")))))
