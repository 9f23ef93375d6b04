"""The `export` command, which logs a model to MLflow or writes it as an ONNX file."""

__lazy_modules__ = [
    "shuffletruffle.models.onnx_export",
    "shuffletruffle.models.references",
    "shuffletruffle.models.storage",
    "shuffletruffle.tracking.export",
]

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shuffletruffle.commands.options import Trust
from shuffletruffle.models.onnx_export import export_onnx
from shuffletruffle.models.references import resolve_model
from shuffletruffle.models.storage import load_model
from shuffletruffle.tracking.export import export_model


def handle_export(
    model: Annotated[Path, Argument(help="A model's directory, or its reference.")],
    onnx: Annotated[Path | None, Option(metavar="FILE", help="Write this ONNX file, and do not use MLflow.")] = None,
    trust: Trust = False,
) -> None:
    """Log a model to MLflow and print its model URI, or write it as an ONNX file."""
    directory = resolve_model(model)
    if onnx:
        export_onnx(load_model(directory, trust), onnx)
        print(onnx)
    else:
        print(export_model(directory, trust))
