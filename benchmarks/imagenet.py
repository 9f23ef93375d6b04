"""Three ImageNet classifiers: their accuracy under shuffles, with and without a solver, and their feature reliance."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.foodvision_data import FOODVISION_PARAMS_FILE, load_dataset
from benchmarks.timing import Row
from foodvision.stages.config import FoodVisionConfig
from shuffletruffle.analysis.drawing import save_figure
from shuffletruffle.analysis.perturbations import RELIANCE_TESTS
from shuffletruffle.auditing.audit import run_audit
from shuffletruffle.auditing.options import AuditOptions
from shuffletruffle.errors import UserError
from shuffletruffle.report.figures import draw_reliance, list_charts
from shuffletruffle.solving.training import create_solver_recipe, train_solver
from shuffletruffle.workspace import get_workspace, path_from_environment

MODELS = {
    "ResNet-18": "timm:resnet18.a1_in1k",
    "ResNet-50": "timm:resnet50.a1_in1k",
    "ViT-B/16": "timm:vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
PERTURBATIONS = ["g2", "g4", "g7", "g14"]
SOLVER_PATCH_SIZE = 16  # At 224 pixels, these are the patches that g14 shuffles.
CHART_FILE = Path("docs/imagenet.png")
RELIANCE_CHART_FILE = Path("docs/reliance.png")


def get_image_directory() -> Path:
    image_directory = path_from_environment("IMAGENET_PATH", get_workspace())
    if not image_directory or not image_directory.is_dir():
        raise UserError(
            f"IMAGENET_PATH is {image_directory or 'unset'}. "
            "Set it to a directory of ImageNet images with one subdirectory per WordNet id"
        )
    return image_directory


def measure_reliance() -> Iterator[Row]:
    """Audit `MODELS` on IMAGENET_PATH with `--tests reliance`, yield a row for each, and redraw the chart."""
    report_data = run_audit(MODELS, get_image_directory(), AuditOptions(tests="reliance"))
    save_figure(draw_reliance(report_data), RELIANCE_CHART_FILE)
    for result in report_data.results:
        row: Row = {"model": result.name, "images": len(report_data.image_names)}
        yield row | {test: round(result.metrics[test]["relative_accuracy"], 3) for test in RELIANCE_TESTS}


def measure_imagenet() -> Iterator[Row]:
    """Audit `MODELS` on the labelled images in IMAGENET_PATH, yield a row for each, and redraw `CHART_FILE`.

    The solver is trained as in FoodVision's `train_solver` stage, so it has seen no ImageNet image.
    """
    image_directory = get_image_directory()
    params = FoodVisionConfig.read(FOODVISION_PARAMS_FILE)
    train_images = load_dataset(params, params.weights).train.data
    recipe = create_solver_recipe(len(train_images), params.solver_steps)
    start_time = time.perf_counter()
    solver = train_solver(train_images, SOLVER_PATCH_SIZE, recipe, flip=True, seed=params.seed)
    solver_seconds = time.perf_counter() - start_time

    report_data = run_audit(MODELS, image_directory, AuditOptions(tests=PERTURBATIONS, solver=solver))
    (chart,) = list_charts(report_data)["curves"]
    save_figure(chart.draw(), CHART_FILE)
    for result in report_data.results:
        row: Row = {"model": result.name, "images": len(report_data.image_names)}
        row |= {perturbation: round(metrics["accuracy"], 2) for perturbation, metrics in result.metrics.items()}
        if result.name_without_solver:
            row["restored"] = round(result.metrics["g14"]["restored"], 2)
            row["solver_images"] = len(train_images)
            row["solver_seconds"] = round(solver_seconds)
        yield row
