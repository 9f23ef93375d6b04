"""`build_overrides`, checked by applying its result to params.yaml with DVC's own code."""

import pytest
from dvc.utils.hydra import apply_overrides
from ruamel.yaml import YAML

from shuffletruffle.errors import UserError
from shuffletruffle.params.base import flatten_keys
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.overrides import build_overrides
from tests.support import load_pipeline_config, load_shipped_params


def resolve_all_models(config):
    return {
        (profile, name): flatten_keys(
            config.model_copy(update={"profile": profile}).get_training_config(name).to_params()
        )
        for profile in config.profiles
        for name in config.models
    }


def apply_with_dvc(directory, config, model_name, settings):
    """Return `config` after DVC has applied the overrides for `settings` to its params.yaml in `directory`."""
    path = directory / "params.yaml"
    if not path.exists():
        YAML().dump(load_shipped_params({"profile": config.profile, "lineup": [model_name]}), path)
    apply_overrides(path, build_overrides(config, model_name, settings))
    return PipelineConfig.read(path)


@pytest.mark.parametrize(
    ("profile", "model_name", "settings"),
    [
        pytest.param("quick", "n_cnn", {"epochs": 2, "network.channels": [8, 8], "lr": 3e-5}, id="auto and literal"),
        pytest.param("full", "n_fc", {"batch_size": 64, "weight_decay": 0.5}, id="profile that others extend"),
        pytest.param(
            "demo", "tuned_n_fc", {"lr": 0.1, "solver.lr": 0.02, "augment.cutout": 4}, id="inherited, omitted"
        ),
        pytest.param(
            "quick", "d_cnn", {"curriculum.skip_easy": 0.2, "optimizer": "muon", "muon.steps": 4}, id="groups"
        ),
    ],
)
def test_overrides_change_only_the_model_under_the_current_profile(tmp_path, profile, model_name, settings):
    config = load_pipeline_config(profile)
    before = resolve_all_models(config)
    after = resolve_all_models(apply_with_dvc(tmp_path, config, model_name, settings))
    assert [pair for pair in before if before[pair] != after[pair]] == [(profile, model_name)]
    target = (profile, model_name)
    changed_keys = {key for key, value in after[target].items() if before[target].get(key, value) != value}
    assert changed_keys <= settings.keys()
    assert {key: after[target][key] for key in settings} == settings


def test_models_that_extend_the_model_change_only_under_the_current_profile(tmp_path):
    config = load_pipeline_config("quick")
    before = resolve_all_models(config)
    after = resolve_all_models(apply_with_dvc(tmp_path, config, "tuned_d_fc", {"solver.batch_size": 16}))
    assert {pair for pair in before if before[pair] != after[pair]} == {
        ("quick", "tuned_d_fc"),
        ("quick", "tuned_n_fc"),
    }


def test_group_can_be_removed_under_one_profile(tmp_path):
    config = load_pipeline_config("demo")
    edited = apply_with_dvc(tmp_path, config, "tuned_d_cnn", {"solver": None})
    assert edited.get_training_config("tuned_d_cnn").model.solver is None
    expected = load_pipeline_config("full").get_training_config("tuned_d_cnn")
    assert edited.model_copy(update={"profile": "full"}).get_training_config("tuned_d_cnn") == expected


def test_overrides_replace_earlier_overrides(tmp_path):
    config = apply_with_dvc(tmp_path, load_pipeline_config("quick"), "n_cnn", {"lr": 0.5})
    config = apply_with_dvc(tmp_path, config, "n_cnn", {"lr": 0.25})
    resolved = resolve_all_models(config)
    assert (resolved["quick", "n_cnn"]["lr"], resolved["sprint", "n_cnn"]["lr"]) == (0.25, 0.01)


def test_unchanged_settings_need_no_overrides():
    settings = {"epochs": 200, "batch_size": 1024, "lr": 3e-4, "weight_decay": 0.01}
    assert build_overrides(load_pipeline_config("full"), "plain_fc", settings) == []


@pytest.mark.parametrize(
    ("model_name", "settings", "message"),
    [
        ("n_cnnn", {}, "unknown model 'n_cnnn'"),
        ("n_cnn", {"lrr": 0.1}, "did you mean 'lr'"),
        ("n_cnn", {"lr": -1}, "n_cnn.lr: Input should be greater than 0"),
        ("n_cnn", {"lr.value": 1}, "n_cnn.lr: Input should be a valid number"),
        ("n_cnn", {"epochs": "auto"}, "`epochs` needs a value"),
        ("n_cnn", {"augment.cutout": 32}, "must be below the image size"),
        ("n_cnn", {"muon.steps": 4}, "`muon.steps` has no effect"),
        ("tuned_plain_cnn", {"schedule.start": 0.9}, "`schedule.start` has no effect"),
        ("n_cnn", {"augment.reflect": True, "augment.crop_padding": 0}, "`augment.reflect` has no effect"),
        ("n_cnn", {"augment.magnitude": 4}, "`augment.magnitude` has no effect"),
    ],
)
def test_invalid_or_ineffective_setting_is_rejected(model_name, settings, message):
    with pytest.raises(UserError, match=message):
        build_overrides(load_pipeline_config("quick"), model_name, settings)
