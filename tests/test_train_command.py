"""The `train` command, `--lineup`, and the rows of `experiments`. test_pipeline.py has their tests under DVC."""

import re

import pytest
from typer.testing import CliRunner

from shuffletruffle.commands.cli import app
from shuffletruffle.commands.experiments import format_table, get_validation_metrics, remove_scoping_changes, sort_rows
from shuffletruffle.commands.run import parse_lineup
from shuffletruffle.errors import UserError
from shuffletruffle.pipeline.overrides import build_overrides
from shuffletruffle.pipeline.study import resolve_model_class
from tests.support import ROOT, load_pipeline_config


def test_each_name_in_the_report_selects_its_documented_model_and_the_full_profile():
    documented = re.findall(r"(?m)^\| `([A-Z][\w-]+)` \| `(\w+)` \|$", (ROOT / "docs/original-report.md").read_text())
    assert len(documented) == 9
    assert [resolve_model_class(name, None) for name, _ in documented] == [(model, "full") for _, model in documented]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either a model"),
        ("n_cnn --model_class N-shuffletruffle-CNN", "give either a model"),
        ("--model_class N-shuffletruffle-CNNN", "did you mean 'N-shuffletruffle-CNN'"),
        ("n_cnnn", "did you mean 'n_cnn'"),
        ("n_cnn --profile ful", "did you mean 'full'"),
        ("n_cnn --epochs 0", "n_cnn.epochs: Input should be greater than 0"),
        ("n_cnn --learning_rate nan", "n_cnn.lr: Input should be a finite number"),
        ("n_cnn --learning_rate 0.1 --set lr=0.2", "`lr` is set twice"),
        ("n_cnn --set lr", "takes KEY=VALUE"),
        ("n_cnn --set lr=[", "not valid YAML"),
    ],
)
def test_invalid_arguments_are_rejected_before_dvc_runs(monkeypatch, arguments, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, ["train", *arguments.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "expected"), [("pair", ["a", "b"]), ("c", ["c"]), ("c, a", ["c", "a"]), ("b,pair", ["b", "a"])]
)
def test_lineup_is_a_list_of_lineups_and_models(text, expected):
    assert parse_lineup(text, {"pair": ["a", "b"]}, ["a", "b", "c"]) == expected


def test_lineup_rejects_an_unknown_name():
    with pytest.raises(ValueError, match="unknown lineup or model 'd'"):
        parse_lineup("a,d", {}, ["a"])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"variant": "plain"}, {"loss_val": 0.5, "acc_val_p16": 70, "acc_val_p8": 50}),
        ({"variant": "plain", "mirror": True}, {}),
        ({"variant": "d", "solver.epochs": 1}, {"acc_val_p16": 80}),
        ({"variant": "p4", "solver.epochs": 1}, {"acc_val_p16": 80, "acc_val_p8": 80}),
    ],
)
def test_validation_metrics_describe_the_whole_model_at_its_selected_epoch(params, expected):
    history = [
        {"val_loss": 0.5, "val_gap_p16": 10, "val_gap_p8": 30},
        {"val_loss": 9, "val_gap_p16": 1, "val_gap_p8": 1},
    ]
    record = {
        "params": params | {"patch_sizes": [16, 8]},
        "histories": {"classifier": history},
        "kept_epoch": 1,
        "acc_val": 80,
    }
    assert get_validation_metrics(record) == {"acc_val": 80} | expected


@pytest.mark.parametrize(("column", "expected"), [("acc_val", "cab"), ("loss_val", "acb"), ("model", "abc")])
def test_sorting_puts_the_best_value_first_and_missing_values_last(column, expected):
    rows = [{"model": "b"}, {"model": "c", "acc_val": 10.0, "loss_val": 2}, {"model": "a", "acc_val": 9, "loss_val": 0}]
    assert "".join(row["model"] for row in sort_rows(rows, column)) == expected


def test_sorting_rejects_an_unknown_column():
    with pytest.raises(UserError, match="did you mean 'loss_val'"):
        sort_rows([{"model": "a"}], "los_val")


def test_table_shows_a_numeric_experiment_name_unchanged():
    assert "1e-3 " in format_table([{"experiment": "1e-3", "changed": "seed=1", "model": "a"}])


def test_changes_that_only_preserve_other_profiles_are_not_listed():
    overrides = build_overrides(load_pipeline_config("quick"), "n_cnn", {"augment.mix": 0.5})
    changes = dict(override.removeprefix("++").split("=") for override in overrides) | {
        "profiles.full.defaults.flip": 0
    }
    assert list(remove_scoping_changes(changes, "quick")) == [
        "profiles.quick.models.n_cnn.mix",
        "profiles.full.defaults.flip",
    ]
