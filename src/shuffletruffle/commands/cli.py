"""The commands and their options. The imports are lazy, so that a command loads only the modules that it uses."""

__lazy_modules__ = [
    "shuffletruffle.commands.experiments",
    "shuffletruffle.commands.models",
    "shuffletruffle.commands.params",
    "shuffletruffle.commands.predict",
    "shuffletruffle.commands.project",
    "shuffletruffle.commands.run",
    "shuffletruffle.commands.seeds",
    "shuffletruffle.commands.sharing",
    "shuffletruffle.commands.solver",
    "shuffletruffle.commands.train",
    "shuffletruffle.commands.ui",
    "shuffletruffle.commands.upgrade",
    "shuffletruffle.pipeline.study",
]

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shuffletruffle.commands.audit import handle_audit
from shuffletruffle.commands.experiments import show_experiments
from shuffletruffle.commands.export import handle_export
from shuffletruffle.commands.models import remove_models, show_models
from shuffletruffle.commands.options import ShareImages, Trust
from shuffletruffle.commands.params import show_params
from shuffletruffle.commands.predict import show_predictions
from shuffletruffle.commands.project import init_project
from shuffletruffle.commands.run import run_demo, run_pipeline
from shuffletruffle.commands.seeds import run_seeds
from shuffletruffle.commands.sharing import pull_project, push_project
from shuffletruffle.commands.solver import train_and_save_solver, unshuffle_and_report
from shuffletruffle.commands.train import parse_assignments, run_training_experiment, select_model
from shuffletruffle.commands.tune import handle_tune
from shuffletruffle.commands.ui import restore_project_runs, serve_ui
from shuffletruffle.commands.upgrade import upgrade_project
from shuffletruffle.errors import exit_with_message
from shuffletruffle.pipeline.study import combine_settings
from shuffletruffle.startup import VERBOSE_VARIABLE, configure_logging, initialize_process

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)
Lineup = Annotated[
    str | None, Option(help="First set `lineup` in params.yaml to an entry of `lineups`, or to models: n_cnn,d_cnn.")
]
Remote = Annotated[str | None, Option(help="The DVC remote. If omitted, DVC's default remote.")]
GitRemote = Annotated[str, Option(help="The git remote that stores the DVC experiments.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


@app.command("init")
def handle_init(directory: Annotated[Path, Argument(help="The root directory of the new project.")]) -> None:
    """Create a DVC project with the pipeline and its params."""
    init_project(directory)


@app.command("upgrade")
def handle_upgrade(
    force: Annotated[bool, Option("--force", help="On a merge conflict, take this release's file.")] = False,
) -> None:
    """Upgrade a project's pin, dvc.yaml, stages and params to the installed release. Your additions are preserved."""
    upgrade_project(force=force)


@app.command("demo")
def handle_demo(lineup: Lineup = "study") -> None:
    """Run the pipeline on a small bundled dataset of digits, in a copy of the project under demo/."""
    run_demo(lineup)


@app.command("run")
def handle_run(
    profile: Annotated[str | None, Option(help="First set `profile` in params.yaml to this value.")] = None,
    lineup: Lineup = None,
    jobs: Annotated[int, Option(min=1, help="The number of models to train in parallel.")] = 1,
    launcher: Annotated[str, Option(help="A command that launches each training job, such as srun.")] = "",
) -> None:
    """Run the stages that are out of date, and print the metrics."""
    run_pipeline(profile, lineup, jobs, launcher)


@app.command("train")
def handle_train(
    model: Annotated[str | None, Argument(help="An entry of `models` in params.yaml.")] = None,
    model_class: Annotated[
        str | None,
        Option("--model_class", "--model-class", help="Or a name in the original report, as Plain-Old-CIFAR10-FC."),
    ] = None,
    profile: Annotated[
        str | None, Option(help="By default, full for a name in the report, and otherwise the profile in params.yaml.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Sets `epochs`.")] = None,
    batch_size: Annotated[int | None, Option("--batch_size", "--batch-size", help="Sets `batch_size`.")] = None,
    learning_rate: Annotated[float | None, Option("--learning_rate", "--learning-rate", help="Sets `lr`.")] = None,
    l2_regularization: Annotated[
        float | None, Option("--l2_regularization", "--l2-regularization", help="Sets `weight_decay`.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Sets any setting of the model, as in augment.mix=0.5. Repeatable."),
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="By default, `seed` in params.yaml.")] = None,
    name: Annotated[str | None, Option(help="The experiment's name. By default, the model and the time.")] = None,
) -> None:
    """Train and evaluate one model as a DVC experiment. The workspace's params and results do not change."""
    settings = combine_settings(
        parse_assignments(assignments or []), epochs, batch_size, learning_rate, l2_regularization
    )
    run_training_experiment(select_model(model, model_class), profile, settings, seed, name)


@app.command("params")
def handle_params(
    model: Annotated[str, Argument(help="An entry of `models` in params.yaml.")],
    profile: Annotated[str | None, Option(help="By default, the profile in params.yaml.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's resolved hyperparameters, and the key of params.yaml that sets each."""
    show_params(model, profile, as_json=as_json)


app.command("tune")(handle_tune)


@app.command("experiments")
def handle_experiments(
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help="Sort by this column, with the best value first.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV instead of a table.")] = False,
) -> None:
    """List the DVC experiments, with the params and the metrics that each changed."""
    show_experiments(sort, as_csv=as_csv)


@app.command("seeds")
def handle_seeds(seeds: Annotated[list[int], Argument(help="Two or more distinct random seeds.")]) -> None:
    """Run one DVC experiment per seed, and print and save each metric's mean and standard deviation."""
    run_seeds(seeds)


@app.command("models")
def handle_models(as_json: AsJson = False) -> None:
    """List the trained models, with the references that other commands accept."""
    show_models(as_json=as_json)


@app.command("remove")
def handle_remove(references: Annotated[list[str], Argument(help="As listed by `shuffletruffle models`.")]) -> None:
    """Delete models from the model store."""
    remove_models(references)


@app.command("push")
def handle_push(remote: Remote = None, git_remote: GitRemote = "origin", share_images: ShareImages = False) -> None:
    """Upload the stored models, the stage outputs and the DVC experiments to the remotes."""
    push_project(remote, git_remote, share_images=share_images)


@app.command("pull")
def handle_pull(remote: Remote = None, git_remote: GitRemote = "origin") -> None:
    """Download the stored models, the stage outputs and the DVC experiments from the remotes."""
    pull_project(remote, git_remote)


@app.command("restore")
def handle_restore(share_images: ShareImages = False) -> None:
    """Log the runs that MLflow is missing, from the model store and the stage outputs."""
    restore_project_runs(share_images=share_images)


@app.command("ui")
def handle_ui(port: Annotated[int, Option(min=1, max=65535, help="The TCP port to listen on.")] = 5000) -> None:
    """Restore missing runs, then serve the MLflow UI on 127.0.0.1."""
    serve_ui(port)


@app.command("predict")
def handle_predict(
    model: Annotated[str, Argument(help="A saved model, or any other model that `audit` loads without options.")],
    images: Annotated[list[Path], Argument(help="Image files, or directories of images.")],
    top: Annotated[int, Option(min=1, help="The number of classes per image in the table.")] = 3,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the probability of every class.")] = False,
    trust: Trust = False,
) -> None:
    """Print a model's predicted classes and probabilities for images."""
    show_predictions(model, images, top, as_json=as_json, trust=trust)


app.command("export")(handle_export)
app.command("audit")(handle_audit)


@app.command("train-solver")
def handle_train_solver(
    directory: Annotated[Path, Argument(help="A directory of unshuffled images. No labels are needed.")],
    out: Annotated[Path, Option(help="The output directory for the solver.")],
    size: Annotated[int, Option(min=2, help="The side length, in pixels, to resize and crop the images to.")] = 224,
    patch: Annotated[int, Option(min=1, help="The side length of a patch, in pixels.")] = 16,
    steps: Annotated[int | None, Option(min=1, help="Training steps. Fewer are faster, and less accurate.")] = None,
    flip: Annotated[bool, Option(help="Augment with horizontal flips. Disable this for images of text.")] = True,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")] = 0,
) -> None:
    """Train a jigsaw solver, which reassembles shuffled patches."""
    train_and_save_solver(directory, out, image_size=size, patch_size=patch, steps=steps, flip=flip, seed=seed)


@app.command("unshuffle")
def handle_unshuffle(
    solver: Annotated[Path, Argument(help="The directory of a jigsaw solver, or of a model that has one.")],
    images: Annotated[list[Path], Argument(help="Shuffled image files, or directories of them.")],
    out: Annotated[Path, Option(help="The output directory for the restored images.")],
    trust: Trust = False,
) -> None:
    """Reassemble shuffled images with a jigsaw solver, and print its confidence for each."""
    unshuffle_and_report(solver, images, out, trust=trust)


def enable_verbose(is_set: bool) -> None:
    """If `is_set`, show tracebacks in this process and in the stages that it starts."""
    if is_set:
        os.environ[VERBOSE_VARIABLE] = "1"
        configure_logging()


@app.callback()
def declare_common_options(
    verbose: Annotated[bool, Option("--verbose", callback=enable_verbose, help="Show an error's traceback.")] = False,
) -> None:
    """Measure what image classifiers lose when an image's patches are shuffled."""


def main() -> None:
    """Run the command line. The common options may come before or after a command's name."""
    initialize_process()
    group = typer.main.get_group(app)
    for option in group.params:
        option.expose_value = False
    for command in group.commands.values():
        command.params += group.params
    with exit_with_message():
        group()
