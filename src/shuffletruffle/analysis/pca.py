"""PCA plots of a model's embeddings of images and of their shuffled versions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from shuffletruffle.analysis.drawing import COLORS, create_subplots, picture_grid, truncate_name, use_style
from shuffletruffle.analysis.perturbations import CLEAN, describe_perturbation
from shuffletruffle.data.images import Images
from shuffletruffle.models.classifier import Classifier

# Shape, area and whether it is filled. Each fits inside the next, so markers that coincide all stay visible.
MARKERS = [("o", 22, True), ("^", 130, False), ("s", 200, False)]
# The candidate offsets of an image's number from its marker, in points: eight directions at two radii.
LABEL_OFFSETS = np.array(
    [[r * math.cos(k * math.pi / 4), r * math.sin(k * math.pi / 4)] for r in (13, 23) for k in range(8)]
)
PANEL_SIZE_POINTS = 210  # The approximate side of a panel.
MAX_LEGEND_CLASSES = 25
MAX_SHEET_IMAGES = 90


@dataclass(frozen=True)
class Projection:
    points: dict[str, np.ndarray]  # N x 2 coordinates, by perturbation name.
    labels: np.ndarray
    explained_variance: list[float]  # The fraction of the variance that each component explains.


def project_embeddings(model: Classifier, samples: dict[str, Images]) -> Projection:
    """Project the embeddings that `model` gives all `samples` onto their first two principal components."""
    embeddings = np.concatenate([model.embed(images.data).double().numpy() for images in samples.values()])
    # A column of zeros gives two components even at width 1.
    centered = np.pad(embeddings - embeddings.mean(0), ((0, 0), (0, 1)))
    _, singular_values, components = np.linalg.svd(centered, full_matrices=False)
    explained = singular_values[:2] ** 2 / max(np.sum(singular_values**2), 1e-24)
    points = dict(zip(samples, np.split(centered @ components[:2].T, len(samples)), strict=True))
    return Projection(points, samples[CLEAN].labels, explained.round(4).tolist())


def assign_class_colors(labels: np.ndarray) -> dict[int, str]:
    """Return a color for each distinct value in `labels`."""
    return {label: COLORS[index % len(COLORS)] for index, label in enumerate(np.unique(labels).tolist())}


@use_style
def draw_projections(projections: dict[str, Projection], classes: list[str] | None) -> Figure:
    """Draw a panel for each model in `projections`, up to three per row. With `classes`, add a legend."""
    columns = min(len(projections), 3)
    width = 4.4 + (2 / columns if classes else 0)
    figure, panels = create_subplots(math.ceil(len(projections) / columns), columns, width, 4)
    for panel, (name, projection) in zip(panels.flat, projections.items(), strict=False):
        draw_panel(panel, name, projection)
    for panel in panels.flat[len(projections) :]:
        panel.axis("off")
    if classes:
        add_legend(figure, next(iter(projections.values())), classes)
    return figure


@use_style
def draw_numbered_images(images: Images, classes: list[str]) -> Figure:
    """Draw up to `MAX_SHEET_IMAGES` of `images` with their numbers in the panels, and their names in `classes`."""
    labels = images.labels[:MAX_SHEET_IMAGES].tolist()
    titles = [f"#{number}\n{truncate_name(classes[label], 14)}" for number, label in enumerate(labels, start=1)]
    figure = picture_grid(list(images.data[:MAX_SHEET_IMAGES]), titles, min(len(titles), 9), side=0.9)
    class_colors = assign_class_colors(images.labels)
    for panel, label in zip(figure.axes, labels, strict=False):
        panel.title.set_color(class_colors[label])
    if len(images) > MAX_SHEET_IMAGES:
        figure.suptitle(f"The first {MAX_SHEET_IMAGES} of {len(images):,} images")
    return figure


def add_legend(figure: Figure, projection: Projection, classes: list[str]) -> None:
    colors = dict(list(assign_class_colors(projection.labels).items())[:MAX_LEGEND_CLASSES])
    handles = [Line2D([], [], ls="", marker="o", color=color) for color in colors.values()]
    for marker, _, is_filled in MARKERS:
        handles.append(Line2D([], [], ls="", marker=marker, color="0.2", fillstyle="full" if is_filled else "none"))
    names = [truncate_name(classes[label], 18) for label in colors]
    names += map(describe_perturbation, projection.points)
    figure.legend(handles, names, loc="outside right upper", fontsize=8 if len(handles) < 20 else 6)


def draw_panel(panel: Axes, name: str, projection: Projection) -> None:
    class_colors = assign_class_colors(projection.labels)
    colors = [class_colors[label] for label in projection.labels.tolist()]
    polylines = np.stack(list(projection.points.values()), axis=1)  # Images x perturbations x 2.
    for polyline, color in zip(polylines, colors, strict=True):
        panel.plot(*polyline.T, color=color, linewidth=0.5, alpha=0.35)
    for points, (marker, area, is_filled) in zip(projection.points.values(), MARKERS, strict=True):
        face_colors = colors if is_filled else "none"
        panel.scatter(points[:, 0], points[:, 1], area, marker=marker, edgecolors=colors, facecolors=face_colors)
    style: dict[str, Any] = {"fontsize": 8, "ha": "center", "va": "center", "in_layout": False}
    for index, offset in enumerate(choose_label_offsets(polylines)):
        number, position = str(index + 1), polylines[index, 0]
        panel.annotate(number, position, xytext=tuple(offset), textcoords="offset points", color=colors[index], **style)
    panel.margins(0.12)
    panel.set(title=truncate_name(name), xticks=[], yticks=[])
    panel.set(
        xlabel=f"PC 1 ({projection.explained_variance[0]:.1%})", ylabel=f"PC 2 ({projection.explained_variance[1]:.1%})"
    )


def choose_label_offsets(polylines: np.ndarray) -> list[np.ndarray]:
    """Return, for each image, the nearest of `LABEL_OFFSETS` that avoids the markers and the earlier labels."""
    positions = PANEL_SIZE_POINTS * polylines / np.maximum(np.ptp(polylines, axis=(0, 1)), 1e-12)
    marker_positions = positions.reshape(-1, 2)
    label_positions = np.full((1, 2), np.inf)
    offsets = []
    for position in positions[:, 0]:
        candidates = position + LABEL_OFFSETS[:, None]
        label_distances = np.linalg.norm(candidates - label_positions, axis=2).min(1)
        marker_distances = np.linalg.norm(candidates - marker_positions, axis=2).min(1)
        # Clipping makes all candidates with enough clearance tie, so that `argmax` takes the nearest.
        offset = LABEL_OFFSETS[(3 * label_distances.clip(max=12) + marker_distances.clip(max=11)).argmax()]
        offsets.append(offset)
        label_positions = np.vstack([label_positions, position + offset])
    return offsets
