"""The loader module of a logged model, which `mlflow.pyfunc.load_model` imports. docs/serving.md has the protocol."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.types import ColSpec, DataType, Schema, TensorSpec
from mlflow.types.schema import Map

from shuffletruffle.errors import UserError
from shuffletruffle.models.class_names import list_class_names
from shuffletruffle.models.storage import load_model
from shuffletruffle.params.base import require
from shuffletruffle.plugins import PLUGINS, use_plugin_directory
from shuffletruffle.tracking.request_images import has_encoded_images, load_encoded_images, parse_pixel_arrays

# The distributions that loading a model, decoding an image and naming the classes may import.
REQUIREMENTS = [
    "filelock",
    "imagecodecs",
    "joblib",
    "mlflow",
    "numpy",
    "pillow",
    "pillow-heif",
    "platformdirs",
    "psutil",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "scipy",
    "tifffile",
    "timm",
    "torch",
    "torchvision",
    "tqdm",
]

# The keys are those of `shuffletruffle predict --json`.
Prediction = TypedDict("Prediction", {"class": str, "probabilities": dict[str, float]})


def create_signature(classes: list[str]) -> ModelSignature | None:
    """Return the signature of a model with `classes`, or None without any. Its output is that for encoded images."""
    if not classes:
        return None
    # MLflow passes this spec's input on unchanged. With a numeric dtype, it would reject strings and truncate floats.
    inputs = Schema([TensorSpec(np.dtype(object), (-1,))])
    return ModelSignature(inputs, Schema([ColSpec("string", "class"), ColSpec(Map(DataType.double), "probabilities")]))


class BadRequestError(MlflowException):
    """A 400 response with `message`. MLflow's server discards the message of any other type of exception."""

    def __init__(self, message: str) -> None:
        super().__init__(message, BAD_REQUEST)

    def serialize_as_json(self) -> str:
        self.message = str(self)  # The server has prepended the whole request, which may have many megabytes.
        return super().serialize_as_json()


class ServedModel:
    """The saved model in `directory`, with MLflow's pyfunc interface."""

    def __init__(self, directory: str) -> None:
        # MLflow stores the model in data/, and the code that it needs in code/.
        with use_plugin_directory(Path(directory).absolute().parents[1] / "code" / PLUGINS):
            self.model = load_model(Path(directory), trust=True)  # Loading an MLflow model runs its code anyway.
        self.class_names = list_class_names(self.model)

    def predict(self, model_input: np.ndarray, params: dict[str, Any] | None = None) -> list[Prediction] | np.ndarray:
        """Return a `Prediction` for each encoded image in `model_input`, or N × classes probabilities for pixels."""
        values = np.asarray(model_input)
        try:
            if not has_encoded_images(values):
                return self.compute_probabilities(parse_pixel_arrays(values))
            images = load_encoded_images(values, self.model.blueprint.inputs.framing)
            return [self.create_prediction(probabilities) for probabilities in self.compute_probabilities(images)]
        except (ValueError, UserError) as error:
            raise BadRequestError(str(error)) from error

    def compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        require(self.class_names, "the model outputs embeddings, and has no classes to predict")
        probabilities = self.model(images).softmax(1).numpy()
        require(np.isfinite(probabilities).all(), "the model's outputs are NaN or infinite")
        return np.asarray(probabilities)

    def create_prediction(self, probabilities: np.ndarray) -> Prediction:
        ranking = sorted(zip(self.class_names, probabilities.tolist(), strict=True), key=lambda entry: -entry[1])
        return {"class": ranking[0][0], "probabilities": dict(ranking)}


_load_pyfunc = ServedModel  # The name that MLflow calls.
