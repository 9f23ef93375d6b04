"""The DVC command that reproduces a trial."""

import logging
import shlex
from typing import Any

from shuffletruffle.pipeline.overrides import build_overrides, format_value, override_settings
from shuffletruffle.pipeline.plans import compute_cache_keys
from shuffletruffle.pipeline.train_job import find_model_with_component
from shuffletruffle.tuning.definition import SearchDefinition, create_trial_plan
from shuffletruffle.tuning.trial import SPLIT_FILES, TrialResult

logger = logging.getLogger(__name__)


def format_command(definition: SearchDefinition, settings: dict[str, Any], result: TrialResult) -> str:
    """Return the shell command that trains the model of `definition` with `settings`, as the trial of `result` did."""
    config = definition.config
    overrides = [f"profile={config.profile}", f"lineup={format_value([definition.model_name])}"]
    overrides += build_overrides(config, definition.model_name, settings)
    # On a CPU, rounding depends on the thread count.
    arguments = [f"OMP_NUM_THREADS={result.thread_count}"] if result.thread_count else []
    arguments += ["dvc", "exp", "run"]
    for override in overrides:
        arguments += ["-S", override]
    return shlex.join(arguments)


def warn_about_stored_weights(definition: SearchDefinition, settings: dict[str, Any], result: TrialResult) -> None:
    """Warn if the command for `settings` would reuse weights that were trained on another device than `result`."""
    training = override_settings(definition.config, definition.model_name, settings)
    plan = create_trial_plan(definition.config, definition.model_name, training)
    for component, key in compute_cache_keys(plan.settings["components"], SPLIT_FILES).items():
        model = find_model_with_component(component, key)
        if model and (device := model.record["provenance"][component]["device"]) != result.device:
            logger.warning(
                "the command below reuses the %s of %s, which was trained on %s, not on %s, so its metrics may differ. "
                "To train it again, first delete that model with `shuffletruffle remove`",
                *(component, model.directory.name, device, result.device),
            )
