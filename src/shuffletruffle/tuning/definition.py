"""What identifies a search, so that trials of other settings, data or code are never mixed into it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shuffletruffle.code_hash import hash_file
from shuffletruffle.errors import UserError
from shuffletruffle.files import hash_json
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.plans import FileDigests, Plan, hash_data, hash_files
from shuffletruffle.pipeline.stage_plans import create_training_plan
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.tuning.metrics import Metric, get_metric_name
from shuffletruffle.tuning.space import SearchSpace, match_setting_types
from shuffletruffle.tuning.trial import SPLIT_FILES, SearchInputs
from shuffletruffle.workspace import LIBRARY_PATH, PACKAGE

SEARCH_DIRECTORY = Path(".tuning")


@dataclass(frozen=True)
class SearchDefinition:
    """A search over `space` for the model `model_name` of `config`. Equal keys denote the same search."""

    config: PipelineConfig
    model_name: str
    space: SearchSpace
    metric: Metric
    is_pruning: bool
    inputs: SearchInputs
    key: str

    @property
    def directory(self) -> Path:
        return SEARCH_DIRECTORY / f"{self.model_name}-{self.key}"

    @property
    def metric_name(self) -> str:
        return get_metric_name(self.metric, self.config.current_profile.patch_sizes)

    def to_params(self) -> dict[str, Any]:
        """Return the params of the search's MLflow run."""
        ranges = {f"range.{name}": str(values) for name, values in self.space.items()}
        return {"model": self.model_name, "profile": self.config.profile, "metric": self.metric_name} | ranges


def create_search_definition(
    config: PipelineConfig,
    model_name: str,
    space: SearchSpace,
    boundary_configs: list[TrainingConfig],
    metric: Metric,
    *,
    is_pruning: bool,
) -> SearchDefinition:
    """Return the search with these fields, on the present data and code.

    Its key covers the training plans of `boundary_configs`, from `build_boundary_configs`. So it does not depend on
    the values that params.yaml has for the searched settings, and applying the best trial starts no new search.
    """
    space = match_setting_types(space, boundary_configs)
    plans = [create_trial_plan(config, model_name, training) for training in boundary_configs]
    code = hash_files(Path(__file__).parent.glob("*.py"))
    for plan in plans:
        code |= plan.code
    require_same_library(code)
    inputs = SearchInputs(data_hash=hash_data(SPLIT_FILES), code=code)
    ranges = {name: str(values) for name, values in space.items()}
    key = hash_json([ranges, metric, is_pruning, inputs.model_dump(), [plan.digest for plan in plans]])
    return SearchDefinition(config, model_name, space, metric, is_pruning, inputs, key[:12])


def require_same_library(code: FileDigests) -> None:
    """Raise `UserError` if the project has its own copy of the library, which stages import, and `code` differs."""
    for name, digest in code.items():
        path = LIBRARY_PATH.parent / name
        if path.is_relative_to(LIBRARY_PATH) and path.is_file() and hash_file(path, ignore_docstrings=True) != digest:
            raise UserError(
                f"{path} differs from the library in {PACKAGE}, so DVC would not reproduce a trial. "
                "Install this project with `pip install -e .`"
            )


def create_trial_plan(config: PipelineConfig, model_name: str, training: TrainingConfig) -> Plan:
    """Return the plan of the stage that trains the model `model_name` of `config` with the settings `training`."""
    models = {model_name: training.model.model_dump()}
    return create_training_plan(config.model_copy(update={"models": models}), model_name)
