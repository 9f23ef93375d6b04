"""The `tune` command, which searches for a model's hyperparameters and prints the command that applies the best."""

__lazy_modules__ = [
    "shuffletruffle.commands.dvc_runner",
    "shuffletruffle.commands.parallel",
    "shuffletruffle.commands.params",
    "shuffletruffle.commands.project",
    "shuffletruffle.commands.run",
    "shuffletruffle.pipeline.plans",
    "shuffletruffle.tuning.definition",
    "shuffletruffle.tuning.reproduction",
    "shuffletruffle.tuning.space",
    "shuffletruffle.tuning.trial",
    "shuffletruffle.tuning.worker",
]

from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shuffletruffle.commands.dvc_runner import lock_pipeline, require_git, run_dvc
from shuffletruffle.commands.parallel import LOG_DIRECTORY, create_slots
from shuffletruffle.commands.params import read_single_model_config
from shuffletruffle.commands.project import require_project_root
from shuffletruffle.commands.run import select_params
from shuffletruffle.errors import UserError, import_extra
from shuffletruffle.pipeline.plans import LOCAL_MARKER
from shuffletruffle.signals import raise_on_stop_signals
from shuffletruffle.tuning.definition import create_search_definition
from shuffletruffle.tuning.metrics import Metric, require_measured
from shuffletruffle.tuning.reproduction import format_command, warn_about_stored_weights
from shuffletruffle.tuning.space import build_boundary_configs, parse_space
from shuffletruffle.tuning.trial import TrialTrainer
from shuffletruffle.tuning.worker import WorkerProcess

if TYPE_CHECKING:
    from shuffletruffle.tuning.search import Search

PARAM_HELP = "A setting and its values: NAME=LOW:HIGH, with :log or an integer :STEP, or NAME=A,B,C. Repeatable."


def handle_tune(
    model: Annotated[str, Argument(help="An entry of `models` in params.yaml.")],
    params: Annotated[list[str], Option("--param", help=PARAM_HELP)],
    trials: Annotated[int, Option(min=1, help="The total number of trials, including those of earlier commands.")] = 20,
    metric: Annotated[Metric, Option(help="The validation metric to optimize.")] = Metric.ACCURACY,
    prune: Annotated[bool, Option(help="Stop the trials that fall below the median.")] = True,
    profile: Annotated[str | None, Option(help="First set `profile` in params.yaml to this value.")] = None,
    jobs: Annotated[int, Option(min=1, help="The number of trials to train in parallel.")] = 1,
    launcher: Annotated[str, Option(help="A command that launches each training job, such as srun.")] = "",
) -> None:
    """Search for a model's hyperparameters on the validation split, and print the command that applies the best."""
    import_extra("optuna", "tune")
    from shuffletruffle.tuning.search import open_search

    require_git(require_project_root())
    space = parse_space(params)
    config = read_single_model_config(model, profile)
    boundary_configs = build_boundary_configs(config, model, space)
    for training in boundary_configs:
        require_measured(metric, training)
    slots = create_slots(jobs, launcher) if jobs > 1 or launcher else []
    with lock_pipeline(Path()):
        select_params(profile, lineup=None)
        LOCAL_MARKER.unlink(missing_ok=True)  # This reruns `plan`, which detects new symlinks. DVC does not.
        run_dvc("repro", "split_and_norm")
        definition = create_search_definition(config, model, space, boundary_configs, metric, is_pruning=prune)

    raise_on_stop_signals()
    with open_search(definition) as search:
        finished_count = len(search.list_finished_trials())
        print(f"\nThe search in {definition.directory} has {finished_count} finished trials so far.", flush=True)
        if finished_count < trials and slots:
            run_trials_in_parallel(search, trials, slots[: trials - finished_count])
        elif finished_count < trials:
            search.run_trials(TrialTrainer(definition.inputs).run_trial, trials)
        report_best_trial(search)


def run_trials_in_parallel(search: "Search", trial_count: int, slots: list[dict[str, str]]) -> None:
    """Complete `search` up to `trial_count` trials, with one job in each of `slots`. A job's failure stops no other."""
    definition = search.definition
    futures = []
    with ThreadPoolExecutor(len(slots)) as pool, ExitStack() as workers:  # Closing a worker ends its thread.
        for index, slot in enumerate(slots):
            log_path = LOG_DIRECTORY / f"tune-{definition.directory.name}-{index}.log"
            worker = workers.enter_context(closing(WorkerProcess(definition.inputs, slot, log_path)))
            print(f"job {index}: started, writing to {log_path}", flush=True)
            futures.append(pool.submit(search.run_trials, worker.run_trial, trial_count))
        wait(futures)
    for future in futures:
        future.result()


def report_best_trial(search: "Search") -> None:
    """Print the best trial of `search` and the command that reproduces it, and log both to the search's run."""
    best = search.find_best_trial()
    if best is None:
        last_trial = search.list_finished_trials()[-1]
        raise UserError(f"every trial failed. The last was {search.describe_trial(last_trial)}")
    command = format_command(search.definition, best.settings, best.result)
    metrics = {f"best_{name}": value for name, value in best.result.metrics.items()}
    search.tracker.finish_search("FINISHED", metrics, {"best_trial": str(best.number), "command": command})
    state_counts = Counter(trial.result.state for trial in search.list_finished_trials())
    print(f"\nTrials: {', '.join(f'{count} {state}' for state, count in state_counts.items())}.")
    print(f"The best is {search.describe_trial(best)}", flush=True)
    warn_about_stored_weights(search.definition, best.settings, best.result)
    print(f"To train it as a DVC experiment:\n\n{command}")
