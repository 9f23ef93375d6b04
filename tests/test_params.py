import json
import shutil
import tarfile

import pytest
from dvc.utils.hydra import apply_overrides
from ruamel.yaml import YAML
from typer.testing import CliRunner

from foodvision.stages.config import FoodVisionConfig
from shuffletruffle.commands.cli import app
from shuffletruffle.commands.run import select_params
from shuffletruffle.commands.upgrade import convert_params_file
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import flatten_keys, read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.training.config import TrainingConfig
from tests.support import LINEUPS, ROOT, Project, load_pipeline_config, load_shipped_params

SHIPPED_TEXT = (ROOT / "params.yaml").read_text()
MODELS = list(load_shipped_params()["models"])
RELEASED_DIRECTORY = ROOT / "tests/released"
# It runs on the code of release 0.2.0, and so uses that release's names.
DUMP_CONFIGURATIONS = """
import json, pathlib, sys
from shuffletruffle.pipeline.study import Study

assert not hasattr(Study, "get_layers")
study = Study.read(pathlib.Path(sys.argv[1]))
studies = [study.model_copy(update={"profile": profile}) for profile in study.profiles]
print(json.dumps([[s.profile, name, s.training(name).model_dump()] for s in studies for name in study.models]))
"""


def load_config(changes):
    """Return the shipped params.yaml with `changes`, which are keyed by dotted name."""
    return PipelineConfig.model_validate(load_shipped_params(changes))


@pytest.mark.parametrize("profile", load_shipped_params()["profiles"])
def test_every_model_is_valid_in_every_profile(profile):
    assert load_config({"profile": profile, "lineup": MODELS}).lineup == MODELS


@pytest.mark.parametrize("profile", load_shipped_params()["profiles"])
def test_literal_value_is_used_as_written_and_auto_comes_from_the_profile(profile):
    changes = {"models.n_cnn.epochs": 25, "models.n_fc.lr": 3e-3, f"profiles.{profile}.models.tuned_d_cnn.epochs": 7}
    config = load_config(changes | {"profile": profile, "lineup": ["n_cnn"]})
    n_cnn, n_fc, d_cnn = (config.get_training_config(name).model for name in ("n_cnn", "n_fc", "tuned_d_cnn"))
    assert (n_cnn.epochs, n_fc.lr, d_cnn.epochs) == (25, 3e-3, 7)


@pytest.mark.parametrize("name", LINEUPS["study"])
def test_study_models_list_every_applicable_setting_so_that_dvc_can_set_it(name):
    config = load_pipeline_config("quick")
    effective_settings = flatten_keys(config.get_training_config(name).model.model_dump())
    assert effective_settings.keys() <= flatten_keys(config.models[name]).keys()


def test_all_100_configurations_equal_those_of_0_2_0(tmp_path):
    """The expected values come from that release's code. The current code must give them for both params files."""
    with tarfile.open(ROOT / "releases/0.2.0.tar.xz") as release:
        release.extractall(tmp_path, filter="data")
    (tmp_path / "dump.py").write_text(DUMP_CONFIGURATIONS)
    output = Project(tmp_path).run(
        f"python dump.py {RELEASED_DIRECTORY / 'study-0.2.0.yaml'}", PYTHONPATH=str(tmp_path / "src")
    )
    configurations = json.loads(output)
    assert len(configurations) == 100
    for file in (ROOT / "params.yaml", RELEASED_DIRECTORY / "study-0.2.0.yaml"):
        config = PipelineConfig.read(file)
        for profile, name, values in configurations:
            actual = config.model_copy(update={"profile": profile}).get_training_config(name)
            assert actual.model_dump() == TrainingConfig.model_validate(values).model_dump(), (profile, name)


@pytest.mark.parametrize("file", ["params.yaml", "foodvision/params.yaml"])
def test_dvc_override_changes_only_one_line(tmp_path, file):
    original_text = (ROOT / file).read_text()
    path = tmp_path / "params.yaml"
    path.write_text(original_text)
    apply_overrides(path, ["shuffle_seed=7"])
    assert path.read_text() == original_text.replace("\nshuffle_seed: 0", "\nshuffle_seed: 7")


@pytest.mark.parametrize("file", ["params.yaml", "foodvision/params.yaml"])
def test_params_file_is_small_and_has_short_lines(file):
    text = (ROOT / file).read_text()
    assert len(text.encode()) <= 20_000
    assert max(map(len, text.splitlines())) <= 120


def test_inapplicable_settings_are_neither_logged_nor_hashed():
    changes = {"models.n_cnn.muon": {"momentum": 0.5}, "models.n_cnn.augment.mixup_alpha": 1.0}
    training = load_config(changes).get_training_config("n_cnn")
    assert training.model_dump() == load_pipeline_config("quick").get_training_config("n_cnn").model_dump()
    assert "muon" not in training.to_params()
    assert "muon" in load_pipeline_config("quick").get_training_config("tuned_n_cnn").to_params()


def test_extends_supplies_omitted_settings_and_rows():
    entry = {"extends": "n_cnn", "lr": 0.5, "augment": {"cutout": 4}}
    config = load_config({"models.mine": entry, "lineup": ["mine"]})
    expected = flatten_keys(config.get_training_config("n_cnn").to_params()) | {"lr": 0.5, "augment.cutout": 4}
    assert flatten_keys(config.get_training_config("mine").to_params()) == expected


def test_entry_sized_as_a_variant_gets_the_rows_that_the_variant_inherits():
    entry = read_yaml(RELEASED_DIRECTORY / "study-0.2.0.yaml")["models"]["tuned_n_cnn"]
    config = load_config({"models.mine": entry, "lineup": ["mine"]})
    assert config.get_training_config("mine").model_dump() == config.get_training_config("tuned_n_cnn").model_dump()


def test_network_of_another_kind_inherits_no_network_setting():
    entry = {"extends": "plain_cnn", "network": {"kind": "resnet", "channels": [8]}}
    config = load_config({"models.mine": entry, "lineup": ["mine"]})
    assert config.get_training_config("mine").model.network.model_dump() == entry["network"]


def test_profile_sized_as_another_gets_its_values():
    profile = {key: load_shipped_params()["profiles"]["quick"][key] for key in ("data", "split", "patch_sizes")}
    config = load_config({"profiles.mine": profile | {"sized_as": "quick"}, "profile": "mine"})
    assert [config.get_training_config(name) for name in MODELS] == [
        load_pipeline_config("quick").get_training_config(name) for name in MODELS
    ]


def test_params_command_names_the_source_of_each_value(monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = json.loads(CliRunner().invoke(app, ["params", "tuned_n_cnn", "--profile", "sprint", "--json"]).stdout)
    assert (settings["epochs"], settings["lr"], settings["solver"]["batch_size"]) == (36, 0.2, 64)
    assert settings["sources"].items() >= {
        ("epochs", "profiles.sprint.models.tuned_plain_cnn.epochs"),
        ("solver.epochs", "profiles.quick.defaults.solver.epochs"),
        ("solver.lr", "models.tuned_d_cnn.solver.lr"),
        ("variant", "models.tuned_n_cnn.variant"),
        ("augment.mix", "default"),
    }


def test_copied_model_uses_the_row_of_its_original():
    config = load_config({"models.mine": load_shipped_params()["models"]["n_cnn"], "lineup": ["mine"]})
    assert config.get_training_config("mine") == config.get_training_config("n_cnn")


def test_row_of_a_copied_model_overrides_that_of_its_original():
    entry = load_shipped_params()["models"]["n_cnn"]
    config = load_config({"models.mine": entry, "lineup": ["mine"], "profiles.quick.models.mine": {"epochs": 9}})
    expected = config.get_training_config("n_cnn").model.model_copy(update={"epochs": 9})
    assert config.get_training_config("mine").model == expected


@pytest.mark.parametrize(("name", "config_class"), [("study", PipelineConfig), ("foodvision", FoodVisionConfig)])
def test_0_1_0_params_are_rejected_until_upgraded(name, config_class):
    with pytest.raises(UserError, match="`shuffletruffle upgrade`"):
        config_class.read(RELEASED_DIRECTORY / f"{name}.yaml")


def convert_released_file(name, directory):
    path = directory / "params.yaml"
    shutil.copyfile(RELEASED_DIRECTORY / name, path)
    convert_params_file(path)
    return path


@pytest.fixture(scope="module")
def converted_study_path(tmp_path_factory):
    return convert_released_file("study.yaml", tmp_path_factory.mktemp("converted"))


def test_converted_0_1_0_params_keep_every_effective_value(converted_study_path):
    """effective.jsonl has the values that release 0.1.0 computed from its params file."""
    config = PipelineConfig.read(converted_study_path)
    removable_keys = {"solver.beam", "augment.magnitude", "augment.mixup_alpha"}
    for profile, name, values in map(json.loads, (RELEASED_DIRECTORY / "effective.jsonl").read_text().splitlines()):
        model = config.model_copy(update={"profile": profile}).get_training_config(name).model
        actual = flatten_keys(model.model_dump())
        for key, expected in flatten_keys(values).items():
            if key in actual or key not in removable_keys:
                assert actual[key] == expected, (profile, name, key)


def test_conversion_keeps_comments_and_removes_every_mention_of_scale(converted_study_path):
    text = converted_study_path.read_text()
    assert "# The study's nine." in text
    assert "scale" not in text


def test_converted_foodvision_params_keep_the_network_size(tmp_path):
    network = FoodVisionConfig.read(convert_released_file("foodvision.yaml", tmp_path)).scratch.sized_network
    assert (network.width, network.depth, network.heads, network.mlp_width) == (192, 3, 3, 768)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sead", 1, "unknown key 'sead' .did you mean 'seed'"),
        ("models.n_cnn.epoch", 1, "models.n_cnn: unknown key 'epoch'.*choose from epochs"),
        ("models.n_cnn.network.depth", 3, "models.n_cnn.network: unknown key 'depth'"),
        ("models.n_cnn.network.kind", "lstm", "models.n_cnn.network: .*'lstm'.*dense"),
        ("profile", "fast", "unknown profile 'fast'; choose from full, quick, sprint, demo"),
        ("lineup", ["n_cn"], "lineup: unknown model 'n_cn' .did you mean 'n_cnn'"),
        ("lineup", ["n_cnn", "n_cnn"], "listed twice"),
        ("lineup", [], "lineup: .*at least 1"),
        ("lineup", ["a'; touch b"], "lineup.0: .*must be a letter followed by"),
        ("lineup", ["../up"], "must be a letter followed by"),
        ("models.n_cnn.lr", "fast", "models.n_cnn.lr: .*valid number, not 'fast'"),
        ("models.n_cnn.lr", -0.1, "models.n_cnn.lr: .*greater than 0"),
        ("models.n_cnn.lr", float("nan"), "models.n_cnn.lr: .*finite"),
        ("models.n_cnn.epochs", 0, "models.n_cnn.epochs: .*greater than 0"),
        ("models.n_cnn.epochs", True, "models.n_cnn.epochs: .*integer"),
        ("models.n_attention.network.heads", 7, "models.n_attention.network: `heads` .7. must divide `width` .64"),
        ("models.plain_attention.network.token_size", 5, "`token_size` must divide the 32 pixels"),
        ("models.d_attention.variant", "plain", "models.d_attention.*for permutation-invariant variants"),
        ("models.n_cnn.variant", "p5", "`variant` must divide"),
        ("models.n_cnn.network.width", 10**6, "network.width: .*less than or equal"),
        ("models.plain_fc.network.widths", [10**5] * 4, "parameters, and the limit"),
        ("models.n_cnn.lr", "auto", "`lr` is auto, but profiles.quick.models.n_cnn gives it no value"),
        ("models.n_cnn.optimizer", "airbench", "models.n_cnn: `optimizer: airbench` needs a network of kind airbench"),
        ("models.plain_fc.curriculum", {"small": 0.5}, "`curriculum.small` needs a network that takes images of 25"),
        ("profiles.quick.sized_as", "full", "`extends` or `sized_as`, not both"),
        ("profiles.quick.extends", "fast", "profiles.quick.extends: unknown profile"),
        ("profiles.full.extends", "sprint", "cycle: quick extends full extends sprint extends quick"),
        ("profiles.quick.defaults.epoch", 1, "profiles.quick.defaults: unknown setting 'epoch'"),
        ("models.n_cnn.extends", "n_cn", "models.n_cnn: unknown model 'n_cn'"),
        ("models.n_cnn.extends", "n_cnn", "cycle: n_cnn extends n_cnn"),
        ("tests", ["p32"], "tests: p32 does not fit"),
        ("tests", ["sepia"], "unknown test 'sepia'"),
        ("lineups.study", ["n_cn"], "lineups.study: unknown model"),
        ("models.d_fc.network.dropouts", [0.1], "one entry for each of the 5 layers"),
        ("profiles.quick.patch_sizes.d", 12, "profiles.quick: patch_sizes: `d` must divide the image size, 32"),
        ("profiles.quick.patch_sizes.n", 5, "`n` must divide `d`"),
        ("profiles.quick.split.train", 45_000, "profiles.quick: split: .*must fit in 50000 images"),
        ("profiles.quick.models.n_cnn.depth", 2, "models.n_cnn: unknown setting 'depth'"),
    ],
)
def test_invalid_value_raises_a_one_line_error_that_names_the_key(tmp_path, key, value, message):
    YAML().dump(load_shipped_params({key: value}), tmp_path / "params.yaml")
    with pytest.raises(UserError, match=rf"params\.yaml: .*{message}") as error:
        PipelineConfig.read(tmp_path / "params.yaml")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "content",
    [
        SHIPPED_TEXT.replace("\n", "\r\n").encode(),
        SHIPPED_TEXT.encode("utf-8-sig"),
        SHIPPED_TEXT.replace("0.0003", "3e-4").encode(),
    ],
    ids=["crlf", "bom", "exponent"],
)
def test_crlf_bom_and_exponent_notation_give_the_same_config(tmp_path, content):
    (tmp_path / "params.yaml").write_bytes(content)
    assert PipelineConfig.read(tmp_path / "params.yaml") == PipelineConfig.read(ROOT / "params.yaml")


@pytest.fixture
def params_path(tmp_path, monkeypatch):
    """A copy of the shipped params.yaml in the working directory."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "params.yaml"
    path.write_text(SHIPPED_TEXT)
    return path


def test_selecting_a_profile_and_lineup_is_reversible(params_path):
    select_params("quick", "study")
    original_text = params_path.read_text()
    assert len(original_text.splitlines()) == len(SHIPPED_TEXT.splitlines())
    select_params("full", "tuned")
    config = PipelineConfig.read()
    assert (config.profile, config.lineup) == ("full", LINEUPS["tuned"])
    select_params("quick", "study")
    assert params_path.read_text() == original_text


def test_selecting_an_unknown_profile_does_not_modify_the_file(params_path):
    with pytest.raises(UserError, match="unknown profile"):
        select_params("typo", None)
    assert params_path.read_text() == SHIPPED_TEXT


def test_each_overridden_profile_value_is_reported():
    changes = {
        "models.plain_fc.lr": 0.01,
        "profiles.quick.models.plain_fc.lr": 0.5,
        "models.plain_fc.network.widths": [8, 8, 8, 8],
    }
    config = load_config(changes)
    assert [override.partition(", since")[0] for override in config.describe_overrides("plain_fc")] == [
        "models.plain_fc.network.widths=[8, 8, 8, 8] overrides "
        "profiles.quick.models.plain_fc.widths=[512, 256, 128, 64]",
        "models.plain_fc.lr=0.01 overrides profiles.quick.models.plain_fc.lr=0.5",
    ]


@pytest.mark.parametrize("profile", load_shipped_params()["profiles"])
def test_shipped_models_override_no_profile_value(profile):
    config = load_pipeline_config(profile)
    assert [override for name in config.models for override in config.describe_overrides(name)] == []
