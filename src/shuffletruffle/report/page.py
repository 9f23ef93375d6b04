"""Writing the report: one self-contained HTML page, with its charts and exports in the same directory."""

import base64
import io
import mimetypes
import re
from pathlib import Path

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from shuffletruffle.analysis.drawing import truncate_name
from shuffletruffle.analysis.metrics import compute_score_spread
from shuffletruffle.files import list_files, read_json, write_text
from shuffletruffle.report.error_analysis import ErrorAnalysis
from shuffletruffle.report.exports import write_exports
from shuffletruffle.report.figures import Chart, list_attention_files, list_charts, save_figures
from shuffletruffle.report.formatting import format_class_name, format_count, format_value
from shuffletruffle.report.methods import compose_methods, list_references
from shuffletruffle.report.results import ReportData
from shuffletruffle.report.summary import SIGNIFICANCE_LEVEL, summarize_results

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
THUMBNAIL_SIZE = 128
MAX_LOSSLESS_SIZE = 64
EXPORT_SUFFIXES = (".csv", ".tex", ".npz", ".pdf")


def write_report(report_data: ReportData, output_directory: Path) -> Path:
    """Write the exports, charts and page of `report_data` to `output_directory`, and return the page's path."""
    write_exports(report_data, output_directory)
    save_figures(report_data, output_directory)
    return write_page(report_data, output_directory, output_directory / "report.html")


def write_page(report_data: ReportData, export_directory: Path, path: Path, *, show_images: bool = True) -> Path:
    """Render `report_data` to `path`, with the figures in `export_directory` embedded, and return `path`.

    Without `show_images`, the page contains no test image.
    """
    loader = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "add_word_breaks": add_word_breaks,
        "describe_test": report_data.protocol.describe_test,
        "encode_file": encode_file,
        "encode_thumbnail": encode_thumbnail,
        "format_class_name": format_class_name,
        "format_count": format_count,
        "format_number": format,
        "format_value": format_value,
        "truncate_name": truncate_name,
    }
    charts = list_charts(report_data)
    attention_files = list_attention_files(report_data, export_directory) if show_images else {}
    methods = compose_methods(report_data)
    environment.globals |= {
        "report_data": report_data,
        "sections": list_sections(report_data, charts, has_attention=bool(attention_files)),
        "summary": summarize_results(report_data),
        "methods": methods,
        "references": list_references(methods),
        "charts": charts,
        "attention_files": attention_files,
        "export_directory": export_directory,
        "exports": list_exports(export_directory),
        "show_images": show_images,
        "pca_key": report_data.pca_directory and read_json(report_data.pca_directory / "key.json"),
        "significance_level": SIGNIFICANCE_LEVEL,
        "ErrorAnalysis": ErrorAnalysis,
        "compute_score_spread": compute_score_spread,
    }
    write_text(path, environment.get_template("report.html").render())
    return path


def list_sections(report_data: ReportData, charts: dict[str, list[Chart]], *, has_attention: bool) -> dict[str, str]:
    """Return the heading of each section that has content, by the name of its template."""
    sections = [
        ("curves", "Curves", charts["curves"]),
        ("reliance", "Feature reliance", charts["reliance"]),
        ("scores", report_data.score_name, report_data.results),
        ("comparisons", "Paired comparisons", report_data.comparisons),
        ("errors", "Error analysis", report_data.results),
        ("attention", "Attention maps", has_attention),
        ("embeddings", "Embedding shift", report_data.protocol.tests),
        ("methods", "Methods", True),
        ("settings", "Settings", True),
        ("files", "Files", True),
    ]
    return {name: heading for name, heading, content in sections if content}


def list_exports(directory: Path) -> list[str]:
    """Return the relative paths of the tables and then of the charts in `directory`."""
    names = [name for name in list_files(directory) if name.endswith(EXPORT_SUFFIXES) or name == "audit.json"]
    return sorted(names, key=lambda name: (name.endswith(".pdf"), name))


def add_word_breaks(name: str) -> Markup:
    """Return `name` as HTML that a browser may wrap after an underscore, period, slash or plus sign."""
    return Markup("<wbr>").join(re.split(r"(?<=[_./+])(?=\w)", name))


def format_data_url(media_type: str | None, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_file(path: Path) -> str:
    """Return the content of `path` as a data URL."""
    return format_data_url(mimetypes.guess_type(path)[0], path.read_bytes())


def encode_thumbnail(pixels: np.ndarray) -> str:
    """Return a WebP thumbnail of `pixels` as a data URL."""
    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "webp", quality=85, lossless=len(pixels) <= MAX_LOSSLESS_SIZE, method=1)
    return format_data_url("image/webp", buffer.getvalue())
