"""The search space, the study, its trials and its MLflow runs, in this process."""

import os
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from shuffletruffle.commands.parallel import create_slots
from shuffletruffle.commands.tune import run_trials_in_parallel
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_json
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.overrides import override_settings
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.tuning.definition import create_search_definition
from shuffletruffle.tuning.metrics import Metric, require_measured, summarize_epoch
from shuffletruffle.tuning.search import JOURNAL_FILE, open_search
from shuffletruffle.tuning.space import Choices, Interval, build_boundary_configs, match_setting_types, parse_space
from shuffletruffle.tuning.trial import SPLIT_FILES, SearchInputs, TrialRequest, TrialResult, TrialTrainer
from tests.support import (
    INPUTS,
    ROOT,
    TINY_PARAMS,
    append_text,
    create_noise_images,
    get_training_config,
    load_pipeline_config,
    load_shipped_params,
)

SMALL_NETWORK = {"profiles.demo.models.n_fc.patch_widths": [8, 8, 8], "profiles.demo.models.n_fc.widths": [8, 8]}


def create_definition(arguments=("lr=1e-4:1e-1:log",), changes=None, metric=Metric.ACCURACY):
    config = PipelineConfig.parse(load_shipped_params(TINY_PARAMS | SMALL_NETWORK | (changes or {})))
    space = parse_space(list(arguments))
    return create_search_definition(
        config, "n_fc", space, build_boundary_configs(config, "n_fc", space), metric, is_pruning=True
    )


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A directory with the stages, a split of noise and an empty MLflow store, and a search definition for it."""
    directory = tmp_path_factory.mktemp("tuning")
    shutil.copytree(ROOT / "stages", directory / "stages")
    with chdir(directory):
        write_json(SPLIT_FILES[2], INPUTS.model_dump())
        create_noise_images(64).save(SPLIT_FILES[0])
        create_noise_images(40, seed=1).save(SPLIT_FILES[1])
        TrackingStore.for_project(directory).connect()
        return directory, create_definition()


@pytest.fixture
def definition(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template[0], tmp_path / "project"))
    return template[1]


def score_learning_rate(request, should_prune):
    """A trial runner without training, whose accuracy and loss both equal the learning rate."""
    lr = request.config.model.lr
    history = []
    for epoch in range(1, request.config.model.epochs + 1):
        history.append({"epoch": epoch, "seconds": 0.001, "val_acc": lr, "val_loss": lr})
        if should_prune(history):
            return TrialResult(state="pruned", history=history)
    return TrialResult(state="complete", history=history, metrics={"acc_val": lr, "loss_val": lr})


def run_search(definition, trial_count, run_trial=score_learning_rate):
    with open_search(definition) as search:
        search.run_trials(run_trial, trial_count)
        return search


def list_runs(experiment="tuning"):
    return RunRepository(TrackingStore.for_project(Path.cwd()), experiment).search_runs()


def create_request(definition, **settings):
    config = override_settings(definition.config, "n_fc", settings)
    return TrialRequest(number=0, config=config, checkpoint_directory=definition.directory)


def list_losses(history):
    return [(epoch["train_loss"], epoch["val_loss"]) for epoch in history]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4:1e-1:log", Interval(0.0001, 0.1, is_log=True)),
        ("32:128:16", Interval(32, 128, step=16)),
        ("adamw,3e-4,true", Choices(["adamw", 0.0003, True])),
        ("[64,32],[16]", Choices([[64, 32], [16]])),
    ],
)
def test_range_syntax_is_parsed(text, expected):
    assert parse_space([f"name={text}"]) == {"name": expected}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("lr", "expected NAME="),
        ("lr=1:1", "LOW must be below HIGH"),
        ("lr=0:1:log", "positive LOW"),
        ("lr=0.1:inf", "not a finite number"),
        ("lr=0.1:1:lin", "must be `log`"),
        ("lr=0.1,0.1", "listed twice"),
        ("epochs=1:10:4", "multiple of the STEP"),
        ("rl=0.1:1", "unknown key 'rl'"),
        ("lr=0:1", "lr: Input should be greater than 0"),
        ("epochs=1.5:4", "epochs: Input should be a valid integer"),
        ("optimizer=adamw,sgd,adam", "not 'sgd'"),
        ("augment.mixup_alpha=0.1:1", "no effect"),
    ],
)
def test_invalid_range_is_refused(argument, message):
    with pytest.raises(UserError, match=message):
        build_boundary_configs(load_pipeline_config("demo"), "n_fc", parse_space([argument]))


def test_integer_bounds_are_continuous_only_for_float_settings():
    space = parse_space(["augment.mix=0:1", "augment.randaugment_ops=0:2", "lr=1:3"])
    space = match_setting_types(space, build_boundary_configs(load_pipeline_config("demo"), "n_fc", space))
    assert list(map(str, space.values())) == ["0.0:1.0", "0:2", "1.0:3.0"]


def test_shuffled_accuracy_is_the_accuracy_minus_the_gap():
    epoch = {"val_loss": 0.5, "val_gap_p16": 20.0, "val_gap_p8": 30.0}
    metrics = summarize_epoch(get_training_config("plain_cnn"), epoch, accuracy=90)
    assert metrics == {"acc_val": 90, "loss_val": 0.5, "acc_val_p16": 70, "acc_val_p8": 60}


@pytest.mark.parametrize("metric", [Metric.LOSS, Metric.SHUFFLED])
def test_metric_that_ignores_the_solver_is_refused(metric):
    with pytest.raises(UserError, match="without the model's `solver`"):
        require_measured(metric, get_training_config("tuned_d_cnn"))


def test_key_ignores_the_current_value_of_a_searched_setting(definition):
    assert create_definition(changes={"profiles.demo.models.n_fc.lr": 0.05}).key == definition.key


def test_key_changes_with_settings_ranges_metric_data_and_code(definition):
    keys = [definition.key, create_definition(changes={"models.n_fc.weight_decay": 0.5}).key]
    keys += [create_definition(["lr=1e-4:1e-1"]).key, create_definition(metric=Metric.LOSS).key]
    create_noise_images(40, seed=2).save(SPLIT_FILES[1])
    keys.append(create_definition().key)
    append_text(Path("stages/train.py"), "EDITED = True\n")
    keys.append(create_definition().key)
    assert len(set(keys)) == 6


def test_project_with_a_different_library_copy_is_refused(definition):
    Path("src/shuffletruffle/training").mkdir(parents=True)
    Path("src/shuffletruffle/training/loop.py").write_text("EDITED = True\n")
    with pytest.raises(UserError, match=r"loop\.py differs from the library"):
        create_definition()


@pytest.mark.parametrize(("metric", "select_best"), [(Metric.ACCURACY, max), (Metric.LOSS, min)])
def test_weak_trials_are_pruned_and_the_best_is_selected(definition, metric, select_best):
    search = run_search(replace(definition, metric=metric), 14)
    trials = search.list_finished_trials()
    assert {trial.result.state for trial in trials} == {"complete", "pruned"}
    assert search.find_best_trial().settings["lr"] == select_best(trial.settings["lr"] for trial in trials)


def test_interrupted_search_equals_an_uninterrupted_one(definition):
    def raise_in_third_trial(request, should_prune):
        result = score_learning_rate(request, should_prune)
        if request.number == 2:
            raise KeyboardInterrupt
        return result

    expected = run_search(replace(definition, key="uninterrupted"), 7).list_finished_trials()
    with pytest.raises(KeyboardInterrupt):
        run_search(definition, 7, raise_in_third_trial)
    append_text(definition.directory / JOURNAL_FILE, '{"op_code":')
    assert run_search(definition, 7).list_finished_trials() == expected


def test_repeated_settings_are_trained_once(definition):
    learning_rates = []

    def record_trial(request, should_prune):
        learning_rates.append(request.config.model.lr)
        return score_learning_rate(request, should_prune)

    run_search(replace(definition, space=parse_space(["lr=0.1,0.2"])), 5, record_trial)
    assert sorted(learning_rates) == [0.1, 0.2]


def test_running_search_cannot_be_opened_again(definition):
    with open_search(definition), pytest.raises(UserError, match="running already"):
        run_search(definition, 1)


def test_each_trial_has_one_child_run_outside_the_training_experiment(definition):
    run_search(definition, 1)
    trials = run_search(definition, 2).list_finished_trials()
    parent, *children = list_runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in children] == [parent.info.run_id] * 2
    assert [run.data.metrics["acc_val"] for run in children] == [trial.settings["lr"] for trial in trials]
    assert list_runs("shuffletruffle") == []


def test_restarted_search_gets_its_own_runs(definition):
    run_search(definition, 1)
    shutil.rmtree(definition.directory)
    run_search(definition, 1)
    assert sorted(run.info.run_name for run in list_runs()) == ["trial 0", "trial 0", "tune n_fc", "tune n_fc"]


def test_error_in_a_trial_fails_only_that_trial(definition):
    def raise_memory_error(_history):
        raise torch.OutOfMemoryError("out of memory")

    result = TrialTrainer(definition.inputs).run_trial(create_request(definition), raise_memory_error)
    assert (result.state, result.error) == ("failed", "out of memory")


def test_tracking_failure_is_one_warning_and_the_trials_are_logged_later(definition, monkeypatch):
    warnings = []
    monkeypatch.setattr("shuffletruffle.tracking.searches.logger.warning", lambda *arguments: warnings.append(1))
    Path("corrupt.db").write_text("This is not a database." * 10)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///corrupt.db")
    run_search(definition, 2)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run_search(definition, 2)
    assert len(warnings) == 1
    assert sorted(run.info.run_name for run in list_runs()) == ["trial 0", "trial 1", "tune n_fc"]


def test_trial_after_a_diverged_one_equals_an_ordinary_training(definition):
    trainer = TrialTrainer(definition.inputs)
    diverged = trainer.run_trial(create_request(definition, lr=1e30), lambda _: False)
    request = create_request(definition, lr=0.01).model_copy(update={"number": 1})
    result = trainer.run_trial(request, lambda _: False)
    factories = create_trainer_factories(request.config, create_noise_images(64), create_noise_images(40, 1), "n_fc")
    expected_history = factories["classifier"](request.config.build(INPUTS)).fit()
    assert diverged.state == "failed"
    assert "diverged" in diverged.error
    assert list_losses(result.history) == list_losses(expected_history)


def test_pruned_trial_stops_training(definition):
    result = TrialTrainer(definition.inputs).run_trial(create_request(definition), lambda history: len(history) == 2)
    assert (result.state, len(result.history), result.metrics) == ("pruned", 2, {})


def test_code_edit_during_a_trial_stops_the_search(definition):
    def edit_code(_):
        append_text(Path("stages/train.py"), "EDITED = True\n")

    with pytest.raises(UserError, match=r"stages/train\.py has changed during the search"):
        TrialTrainer(definition.inputs).run_trial(create_request(definition), edit_code)


def test_job_refuses_other_data(definition):
    with pytest.raises(UserError, match="data/split has changed during the search"):
        TrialTrainer(SearchInputs(data_hash="other", code={}))


def test_job_that_exits_leaves_its_trial_to_be_resumed(definition):
    with pytest.raises(UserError, match="trial 0 exited with status 1"), open_search(definition) as search:
        run_trials_in_parallel(search, 1, create_slots(1, "false"))
    assert [trial.result.state for trial in run_search(definition, 1).list_finished_trials()] == ["complete"]


def test_launched_job_gives_the_same_result_as_this_process(definition, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.fspath(ROOT / "src"))
    run_search(definition, 5)  # The pruner then compares the next trial with these.
    with open_search(definition) as search:
        run_trials_in_parallel(search, 6, create_slots(1, """sh -c 'echo banner; exec "$@"' sh"""))
    trial = search.list_finished_trials()[-1]
    expected = TrialTrainer(definition.inputs).run_trial(create_request(definition, **trial.settings), lambda _: False)
    assert list_losses(trial.result.history) == list_losses(expected.history)
    assert trial.result.metrics == expected.metrics
