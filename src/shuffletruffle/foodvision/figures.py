"""The figure of the class token's attention."""

import numpy as np
from matplotlib.figure import Figure

from shuffletruffle.analysis.attention_figure import draw_overlay
from shuffletruffle.analysis.drawing import picture_grid
from shuffletruffle.data.images import Images


def draw_attention(images: Images, attention: np.ndarray, classes: list[str]) -> Figure:
    """Draw `images` under their names in `classes`, and below them with `attention`, N x rows x columns, overlaid."""
    titles = [classes[label] for label in images.labels] + ["class token's attention"] * len(images)
    figure = picture_grid([*images.data, *images.data], titles, len(images))
    for axes, weights in zip(figure.axes[len(images) :], attention, strict=True):
        draw_overlay(axes, weights, interpolation="bicubic")
    return figure
