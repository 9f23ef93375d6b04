"""Converting a params.yaml of release 0.1.0, whose profiles multiplied the models' settings."""

from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

# A migration states its own values, so that later changes to the library's defaults do not affect it.
AUTO = "auto"
UNPREFIXED_GROUPS = ("network", "augment", "curriculum", "schedule", "adam", "muon")
ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999}
MUON_DEFAULTS = {"momentum": 0.9, "steps": 5}
AUGMENT_DEFAULTS = {
    "crop_padding": 0,
    "reflect": False,
    "flip": False,
    "randaugment_ops": 0,
    "magnitude": 9,
    "cutout": 0,
    "mix": 0,
    "mixup_alpha": 0.2,
    "shuffle": 0,
    "shuffle_size": None,
}
OUTDATED_COMMENTS = {
    "# `scale` multiplies the settings under `models`, by kind of network.": (
        "# A profile's `models` hold the values for the settings that say `auto`, and change no other."
    )
}
Document = Any  # YAML with its comments, as ruamel.yaml reads it.

STUDY_MODELS = [f"{variant}_{family}" for family in ("fc", "cnn", "attention") for variant in ("plain", "d", "n")]
TRANSFORMER_KINDS = ("vit", "set_transformer", "compact_transformer")
# Settings that are floats even when written as 0 or 1, and so were never rounded.
FLOAT_SETTINGS = {
    "lr",
    "weight_decay",
    "label_smoothing",
    "mix",
    "dropout",
    "dropouts",
    "attention_dropout",
    "drop_path",
}


def is_release_0_1_0(values: Any) -> bool:
    """Return whether `values`, a parsed params.yaml of the study or of FoodVision, has the format of 0.1.0."""
    match values:
        case {"profiles": dict(profiles)}:
            return any(isinstance(profile, dict) and "scale" in profile for profile in profiles.values())
        case {"scratch": dict(scratch)}:
            return "full" not in scratch
    return False


def reject_release_0_1_0(values: Any) -> Any:
    """A pydantic validator: return `values`, unless they have the format of 0.1.0."""
    if is_release_0_1_0(values):
        raise ValueError("it is from release 0.1.0. `shuffletruffle upgrade` converts it, and keeps its values")
    return values


def migrate_params(document: Document) -> None:
    """Convert `document` to the current format in place, keeping its effective values and its comments."""
    if "profiles" in document:
        migrate_study(document)
    else:
        migrate_foodvision(document)


def migrate_study(document: Document) -> None:
    models, profiles = document["models"], document["profiles"]
    scales = {name: profile.pop("scale") for name, profile in profiles.items()}
    for profile in profiles.values():
        profile["models"] = CommentedMap()
    for name, model in models.items():
        add_model_defaults(model)
        rows = move_differences(model, {profile: scale_model(model, scale) for profile, scale in scales.items()})
        model.insert(0, "sized_as", name)
        for profile, row in rows.items():
            profiles[profile]["models"][name] = to_flow_style(row)
    lineups = {"study": STUDY_MODELS, "tuned": [f"tuned_{name}" for name in STUDY_MODELS]}
    complete_lineups = {
        name: to_flow_style(lineup) for name, lineup in lineups.items() if all(model in models for model in lineup)
    }
    insert_after(document, "lineup", "lineups", complete_lineups)
    insert_after(document, "shuffle_seed", "gap_seed", document["shuffle_seed"])
    insert_after(document, "gap_images", "tests", to_flow_style(["p8", "p4", "p2", "p1"]))


def migrate_foodvision(document: Document) -> None:
    scratch = document["scratch"]
    scratch["network"].setdefault("drop_path", 0)
    sizes = {"small": scale_value(scratch["network"], scratch["small"]), "full": scale_value(scratch["network"], {})}
    rows = move_differences(scratch["network"], sizes)
    scratch["small"] = to_flow_style(rows["small"])
    insert_after(scratch, "small", "full", to_flow_style(rows["full"]))
    scratch.ca.items.pop("size", None)
    for recipe in (scratch["recipe"], document["head"]):
        add_recipe_defaults(recipe)
    document["solver_steps"] = 2300
    del document["head"]["augment"]  # The head trains on cached features.


def add_model_defaults(model: Document) -> None:
    """Write the default settings into `model`, since `dvc exp run -S` can change only keys that exist."""
    network = model["network"]
    if network["kind"] == "dense":
        network.setdefault("patch_widths", to_flow_style([]))
    if network["kind"] in TRANSFORMER_KINDS:
        for setting in ("dropout", "attention_dropout", "drop_path"):
            network.setdefault(setting, 0)
    insert_after(model, "network", "solver", None)
    if solver := model["solver"]:  # The current solver does not use beam search.
        del solver["beam"]
        solver.update(repairs=4, optimizer=model["optimizer"])
    add_recipe_defaults(model)
    for setting, value in {"mirror": False, "validate_every": 1, "curriculum": None}.items():
        insert_after(model, "augment", setting, value)


def add_recipe_defaults(recipe: Document) -> None:
    insert_after(recipe, "optimizer", "muon", to_flow_style(MUON_DEFAULTS))
    insert_after(recipe, "optimizer", "adam", to_flow_style(ADAM_DEFAULTS))
    recipe.setdefault("label_smoothing", 0)
    recipe.setdefault("schedule", None)
    recipe["augment"] = to_flow_style(AUGMENT_DEFAULTS | dict(recipe.get("augment", {})))


def move_differences(settings: Document, effective_settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Write `auto` in `settings` wherever the profiles' `effective_settings` differ, and return each one's row."""
    rows: dict[str, dict[str, Any]] = {profile: {} for profile in effective_settings}
    for name, value in settings.items():
        values = {profile: profile_settings[name] for profile, profile_settings in effective_settings.items()}
        first_value, *other_values = values.values()
        if isinstance(value, dict):
            for profile, row in move_differences(value, values).items():
                rows[profile] |= row if name in UNPREFIXED_GROUPS or not row else {name: row}
        elif any(other_value != first_value for other_value in other_values):
            settings[name] = AUTO
            for profile in rows:
                rows[profile][name] = values[profile]
        elif value != first_value:
            settings[name] = to_flow_style(first_value)
    return rows


def scale_model(model: Document, scale: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Return the settings of `model` as 0.1.0 computed them from a profile's `scale`."""
    factors = {**scale.get("all", {}), **scale.get(model["network"]["kind"], {})}
    result = scale_value(model, factors) | {"solver": scale_value(model["solver"], scale.get("solver", {}))}
    network = result["network"]
    if network.get("heads"):
        network["width"] += -network["width"] % network["heads"]  # Round up to a multiple of `heads`.
    return result


def scale_value(value: Any, factors: dict[str, float], name: str = "") -> Any:
    """Multiply the numbers in `value`, the setting `name`, by their `factors`. A factor of 0 turns a flag off."""
    factor = factors.get(name, 1)
    match value:
        case dict():
            return {key: scale_value(item, factors, key) for key, item in value.items()}
        case list():
            return [scale_value(item, factors, name) for item in value]
        case bool():
            return value and factor > 0
        case int() if name not in FLOAT_SETTINGS:
            return max(round(value * factor), 1) if value and factor else 0
        case int() | float():
            return float(f"{value * factor:.15g}") or 0  # So that 0.0003 times 10 reads 0.003.
    return value


def insert_after(mapping: Document, previous_key: str, key: str, value: Any) -> None:
    """Insert `key` into `mapping` after `previous_key`, unless it exists."""
    if key not in mapping:
        mapping.insert(list(mapping).index(previous_key) + 1, key, value)


def to_flow_style(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    node = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
    node.fa.set_flow_style()
    return node
