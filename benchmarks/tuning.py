"""The wall-clock time of a trial of `shuffletruffle tune`, relative to the time of its epochs."""

from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import optuna

from benchmarks.timing import Row, time_command
from shuffletruffle.commands.project import init_project
from shuffletruffle.tuning.definition import SEARCH_DIRECTORY
from shuffletruffle.tuning.search import JOURNAL_FILE, STUDY_NAME, FinishedTrial, open_journal

TRIAL_COUNT = 10
# Under the demo profile, whose trainings are the shortest, and so have the largest relative overhead.
SEARCHES = [("plain_fc", ""), ("n_cnn", ""), ("plain_fc", "--launcher env")]


def measure_trial_overhead() -> Iterator[Row]:
    """Yield a row for each of `SEARCHES`. Only the first has to run the data stages and create MLflow's store."""
    with TemporaryDirectory() as directory, chdir(directory):
        init_project(Path())
        for index, (model, options) in enumerate(SEARCHES):
            arguments = f"{model} --profile demo --param lr=1e-4:1e-1:log --trials {TRIAL_COUNT} {options}"
            total_seconds = time_command("tune", f"shuffletruffle tune {arguments}")["seconds"]
            (search_directory,) = SEARCH_DIRECTORY.iterdir()
            yield {"search": f"{model} {options}".strip()} | summarize_search(search_directory, total_seconds)
            search_directory.rename(f"search-{index}")  # Otherwise the next command could resume it.


def summarize_search(directory: Path, total_seconds: float) -> Row:
    """Compare the time from each trial's start to the next's, which includes all logging, with that of its epochs.

    The first trial is left out, since it includes a job's start-up. The last only marks the end of the one before.
    """
    trials = optuna.load_study(study_name=STUDY_NAME, storage=open_journal(directory / JOURNAL_FILE)).trials
    start_times = [trial.datetime_start.timestamp() for trial in trials if trial.datetime_start]
    results = [FinishedTrial.from_optuna(trial).result for trial in trials]
    train_seconds = [sum(epoch["seconds"] for epoch in result.history) for result in results]
    measured_count = len(trials) - 2
    seconds_per_trial = (start_times[-1] - start_times[1]) / measured_count
    train_seconds_per_trial = sum(train_seconds[1:-1]) / measured_count
    overhead_seconds = len(trials) * (seconds_per_trial - train_seconds_per_trial)
    return {
        "pruned": sum(result.state == "pruned" for result in results[1:-1]),
        "training per trial, s": round(train_seconds_per_trial, 2),
        "total per trial, s": round(seconds_per_trial, 2),
        "ratio": round(seconds_per_trial / train_seconds_per_trial, 2),
        "once per command, s": round(total_seconds - sum(train_seconds) - overhead_seconds, 1),
    }
