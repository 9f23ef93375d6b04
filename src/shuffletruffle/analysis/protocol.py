"""Which perturbed copies of a batch an evaluation scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from shuffletruffle.analysis.perturbations import CLEAN, Perturbation, Pixels, compute_keys, expand_tests

MAX_REPEATS = 100


class PerturbedBatch(NamedTuple):
    """A batch of images under one random draw of one perturbation."""

    test: str
    repeat: int  # The index of the draw.
    images: Tensor  # uint8, N x H x W x 3.


@dataclass(frozen=True)
class Protocol:
    """The `perturbations` of an evaluation. Each random one is drawn `repeats` times per image, from `seed`."""

    perturbations: Sequence[Perturbation] = ()
    seed: int = 0
    repeats: int = 1

    @classmethod
    def parse(cls, tests: Iterable[str], seed: int = 0, repeats: int = 1) -> Self:
        """Return the protocol of the perturbations and sets of perturbations named in `tests`."""
        return cls([Perturbation.parse(test) for test in expand_tests(tests)], seed, repeats)

    @property
    def tests(self) -> list[str]:
        return [perturbation.name for perturbation in self.perturbations]

    def describe_test(self, test: str) -> str:
        """Return the label of `test`, which may be `CLEAN`, in tables and charts."""
        return "original" if test == CLEAN else self.get_perturbation(test).description

    def get_perturbation(self, test: str) -> Perturbation:
        """Return the perturbation called `test`."""
        return self.perturbations[self.tests.index(test)]

    def list_shuffles(self, image_size: int) -> list[str]:
        """Return the tests that shuffle patches, from the fewest patches in an image of `image_size` to the most."""
        shuffles = [perturbation for perturbation in self.perturbations if perturbation.is_shuffle]
        shuffles.sort(key=lambda shuffle: shuffle.steps[0].get_grid(image_size).patch_count)
        return [shuffle.name for shuffle in shuffles]

    def perturb_batch(
        self,
        images: Pixels,
        device: torch.device,
        keys: Sequence[int] | None = None,
        stored_draws: Mapping[str, Pixels] | None = None,
    ) -> Iterator[PerturbedBatch]:
        """Yield `images` on `device`, and then each draw of each perturbation, computed on demand.

        Args:
            keys: Each image's seed. By default, the checksum of its pixels.
            stored_draws: By perturbation, images that replace its first draw.
        """
        originals = torch.from_numpy(images).to(device).contiguous()
        keys = compute_keys(images) if keys is None else keys
        yield PerturbedBatch(CLEAN, 0, originals)
        for perturbation in self.perturbations:
            for repeat in range(self.repeats if perturbation.is_random else 1):
                if repeat == 0 and stored_draws and perturbation.name in stored_draws:
                    perturbed = torch.from_numpy(stored_draws[perturbation.name]).to(device).contiguous()
                else:
                    perturbed = perturbation.apply_to_tensor(originals, self.seed, keys, repeat)
                yield PerturbedBatch(perturbation.name, repeat, perturbed)
