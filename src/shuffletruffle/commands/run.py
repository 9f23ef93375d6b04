"""The `run` and `demo` commands, which select a profile and a lineup and run the pipeline."""

__lazy_modules__ = ["shuffletruffle.commands.parallel"]  # It imports torch.

from collections.abc import Collection
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from shuffletruffle.commands.dvc_runner import lock_pipeline, require_git, run_dvc
from shuffletruffle.commands.parallel import train_in_parallel
from shuffletruffle.commands.project import TEMPLATE_PATHS, list_project_files, require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.files import copy_files, write_text
from shuffletruffle.migrations.params import reject_release_0_1_0
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.params.base import PARAMS_FILE, read_yaml, require_known
from shuffletruffle.params.editing import edit_yaml
from shuffletruffle.pipeline.plans import LOCAL_MARKER
from shuffletruffle.workspace import PIN_FILE, PROJECT_VARIABLE

DEMO_DIRECTORY = Path("demo")


def run_pipeline(profile: str | None, lineup: str | None, job_count: int = 1, launcher: str = "") -> None:
    """Select `profile` and `lineup`, and run the pipeline. See `train_in_parallel` for `job_count` and `launcher`."""
    require_git(require_project_root())
    with lock_pipeline(Path()):
        LOCAL_MARKER.unlink(missing_ok=True)  # This reruns `plan`, which detects new symlinks. DVC does not.
        reproduce_pipeline(select_params(profile, lineup), job_count, launcher)


def reproduce_pipeline(
    profile: str, job_count: int = 1, launcher: str = "", environment: dict[str, str] | None = None
) -> None:
    if job_count > 1 or launcher:
        train_in_parallel(job_count, launcher)
    run_dvc("repro", environment=environment)
    run_dvc("metrics", "show")
    print(f"\nThe figures are in {Path('plots', profile).resolve()}. Start with report/report.html.")


def select_params(profile: str | None, lineup: str | None, image_path: str | None = None) -> str:
    """Write `profile`, `lineup` and `image_path` to params.yaml, so that a later `dvc repro` uses them too.

    None leaves a value unchanged. `image_path` is the value of `folder.path`. Returns the selected profile.
    """
    params = read_yaml(PARAMS_FILE)
    try:
        reject_release_0_1_0(params)
        requested: dict[str, Any] = {"profile": profile or params["profile"]}
        require_known("profile", requested["profile"], params["profiles"])
        if lineup:
            requested["lineup"] = parse_lineup(lineup, params.get("lineups", {}), params.get("models", {}))
    except ValueError as error:
        raise UserError(f"{PARAMS_FILE}: {error}") from error
    except (KeyError, TypeError) as error:
        raise UserError(f"{PARAMS_FILE} must have the keys `profile` and `profiles`") from error
    changes = {key: value for key, value in requested.items() if value != params.get(key)}
    if changes or image_path:
        with edit_yaml(PARAMS_FILE) as document:
            for key, value in changes.items():
                print(f"{PARAMS_FILE.resolve()}: {key} was {params.get(key)}, and is now {value}", flush=True)
                document[key] = value
            if image_path and "folder" in document:
                document["folder"]["path"] = image_path
    return requested["profile"]


def parse_lineup(text: str, lineups: dict[str, list[str]], models: Collection[str]) -> list[str]:
    """Return the models in `text`, a comma-separated list of names from `lineups` and `models`, without duplicates."""
    model_names = []
    for name in map(str.strip, text.split(",")):
        require_known("lineup or model", name, [*lineups, *models])
        model_names += lineups.get(name, [name])
    return list(dict.fromkeys(model_names))


def run_demo(lineup: str | None) -> None:
    """Run `lineup` under the demo profile, in a copy of the project.

    The project's params, lock file and outputs are not modified. The model store and the MLflow store are shared.
    """
    project = require_project_root()
    output = OutputDirectory(DEMO_DIRECTORY, "demo")
    is_unmanaged = DEMO_DIRECTORY.exists() and not output.read_manifest()
    if is_unmanaged and any(path.name != ".dvc" for path in DEMO_DIRECTORY.iterdir()):
        raise UserError(f"{DEMO_DIRECTORY}/ holds other files, and the demo needs that directory. Move them elsewhere")
    with lock_pipeline(DEMO_DIRECTORY):
        with output.write() as staging:
            copy_files(list_project_files(project, [*TEMPLATE_PATHS, PIN_FILE.name, "src"]), staging)
            # Git ignores this directory, and DVC refuses a pipeline that git ignores.
            write_text(staging / ".dvc/config.local", "[core]\n    no_scm = true\n")
            with chdir(staging), redirect_stdout(None):
                select_params("demo", lineup, image_path="images")  # The user's image directory is not in the copy.
        with chdir(DEMO_DIRECTORY):
            reproduce_pipeline("demo", environment={PROJECT_VARIABLE: str(project)})
