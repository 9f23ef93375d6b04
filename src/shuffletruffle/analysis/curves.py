"""Training curves: loss and accuracy per epoch."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shuffletruffle.analysis.drawing import BLUE, GREEN, ORANGE, RED, create_subplots, use_style
from shuffletruffle.analysis.perturbations import describe_perturbation

# The legend label and color of a curve, by the prefix of its metric.
SPLIT_STYLES = {"train": ("training", BLUE), "val": ("validation", ORANGE), "test": ("test", ORANGE)}
PANEL_TITLES = ("Loss", "Accuracy (%)", "Accuracy lost to shuffling (points)")
GAP_PREFIX = "val_gap_"
MAX_EPOCHS_WITH_MARKERS = 20
History = list[dict[str, float]]


@use_style
def draw_curves(title: str, history: History, kept_epoch: int) -> Figure:
    """Plot `history`, which has the metrics of each epoch, and mark `kept_epoch`, whose weights were saved."""
    gap_metrics = [metric for metric in history[-1] if metric.startswith(GAP_PREFIX)]
    figure, (panels,) = create_subplots(1, 3 if gap_metrics else 2, 3.7, 3.1)
    for prefix, (label, color) in SPLIT_STYLES.items():
        if f"{prefix}_loss" in history[-1]:
            plot_metric(panels[0], history, f"{prefix}_loss", label, color)
            plot_metric(panels[1], history, f"{prefix}_acc", label, color)
    for metric, color, line_style in zip(gap_metrics, (GREEN, RED), ("-", "--"), strict=False):
        label = describe_perturbation(metric.removeprefix(GAP_PREFIX))
        plot_metric(panels[2], history, metric, label, color, line_style)
    for panel, panel_title in zip(panels, PANEL_TITLES, strict=False):
        panel.axvline(kept_epoch, color="0.75", linestyle=":", label="saved epoch")
        panel.set(xlabel="Epoch", title=panel_title)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        panel.legend(fontsize=8)
    figure.suptitle(title)
    return figure


def plot_metric(panel: Axes, history: History, metric: str, label: str, color: str, line_style: str = "-") -> None:
    rows = [row for row in history if metric in row]
    epochs = [row["epoch"] for row in rows]
    marker = "o" if len(epochs) <= MAX_EPOCHS_WITH_MARKERS else ""
    panel.plot(epochs, [row[metric] for row in rows], line_style, marker=marker, ms=3, label=label, color=color)
