"""Running a function as a DVC stage: its settings come from its plan, and its errors are printed as messages."""

import inspect
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.stage import PipelineStage
from pydantic import validate_call

from shuffletruffle.dvc_process import STAGE_VARIABLE, require_dvc_alive
from shuffletruffle.errors import UserError, exit_with_message
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.pipeline import freshness
from shuffletruffle.pipeline.dvc_command import block_experiments, read_repro_options
from shuffletruffle.pipeline.package_pin import require_pinned_package
from shuffletruffle.pipeline.plans import Plan
from shuffletruffle.signals import raise_on_stop_signals
from shuffletruffle.workspace import LAUNCHED_VARIABLE, get_workspace, is_temporary_copy, read_git_output

logger = logging.getLogger(__name__)

STAGE_WRITER = "stage"  # The writer's name in the manifest of a stage's `OutputDirectory`.
FORCED = "forced"  # The value of `LAUNCHED_VARIABLE` if the launching stage was forced.


class StalePlanError(UserError):
    """An input that DVC cannot watch differs from the stage's plan. `run` then replans and retries, once."""


class StageContext:
    """The running stage: its plan, and its state in DVC."""

    def __init__(self, repo: Repo | None, plan_path: Path) -> None:
        """`repo` is None in a training that a launcher started. The launching stage checks its inputs."""
        self.repo = repo
        self.plan_path = plan_path
        self.options = read_repro_options()
        self.plan = self.load_current_plan()

    @property
    def definition(self) -> PipelineStage | None:
        """This stage's entry in dvc.yaml and dvc.lock. None if the script is run outside DVC."""
        name = os.environ.get(STAGE_VARIABLE)
        return freshness.find_stage(self.repo, name) if self.repo and name else None

    def load_current_plan(self, *, force_planning: bool = False) -> Plan:
        """Read the plan, after rewriting all plans if they are stale or `force_planning` is set."""
        if not self.repo:
            return Plan.read(self.plan_path)
        with self.repo.lock:  # `dvc exp run --queue` holds it while it stashes the workspace.
            if force_planning or not freshness.has_current_plans(self.repo):
                rewrite_plans()
                self.repo._reset()
            # The ancestors need no check if DVC has just run them with the current plans.
            if STAGE_VARIABLE in os.environ and not (self.options.runs_ancestors and freshness.is_planned_by_dvc()):
                self.require_current_inputs(self.repo)
            return Plan.read(self.plan_path)

    def require_current_inputs(self, repo: Repo) -> None:
        """Raise `UserError` if this stage's command or an ancestor in `repo` does not match the current params."""
        definition = self.definition
        if definition is None or not has_arguments(definition, sys.argv[1:]):  # The profile or lineup changed.
            raise build_modified_error("params.yaml")
        if ancestor := freshness.find_stale_ancestor(repo, definition):
            raise UserError(
                f"{ancestor} is out of date, so this stage would not use the current params, code and data. "
                "Run the pipeline again, without `-s` and `--downstream`. Finished trainings are kept"
            )

    def require_unmodified(self) -> None:
        """Raise `UserError` if the params or the code have changed since this stage's plan was read.

        DVC hashes a stage's deps after it has run, so it would attribute the outputs to the edited files.
        """
        require_pinned_package()
        if self.repo:
            with self.repo.lock:
                if freshness.has_current_plans(self.repo) and self.plan == Plan.read(self.plan_path):
                    return
        if modified_names := self.plan.list_modified_files():
            raise build_modified_error(modified_names[0])
        if self.plan != self.load_current_plan():
            raise build_modified_error("params.yaml")

    def is_forced(self) -> bool:
        """Return whether DVC forced this stage. If DVC's options do not say, a stage that is up to date was forced."""
        if not self.repo:
            return os.environ.get(LAUNCHED_VARIABLE) == FORCED
        if self.options.is_forced is not None:
            return self.options.is_forced
        return self.definition is not None and freshness.is_up_to_date(self.definition)


def has_arguments(stage: PipelineStage, arguments: list[str]) -> bool:
    """Return whether the commands of `stage` contain all of `arguments`."""
    commands = stage.cmd if isinstance(stage.cmd, list) else [stage.cmd]
    return set(arguments) <= {argument for command in commands for argument in shlex.split(command)}


def rewrite_plans() -> None:
    """Run the planner in a subprocess, so that this stage does not import its modules."""
    logger.info("The plans are out of date, so they are being rewritten.")
    environment = {name: value for name, value in os.environ.items() if name != STAGE_VARIABLE}
    if exit_status := subprocess.run([sys.executable, "-m", "stages.plan"], env=environment).returncode:
        raise SystemExit(exit_status)


def run(main: Callable[..., None]) -> None:
    """Run `main` as a stage, whose command line is the path of its plan followed by other paths.

    `main` gets those paths as positional arguments, and the plan's settings as keyword arguments, converted to the
    annotated types. If it has a parameter `context`, that gets the `StageContext`.
    """
    plan_path, *paths = map(Path, sys.argv[1:])

    def call_main(context: StageContext) -> None:
        context_argument = {"context": context} if "context" in inspect.signature(main).parameters else {}
        validated_main = validate_call(config={"arbitrary_types_allowed": True})(main)
        validated_main(*paths, **context.plan.settings, **context_argument)

    with open_stage() as repo:
        context = StageContext(repo, plan_path)
        try:
            call_main(context)
        except StalePlanError:
            context.plan = context.load_current_plan(force_planning=True)
            call_main(context)
        context.require_unmodified()


@contextmanager
def open_stage() -> Iterator[Repo | None]:
    """Set up a stage's signal and error handling, and yield its DVC repository, or None in a launched training."""
    raise_on_stop_signals()  # So that a stage can close its MLflow run.
    with exit_with_message():
        require_pinned_package()
        if LAUNCHED_VARIABLE in os.environ:
            yield None
            return
        if is_temporary_copy():
            require_full_history(get_workspace())
        try:
            with Repo(_wait_for_lock=True) as repo, block_experiments(repo):
                yield repo
        except DvcException as error:
            raise UserError(str(error)) from error


@contextmanager
def write_output(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, which replaces the stage's output `directory` unless DVC has exited."""
    with OutputDirectory(directory, STAGE_WRITER).write() as staging:
        yield staging
        require_dvc_alive()


def require_full_history(directory: Path) -> None:
    """Raise `UserError` if `directory` is in a shallow git clone."""
    if read_git_output(directory, "rev-parse", "--is-shallow-repository") == "true":
        raise UserError("in a shallow clone, DVC loses temporary and queued experiments. Run `git fetch --unshallow`")


def build_modified_error(path: str) -> UserError:
    """Return the error for a change to `path` while a stage runs."""
    return UserError(
        f"{path} has changed since this run was planned, so this stage is not recorded. "
        "Run the pipeline again. Finished trainings are kept, and undoing the edit does not repeat them"
    )
