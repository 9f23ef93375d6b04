"""FoodVision's images and params, which several benchmarks use."""

from pathlib import Path

from foodvision.stages.config import FoodVisionConfig
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.folder import read_folder
from shuffletruffle.data.loading import list_image_files
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.foodvision.source import locate_photographs
from shuffletruffle.workspace import get_workspace, path_from_environment

FOODVISION_PARAMS_FILE = Path("foodvision/params.yaml")


def list_test_images() -> list[Path]:
    """Return the paths of the image files in FoodVision's test split."""
    return list_image_files([locate_directory() / "test"])


def load_dataset(params: FoodVisionConfig, weights: str) -> Dataset:
    """Load FoodVision as its `prepare` stage does under `params`, resized and cropped for the pretrained `weights`."""
    holdout = params.holdout
    return read_folder(locate_directory(), PREPROCESSING[weights].framing, holdout.test_share, holdout.seed)


def locate_directory() -> Path:
    """Return the directory that FOODVISION_PATH names, or else that of a download."""
    return Path(locate_photographs(path_from_environment("FOODVISION_PATH", get_workspace()))["folder"])
