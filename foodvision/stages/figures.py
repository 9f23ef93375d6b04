"""The figures that the from-scratch model and the transfer model both get."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from shuffletruffle.analysis.curves import draw_curves
from shuffletruffle.analysis.drawing import GREEN, RED, create_subplots, picture_grid, save_figure, use_style
from shuffletruffle.analysis.predictions import PredictionArrays, Predictions, compute_confusion_matrix
from shuffletruffle.data.images import Images
from shuffletruffle.models.model_store import TrainingRecord

EXAMPLE_COUNT = 18
COLUMN_COUNT = 6


def save_figures(
    title: str, record: TrainingRecord, test: Images, predictions: Predictions, directory: Path
) -> list[Path]:
    """Save to `directory` the curves of the training `record` under `title`, and its `predictions` on `test`."""
    figures = {
        "curves": draw_curves(title, record["histories"]["classifier"], record["kept_epoch"]),
        "confusion": draw_confusion_matrix(predictions.clean, predictions.classes),
        "predictions": draw_predictions(test, predictions.clean, predictions.classes),
    }
    return [save_figure(figure, directory / f"{name}.png") for name, figure in figures.items()]


@use_style
def draw_confusion_matrix(predictions: PredictionArrays, classes: list[str]) -> Figure:
    counts = compute_confusion_matrix([predictions], len(classes))
    inches = min(2.8 + 0.3 * len(classes), 20)
    figure, ((axes,),) = create_subplots(1, 1, inches, inches)
    axes.imshow(counts, cmap="Blues")
    for row, column in np.argwhere(counts):
        color = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted class", ylabel="True class", title=f"{counts.trace()} of {counts.sum()} correct")
    return figure


def draw_predictions(images: Images, predictions: PredictionArrays, classes: list[str]) -> Figure:
    """Draw the misclassified `images` first, and then the correct ones with the lowest confidence."""
    is_correct = predictions.correct
    indices = np.lexsort((predictions.confidence, is_correct))[:EXAMPLE_COUNT]
    titles = []
    for index in indices:
        title = f"{classes[predictions.predicted[index]]} {predictions.confidence[index]:.0%}"
        titles.append(title if is_correct[index] else f"{title}, true: {classes[images.labels[index]]}")
    figure = picture_grid(list(images.data[indices]), titles, COLUMN_COUNT)
    for axes, index in zip(figure.axes, indices, strict=False):
        axes.title.set_color(GREEN if is_correct[index] else RED)
    return figure
