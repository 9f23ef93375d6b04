"""Score the from-scratch model, the transfer model and that model behind the solver, and draw their figures."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from shuffletruffle.analysis.drawing import save_figure
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.metrics import build_table_row, compute_percent
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.predictions import Predictions
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.reassembly import draw_reassembly
from shuffletruffle.data.images import Images
from shuffletruffle.files import write_json
from shuffletruffle.foodvision.attention import spread_over
from shuffletruffle.foodvision.figures import draw_attention
from shuffletruffle.models.jigsaw.storage import load_solver
from shuffletruffle.models.model_store import RECORD_FILE, read_record
from shuffletruffle.models.storage import load_model, save_model
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.solving.invariance import attach_solver
from shuffletruffle.tracking.tracker import ModelOutputs, log_stage_results
from shuffletruffle.training.device import set_up_device

from .cached_embeddings import evaluate_head
from .figures import save_figures

SCRATCH_TITLES = {"small": "ViT scaled down", "full": "ViT at full size"}
RESTORED_EXAMPLE_COUNT = 6


@dataclass(frozen=True)
class TestSet:
    images: Images
    embeddings: dict[str, Tensor]
    tests: list[str]
    seed: int


def main(
    models: Path,
    solver_directory: Path,
    dataset_directory: Path,
    test_embeddings_file: Path,
    metrics: Path,
    plots: Path,
    *,
    tests: list[str],
    seed: int,
) -> None:
    """`models`, `metrics` and `plots` are directories with an entry for each of scratch, transfer and immune."""
    images = Images.load(dataset_directory / "test.npz")
    test = TestSet(images, safetensors.torch.load_file(test_embeddings_file), tests, seed)
    rows = {
        "scratch": evaluate_scratch(models / "scratch", images, plots / "scratch"),
        "transfer": evaluate_transfer(models / "transfer", test, plots / "transfer"),
        "immune": evaluate_with_solver(
            models / "transfer", solver_directory, test, models / "immune", plots / "immune"
        ),
    }
    for name, row in rows.items():
        write_json(metrics / f"{name}.json", row)


def evaluate_scratch(model_directory: Path, images: Images, plot_directory: Path) -> dict[str, float | str]:
    record = read_record(model_directory / RECORD_FILE)
    predictions = evaluate_model(load_model(model_directory).to(set_up_device()), {CLEAN: images}, Protocol())
    scores = compute_scores(predictions)
    title = SCRATCH_TITLES[record["tags"]["profile"]]
    with write_output(plot_directory) as staging:
        figures = save_figures(f"{title}, from scratch", record, images, predictions, staging)
        log_stage_results("evaluate", staging, [ModelOutputs(model_directory, figures, scores)])
    return {**scores, "model": title}


def evaluate_transfer(model_directory: Path, test: TestSet, plot_directory: Path) -> dict[str, float | str]:
    record = read_record(model_directory / RECORD_FILE)
    predictions = evaluate_head(load_model(model_directory), test.images, test.embeddings, test.tests, test.seed)
    scores = compute_scores(predictions)
    title = f"ViT-B/16 from {record['params']['weights']}"
    attention = test.embeddings["attention"].numpy()
    attention_figure = draw_attention(spread_over(test.images, len(attention)), attention, predictions.classes)
    with write_output(plot_directory) as staging:
        figures = save_figures(title, record, test.images, predictions, staging)
        figures.append(save_figure(attention_figure, staging / "attention.png"))
        log_stage_results("evaluate", staging, [ModelOutputs(model_directory, figures, scores)])
    return {**scores, "model": title}


def evaluate_with_solver(
    model_directory: Path, solver_directory: Path, test: TestSet, output_directory: Path, plot_directory: Path
) -> dict[str, float | str]:
    """Save the model behind the solver to `output_directory`. Its scores go to the run of the model itself."""
    model = attach_solver(load_model(model_directory), load_solver(solver_directory))
    with write_output(output_directory) as staging:
        save_model(model, staging)
    predictions = evaluate_head(model, test.images, test.embeddings, test.tests, test.seed)
    is_restored = predictions.clean.restored
    scores = compute_scores(predictions) | {"restored": round(compute_percent(is_restored), 2)}
    figure = draw_reassembly("196 patches", model, test.images.data, is_restored, RESTORED_EXAMPLE_COUNT)
    with write_output(plot_directory) as staging:
        figures = [save_figure(figure, staging / "restored.png")]
        prefixed_scores = {f"immune_{name}": value for name, value in scores.items()}
        log_stage_results("immunise", staging, [ModelOutputs(model_directory, figures, prefixed_scores)])
    return {**scores, "model": "ViT-B/16 behind a solver"}


def compute_scores(predictions: Predictions) -> dict[str, float]:
    """Return the clean accuracy and loss, and the accuracy under each shuffle."""
    row = build_table_row(predictions, list(predictions.draws))
    shuffled_accuracies = {name: value for name, value in row.items() if name.startswith("acc_p")}
    return {"acc": row["acc_clean"], "loss": row["loss_clean"], **shuffled_accuracies}


if __name__ == "__main__":
    run(main)
