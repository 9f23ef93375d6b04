"""Recognizing the output directories of releases up to 0.2.0, which have no manifest."""

import json
from pathlib import Path

from shuffletruffle.files import compute_sha256, list_files

AUDIT_FILES = ["report.html", "audit.csv", "pairs.csv", "predictions.csv", "table.tex"]
AUDIT_CHARTS = ["comparison.svg", "comparison.pdf", "comparison.png", "patch_size*.svg", "patch_size*.pdf"]
DEMO_FILES = [".dvc/config*", ".dvc/.gitignore", ".dvcignore", ".git?*", "*.yaml", "images/README.md"]
DEMO_SOURCES = ["networks/**/*", "stages/**/*", "src/**/*"]


def list_legacy_files(directory: Path, writer: str) -> list[str]:
    """Return the relative paths of the files in `directory` that `writer` wrote, recognized by their content."""
    patterns = []
    if writer == "audit" and contains_text(directory / "report.html", "<title>shuffletruffle: "):
        patterns = [*AUDIT_FILES, *AUDIT_CHARTS]
        if contains_text(directory / "classes.csv", "model,test,class,accuracy\n"):
            patterns.append("classes.csv")
    elif writer == "seeds" and contains_text(directory / "audit.csv", "model,test,seeds,accuracy"):
        patterns = ["audit.csv", "table.tex", "comparison.pdf"]
    elif writer == "demo" and contains_text(directory / ".dvc/config.local", "no_scm = true"):
        patterns = [*DEMO_FILES, *DEMO_SOURCES] if (directory / "src/shuffletruffle").is_dir() else []
    elif writer == "solver" and is_weights_metadata(directory / "solver.json"):
        patterns = ["solver.json", "weights.safetensors"]
    elif writer == "model" and is_weights_metadata(directory / "model.json"):
        if (directory / "training.json").exists():
            return []
        code_files = [
            name for name in list_files(directory) if name.startswith("code/") and name.endswith((".py", ".pt2"))
        ]
        return ["model.json", "weights.safetensors", *code_files]
    files = (file for pattern in patterns for file in directory.glob(pattern) if file.is_file())
    return [file.relative_to(directory).as_posix() for file in files]


def contains_text(path: Path, text: str) -> bool:
    """Return whether the first 4 KiB of the file `path` contain `text`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return text.encode() in file.read(4096)


def is_weights_metadata(path: Path) -> bool:
    """Return whether the JSON file `path` has the checksum of the weights in the same directory."""
    try:
        expected_sha256: str = json.loads(path.read_bytes())["weights_sha256"]
        return expected_sha256 == compute_sha256(path.with_name("weights.safetensors"))
    except (OSError, ValueError, KeyError, TypeError):
        return False
