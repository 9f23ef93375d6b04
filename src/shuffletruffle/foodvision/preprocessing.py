"""The published preprocessing of each set of weights. It is hard-coded, so that `prepare` need not download them."""

from shuffletruffle.params.base import Settings
from shuffletruffle.params.inputs import Framing, Inputs

IMAGE_SIZE = 224


class Preprocessing(Settings):
    framing: Framing
    mean: list[float]
    std: list[float]

    def create_inputs(self, classes: list[str], framing: Framing | None = None) -> Inputs:
        """Return the `Inputs` for `classes`. Pass a dataset's `framing` to keep its range for high-bit-depth images."""
        return Inputs(framing=framing or self.framing, mean=self.mean, std=self.std, classes=classes)


PREPROCESSING = {
    "timm": Preprocessing(framing=Framing(size=IMAGE_SIZE, resize=248), mean=[0.5] * 3, std=[0.5] * 3),
    "torchvision": Preprocessing(
        framing=Framing(size=IMAGE_SIZE, resize=256, interpolation="bilinear"),
        mean=[0.485, 0.456, 0.406],
        std=[0.229, 0.224, 0.225],
    ),
}
