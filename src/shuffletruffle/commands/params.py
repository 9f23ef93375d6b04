"""The `params` command, which prints a model's resolved settings and the key of params.yaml that sets each."""

import json

from tabulate import tabulate

from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import PARAMS_FILE, flatten_keys, read_yaml, require_known
from shuffletruffle.pipeline.config import PipelineConfig


def show_params(name: str, profile: str | None, *, as_json: bool) -> None:
    """Print the settings of the model `name` under `profile`, by default the current one."""
    config = read_single_model_config(name, profile)
    settings = config.get_training_config(name).to_params()
    sources = find_setting_sources(config, name)
    if as_json:
        print(json.dumps({"model": name, "profile": config.profile} | settings | {"sources": sources}, indent=2))
        return
    rows = [
        [key, value if isinstance(value, str) else json.dumps(value), sources[key]]
        for key, value in flatten_keys(settings).items()
    ]
    print(f"{name}, under the profile {config.profile}:")
    print(tabulate(rows, ["setting", "value", "from"], disable_numparse=True))


def find_setting_sources(config: PipelineConfig, name: str) -> dict[str, str]:
    """Map each dotted setting of the model `name` to the key of params.yaml that sets it, or to "default"."""
    training = config.get_training_config(name)
    layers = config.get_layers(name)
    shared_sources = {key: key for key in ("seed", "gap_seed", "gap_images")}
    shared_sources["patch_sizes"] = f"profiles.{config.profile}.patch_sizes"
    sources = {
        key: shared_sources.get(key) or layers.find_source(key) or "default"
        for key in flatten_keys(training.to_params())
    }
    if training.model.augment.shuffle and not layers.settings["augment"].get("shuffle_size"):
        sources["augment.shuffle_size"] = f"{shared_sources['patch_sizes']}.n"
    return sources


def read_single_model_config(name: str, profile: str | None) -> PipelineConfig:
    """Parse params.yaml with `name` as the whole lineup, so that other models are not validated."""
    values = read_yaml(require_project_root() / PARAMS_FILE)
    if not isinstance(values, dict):
        return PipelineConfig.parse(values)
    try:
        require_known("model", name, values.get("models") or [name])
    except ValueError as error:
        raise UserError(str(error)) from error
    return PipelineConfig.parse(values | {"lineup": [name]} | ({"profile": profile} if profile else {}))
