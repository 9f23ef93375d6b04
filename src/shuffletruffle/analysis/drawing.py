"""The Matplotlib style and the helpers that all figures share."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from shuffletruffle.files import open_atomic

BLUE, ORANGE, RED, GREEN = "#2563a8", "#f0a030", "#c8403a", "#3a8f5c"
COLORS = [BLUE, ORANGE, RED, GREEN, "#7b4fa6", "#8c564b", "#d66fb4", "#5f6b7a", "#9a9a1e", "#1aa3b8"]
MARKERS = "o^sDvP*X"
# Those that are installed supply the glyphs that Matplotlib's default font lacks.
FALLBACK_FONTS = ["Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Arial Unicode MS", "Microsoft YaHei"]
STYLE: dict[Any, Any] = {
    "font.family": ["DejaVu Sans", *sorted({font.name for font in fontManager.ttflist} & set(FALLBACK_FONTS))],
    "text.parse_math": False,  # Otherwise, `$` in a class name starts mathtext.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
    "svg.fonttype": "none",  # The browser renders the text, so any writing system works.
    "svg.hashsalt": "",
}
# No timestamps, so that equal figures give identical files.
METADATA: dict[str, dict[str, Any]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
use_style = matplotlib.rc_context(STYLE)  # A decorator, so that a caller's own figures keep their style.


def create_subplots(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Return a figure and its `rows` x `columns` array of axes, each `width` by `height` inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


@use_style
def save_figure(figure: Figure, path: Path, *extra_formats: str) -> Path:
    """Save `figure` to `path`, and under the same stem in each of `extra_formats`. Return `path`."""
    title = figure.get_suptitle()
    for file_format in (path.suffix[1:], *extra_formats):
        metadata = METADATA[file_format] | ({"Title": title} if title else {})
        with open_atomic(path.with_suffix(f".{file_format}")) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(file, format=file_format, dpi=110, metadata=metadata)
        figure.set_layout_engine("none")  # The other formats reuse the layout.
    return path


@use_style
def picture_grid(images: list[np.ndarray], titles: list[str], columns: int, side: float = 1.9) -> Figure:
    """Draw `images` under their `titles`, in a grid of `columns` panels per row that are `side` inches wide."""
    figure, panels = create_subplots(math.ceil(len(images) / columns), columns, side, side + 0.3)
    for panel in panels.flat:
        panel.axis("off")
    for panel, image, title in zip(panels.flat, images, titles, strict=False):
        panel.imshow(image)
        panel.set_title(title, fontsize=9)
    return figure


def truncate_name(name: str, max_length: int = 28) -> str:
    """Shorten `name` to `max_length` characters by cutting words from its middle. Names tend to differ at the end."""
    if len(name) <= max_length:
        return name
    half = max_length // 2
    head = re.match(r"(.*[^\W_])[\W_]", name[: half + 1])
    prefix = head[1] if head else name[: half - 1]
    remainder = name[len(prefix) - max_length :]
    tail = re.search(r"[\W_]([^\W_].*)", remainder)
    return f"{prefix}…{tail[1] if tail else remainder[1:]}"
