"""The `train` command, which trains and evaluates one model as a temporary DVC experiment."""

import time
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from shuffletruffle.commands.dvc_runner import run_temporary_experiment
from shuffletruffle.commands.experiments import TEXT_COLUMNS, build_model_row, format_table, list_columns
from shuffletruffle.commands.params import read_single_model_config
from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.models.model_store import get_reference
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.params.base import require_known
from shuffletruffle.pipeline.experiments import Experiment
from shuffletruffle.pipeline.overrides import build_overrides, format_value
from shuffletruffle.pipeline.study import MODEL_CLASSES, resolve_model_class


def select_model(model: str | None, model_class: str | None) -> str:
    """Return whichever of the argument `model` and the option `model_class` is given."""
    if model and not model_class:
        return model
    if model or not model_class:
        raise UserError("give either a model, such as n_cnn, or `--model_class`, such as N-shuffletruffle-CNN")
    try:
        require_known("--model_class", model_class, MODEL_CLASSES)
    except ValueError as error:
        raise UserError(str(error)) from error
    return model_class


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse each `KEY=VALUE` of `assignments`. A value is YAML, as in params.yaml."""
    settings = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if not (key and text):
            raise UserError(f"`--set` takes KEY=VALUE, such as augment.mix=0.5, not {assignment!r}")
        if key in settings:
            raise UserError(f"`--set` has the key `{key}` twice")
        try:
            settings[key] = YAML(typ="safe").load(text)
        except YAMLError as error:
            raise UserError(f"`--set`: the value of `{key}` is not valid YAML: {text}") from error
    return settings


def run_training_experiment(
    model: str, profile: str | None, settings: dict[str, Any], seed: int | None, experiment_name: str | None
) -> None:
    """Run the pipeline for `model` alone, with `settings`, as the experiment `experiment_name`, and print the results.

    `profile` and `seed` replace those in params.yaml, unless they are None.
    """
    project = require_project_root()
    model_name, profile = resolve_model_class(model, profile)
    config = read_single_model_config(model_name, profile)
    overrides = [f"profile={format_value(config.profile)}", f"lineup={format_value([model_name])}"]
    overrides += build_overrides(config, model_name, settings)
    if seed is not None:
        overrides.append(f"seed={seed}")
    experiment_name = experiment_name or f"{model_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    experiment = run_temporary_experiment(project, experiment_name, overrides)

    row = build_model_row(experiment, model_name)
    columns = ["model", *(column for column in list_columns([row]) if column not in TEXT_COLUMNS)]
    print(f"\n{format_table([row], [column for column in columns if row.get(column) is not None])}\n")
    print(f"Curves: {save_curves(experiment, config.profile, model_name).resolve()}")
    if record := experiment.read_record(model_name):
        print(f"Model: {get_reference(record)}")
    print(f"Experiment: {experiment.name}")


def save_curves(experiment: Experiment, profile: str, model_name: str) -> Path:
    """Copy the training curves of `model_name` from the outputs of `experiment`, and return the figure's path."""
    plot_directory = Path("plots", profile)
    output_directory = plot_directory / "experiments" / experiment.name
    with OutputDirectory(output_directory, "train").write() as staging:
        for path in (plot_directory / "models" / model_name / "curves.png", plot_directory / "report/curves.csv"):
            (staging / path.name).write_bytes(experiment.read_file(path.as_posix()))
    return output_directory / "curves.png"
