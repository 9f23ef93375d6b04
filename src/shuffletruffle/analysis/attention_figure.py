"""Drawing attention maps over their images."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from shuffletruffle.analysis.drawing import create_subplots, use_style
from shuffletruffle.analysis.perturbations import Pixels

# ViTs put much of their attention on a few background patches. Clipping keeps the other patches visible.
CLIP_QUANTILE = 0.97
PANEL_INCHES = 1.75
FONT_SIZE = 13  # About 10 pixels when the figure is scaled to a width of 390.
CAPTION_COLUMNS = 60
COLUMN_TITLES = ["Original", "Attention", "Shuffled", "Attention"]


def draw_overlay(axes: Axes, weights: np.ndarray, **style: Any) -> AxesImage:
    """Draw `weights` (rows x columns) over the image in `axes`. `style` overrides the arguments of `imshow`."""
    defaults: dict[str, Any] = {"cmap": "inferno", "alpha": 0.65, "vmax": np.quantile(weights, CLIP_QUANTILE)}
    return axes.imshow(weights, extent=axes.images[0].get_extent(), **defaults | style)


@use_style
def draw_attention_pairs(
    images: Pixels, attention: np.ndarray, shuffled_images: Pixels, shuffled_attention: np.ndarray, caption: str
) -> Figure:
    """Draw a row for each of `images`: it, its `attention`, its entry in `shuffled_images` and `shuffled_attention`.

    The maps are results of `compute_attention`, and those of a row share a color scale that starts at zero.
    `caption` describes the perturbation.
    """
    figure, panels = create_subplots(len(images), len(COLUMN_TITLES), PANEL_INCHES, PANEL_INCHES)
    image_pairs = np.stack([images, shuffled_images], axis=1)
    map_pairs = np.stack([attention, shuffled_attention], axis=1)
    for row_panels, image_pair, map_pair in zip(panels, image_pairs, map_pairs, strict=True):
        limit = np.quantile(map_pair, CLIP_QUANTILE)
        for (image_axes, map_axes), image, weights in zip(row_panels.reshape(2, 2), image_pair, map_pair, strict=True):
            image_axes.imshow(image)
            map_axes.imshow(image.mean(2), cmap="gray", vmin=0, vmax=255)  # So that color encodes only attention.
            overlay = draw_overlay(map_axes, weights, vmin=0, vmax=limit, interpolation="nearest")
    for axes in panels.flat:
        axes.axis("off")
    for axes, title in zip(panels[0], COLUMN_TITLES, strict=True):
        axes.set_title(title, fontsize=FONT_SIZE)
    colorbar = figure.colorbar(overlay, ax=panels, location="bottom", shrink=0.5, aspect=25, pad=0.02)
    colorbar.set_ticks([0, limit], labels=["No attention", "High attention"], fontsize=FONT_SIZE)
    caption_lines = textwrap.wrap(caption, CAPTION_COLUMNS)
    figure.suptitle("\n".join(caption_lines), fontsize=FONT_SIZE)
    figure.set_figheight(len(images) * PANEL_INCHES + 0.75 + 0.25 * len(caption_lines))
    return figure
