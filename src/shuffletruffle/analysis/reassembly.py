"""The figure that shows a jigsaw solver's successes and failures."""

import numpy as np
import torch
from matplotlib.figure import Figure

from shuffletruffle.analysis.drawing import picture_grid, use_style
from shuffletruffle.analysis.perturbations import Perturbation, Pixels
from shuffletruffle.models.classifier import Classifier

MAX_EXAMPLES = 10


@use_style
def draw_reassembly(
    name: str, model: Classifier, originals: Pixels, is_restored: np.ndarray, max_examples: int = MAX_EXAMPLES
) -> Figure:
    """Draw rows of original, shuffled and reassembled images, under a title that starts with `name`.

    Args:
        model: A classifier with a jigsaw solver.
        originals: The test images, N x H x W x 3.
        is_restored: For each image, whether the solver restores it exactly.
        max_examples: Up to half of them are the first failures, and the rest the first successes.
    """
    failures = np.flatnonzero(~is_restored)[: max_examples // 2]
    successes = np.flatnonzero(is_restored)[: max_examples - len(failures)]
    indices = [*successes, *failures]
    shuffled = Perturbation.parse(f"p{model.patch_size}").apply(originals[indices], seed=0)
    arranged = model.arrange_patches(torch.from_numpy(shuffled).to(model.mean.device).permute(0, 3, 1, 2))
    images = [*originals[indices], *shuffled, *arranged.permute(0, 2, 3, 1).cpu().numpy()]
    titles = ["original"] * len(indices) + ["shuffled"] * len(indices)
    titles += ["restored"] * len(successes) + ["failed"] * len(failures)
    figure = picture_grid(images, titles, len(indices), side=max(11 / max_examples, 1.1))
    figure.suptitle(f"{name}: {is_restored.mean():.2%} of test images restored exactly")
    return figure
