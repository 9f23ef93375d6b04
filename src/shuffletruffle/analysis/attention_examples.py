"""The attention maps that the pipeline and `audit` show for a few test images."""

import numpy as np
from matplotlib.figure import Figure

from shuffletruffle.analysis.attention import compute_attention
from shuffletruffle.analysis.attention_figure import draw_attention_pairs
from shuffletruffle.analysis.perturbations import Pixels
from shuffletruffle.models.classifier import Classifier

EXAMPLE_COUNT = 4


def list_example_indices(image_count: int) -> list[int]:
    """Return evenly spaced indices below `image_count`, which cover several classes even if the images are sorted."""
    return np.linspace(0, image_count - 1, min(EXAMPLE_COUNT, image_count)).astype(int).tolist()


def draw_attention_examples(model: Classifier, images: Pixels, shuffled_images: Pixels, caption: str) -> Figure | None:
    """Draw the attention of `model` on `images` and `shuffled_images` under `caption`, if it has attention."""
    attention = compute_attention(model, np.concatenate([images, shuffled_images]))
    if attention is None:
        return None
    return draw_attention_pairs(images, attention[: len(images)], shuffled_images, attention[len(images) :], caption)
