"""Presenting a model's directory in MLflow's model format, for logged models and `export`.

`mlflow.pyfunc.save_model` would copy the weights, and spend a second on listing the files of every installed package.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import packages_distributions, version
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model

from shuffletruffle.code_hash import find_imported_packages
from shuffletruffle.data.loading import is_image_name
from shuffletruffle.errors import UserError
from shuffletruffle.files import FileMap, list_files, read_json, write_json, write_text
from shuffletruffle.models.model_store import MODEL_FILE
from shuffletruffle.models.storage import CODE_DIRECTORY, load_model
from shuffletruffle.plugins import find_plugin_directory, find_plugin_file, find_used_files
from shuffletruffle.tracking import served
from shuffletruffle.tracking.runs import link_files
from shuffletruffle.workspace import PACKAGE

CONDA_FILE = "conda.yaml"
PYTHON_ENVIRONMENT_FILE = "python_env.yaml"


@contextmanager
def create_mlflow_model(directory: Path, run_id: str, model_id: str | None = None) -> Iterator[str]:
    """Yield a temporary directory with the model in `directory`, its code, its signature and its requirements.

    Its MLmodel file names the run `run_id` and the logged model `model_id`. The model is not loaded.
    """
    blueprint = read_json(directory / MODEL_FILE)["blueprint"]
    classes = blueprint["inputs"]["classes"]
    kind = blueprint["network"]["kind"]
    metadata = {"classes": classes, "image_size": blueprint["inputs"]["framing"]["size"]}
    model = Model(run_id=run_id, model_id=model_id, signature=served.create_signature(classes), metadata=metadata)
    mlflow.pyfunc.add_to_model(
        model, served.__name__, "data/model", "code", conda_env=CONDA_FILE, python_env=PYTHON_ENVIRONMENT_FILE
    )
    library_files = {f"{PACKAGE.name}/{name}": file for name, file in list_files(PACKAGE).items()}
    code_files = library_files | list_plugin_files(kind)
    files = {f"code/{name}": file for name, file in code_files.items() if "__pycache__" not in name}
    files |= {f"data/model/{name}": file for name, file in list_files(directory).items()}
    with link_files(files) as output_directory:
        model.save(Path(output_directory, "MLmodel"))
        write_environment(Path(output_directory), served.REQUIREMENTS + list_network_requirements(kind, directory))
        yield output_directory


def write_environment(output_directory: Path, distributions: list[str]) -> None:
    """Write the files from which MLflow installs this Python version and `distributions`. JSON is valid YAML."""
    requirements = [format_requirement(name) for name in distributions]
    python_version = platform.python_version()
    python_environment = {
        "python": python_version,
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    conda_dependencies = [f"python={python_version}", "pip", {"pip": requirements}]
    write_text(output_directory / "requirements.txt", "\n".join(requirements))
    write_json(output_directory / PYTHON_ENVIRONMENT_FILE, python_environment)
    write_json(output_directory / CONDA_FILE, {"channels": ["conda-forge"], "dependencies": conda_dependencies})


def format_requirement(name: str) -> str:
    installed_version = mlflow.__version__ if name == "mlflow" else version(name)  # It may be mlflow-skinny.
    return f"{name}=={installed_version.partition('+')[0]}"


def list_plugin_files(kind: str) -> FileMap:
    """Return the project's files that the network `kind` needs if it is a plugin, by the paths that import them.

    Images and the data files of sources are omitted, because they may be private.
    """
    directory = find_plugin_directory()
    kind_file = find_plugin_file(f"kinds.{kind}")
    if not (directory and kind_file):
        return {}
    files = find_used_files([kind_file], directory.parent, excluded_paths=[PACKAGE])
    return {
        file.relative_to(directory.parent).as_posix().removeprefix("src/"): file
        for file in files
        if file.suffix == ".py" or not (is_image_name(file.name) or file.is_relative_to(directory / "sources"))
    }


def find_loading_error(directory: Path) -> str | None:
    """Return why the model in `directory` would not load with today's plugins, if its kind is not built in."""
    kind = read_json(directory / MODEL_FILE)["blueprint"]["network"]["kind"]
    if find_plugin_file(f"kinds.{kind}") or not (PACKAGE / "models/kinds" / f"{kind}.py").is_file():
        try:
            load_model(directory)
        except UserError as error:
            return str(error)
    return None


def list_network_requirements(kind: str, directory: Path) -> list[str]:
    """Return the extra distributions that a plugin `kind`, or the code stored in the model's `directory`, imports."""
    plugin_sources = [file for file in list_plugin_files(kind).values() if file.suffix == ".py"]
    sources = [*(directory / CODE_DIRECTORY).rglob("*.py"), *plugin_sources]
    modules = {module for file in sources for module in find_imported_packages(file)}
    distributions = packages_distributions() if modules else {}
    names = {name for module in modules for name in distributions.get(module, [])}
    return sorted(names - {*served.REQUIREMENTS, PACKAGE.name})
