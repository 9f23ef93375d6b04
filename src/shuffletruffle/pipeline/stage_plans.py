"""The plan of each stage of the CIFAR-10 pipeline."""

from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from shuffletruffle.errors import UserError, report_user_code_errors
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.network_inputs import trace_network_inputs
from shuffletruffle.pipeline.plans import STAGES_DIRECTORY, Plan, create_plan, get_source_file
from shuffletruffle.plugins import PLUGINS, find_plugin_file, import_plugin
from shuffletruffle.workspace import PACKAGE

SOLVER_CODE = [PACKAGE / "models/jigsaw", PACKAGE / "training/solver.py"]


def create_stage_plans(config: PipelineConfig, directory_hash: str | None) -> dict[str, Plan]:
    """Return the plans for `config`, by file name. `directory_hash` covers a user's images that DVC cannot watch."""
    profile = config.current_profile
    source = profile.data.model_dump()
    split = profile.split.model_dump()
    patch_sizes = profile.patch_sizes.sizes
    folder = config.folder.model_dump() if profile.data.reads_user_data else None
    run_settings = {"profile": config.profile, "data": source, "split": split, "patch_sizes": patch_sizes}
    settings: dict[str, dict[str, Any]] = {
        "fetch_cifar": {"source": source, "folder": folder, "directory_hash": directory_hash},
        "split_and_norm": {"split": split},
        "make_shuffled_tests": {"patch_sizes": patch_sizes, "seed": config.shuffle_seed},
        "evaluate": {
            "patch_sizes": patch_sizes,
            "protocol_settings": config.protocol_settings,
            "save_logits": config.save_logits,
            "save_embeddings": config.save_embeddings,
        },
        "pca": {
            "lineup": config.lineup,
            "patch_sizes": patch_sizes,
            "image_count": config.pca_images,
            "balance_classes": bool(folder),
        },
        "report": {
            "lineup": config.lineup,
            "run_settings": run_settings,
            "protocol_settings": config.protocol_settings,
        },
    }
    # These files are found by name, and so are not among the imports of any stage.
    analysis_plugins = [file for name in ("perturbations", "metrics") if (file := find_plugin_file(name))]
    extra_files = {
        "fetch_cifar": [get_source_file(profile.data)],
        "evaluate": analysis_plugins,
        "report": [*analysis_plugins, *PACKAGE.glob("report/*.json"), *PACKAGE.glob("report/templates/**/*.*")],
    }
    plans = {stage: create_plan(stage, values, *extra_files.get(stage, [])) for stage, values in settings.items()}
    for stage, values in load_plugin_settings(config).items():
        if stage in plans or stage in ("plan", "train") or not (STAGES_DIRECTORY / f"{stage}.py").is_file():
            raise UserError(f"plugins/stage_settings.py: {stage!r} must name a script of your own in stages/")
        plans[stage] = create_plan(stage, values, *analysis_plugins)
    return plans | {f"train/{name}": create_training_plan(config, name) for name in config.lineup}


def load_plugin_settings(config: PipelineConfig) -> dict[str, dict[str, Any]]:
    """Return the settings of the user's own stages for `config`, from plugins/stage_settings.py."""
    if not (plugin := import_plugin("stage_settings")):
        return {}
    with report_user_code_errors(Path(PLUGINS).absolute()):
        return dict(to_jsonable_python(plugin.create_settings(config)))


def create_training_plan(config: PipelineConfig, name: str) -> Plan:
    """Return the plan of the stage that trains the model `name` of `config`, with a digest for each component."""
    training = config.get_training_config(name)
    source = config.current_profile.data
    inputs = trace_network_inputs(training, source.image_size)
    code = (
        create_plan("train", {}, get_source_file(training.model.network), excluded_paths=SOLVER_CODE).code
        | inputs.files
    )
    classifier_settings = {
        "training": training.get_classifier_config().model_dump(),
        "pretrained_weights": inputs.pretrained_weights,
    }
    components = {"classifier": Plan(classifier_settings, code)}
    if training.model.solver:
        solver_settings = {
            "recipe": training.model.solver.model_dump(),
            "flip": bool(training.model.augment.flip),
            "patch_size": training.patch_size,
            "seed": training.seed,
        }
        components = {"solver": create_plan("train", solver_settings), **components}
        code = components["solver"].code | code
    settings = {
        "name": name,
        "config": training.model_dump(),
        "tags": {"profile": config.profile, "data": source.source},
        "has_public_data": source.is_public,
        "pretrained_weights": inputs.pretrained_weights,
        "components": {key: component.digest for key, component in components.items()},
    }
    return Plan(settings, code)
