"""The study: its settings, and the accuracies on CIFAR-10 in Dhruv Gupta and Lucas Stewart's 2026 report."""

from pathlib import Path
from typing import Any

from shuffletruffle.files import read_json
from shuffletruffle.report.formatting import format_value

# The params of the shipped `full` profile, as a training run records them. A test checks them against params.yaml.
STUDY_SETTINGS = Path(__file__).with_name("study_settings.json")
UNCOMPARED_PREFIXES = ("seed", "gap_")  # Any seed replicates the study.
PUBLISHED_ACCURACIES = {
    name: dict(zip(("clean", "p16", "p8"), accuracies, strict=True))
    for name, accuracies in {
        "plain_fc": (65.62, 29.69, 21.81),
        "d_fc": (67.88, 67.88, 33.69),
        "n_fc": (70.62, 70.62, 70.62),
        "plain_cnn": (88.02, 55.84, 34.58),
        "d_cnn": (80.63, 80.63, 59.63),
        "n_cnn": (75.39, 75.39, 75.39),
        "plain_attention": (88.24, 55.16, 50.92),
        "d_attention": (77.66, 77.66, 56.72),
        "n_attention": (76.80, 76.80, 76.80),
    }.items()
}


def describe_deviations(name: str, params: dict[str, Any]) -> list[str]:
    """Describe each of the flattened `params` of the model `name` that differs from the study's value."""
    settings = read_json(STUDY_SETTINGS)
    expected = settings["all"] | settings[name]
    keys = [key for key in expected | params if not key.startswith(UNCOMPARED_PREFIXES)]
    return [
        f"{key} {format_value(params.get(key))} (study: {format_value(expected.get(key))})"
        for key in keys
        if params.get(key) != expected.get(key)
    ]
