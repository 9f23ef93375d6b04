"""Evaluate one model under every perturbation, and plot its training curves and attention maps."""

from pathlib import Path
from typing import Any

from shuffletruffle.analysis.attention_examples import draw_attention_examples, list_example_indices
from shuffletruffle.analysis.curves import draw_curves
from shuffletruffle.analysis.drawing import save_figure
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.metrics import build_mlflow_metrics, build_table_row, compute_percent
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.predictions import PREDICTIONS_FILE
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.reassembly import draw_reassembly
from shuffletruffle.analysis.saved_outputs import OutputRecorder, OutputStore
from shuffletruffle.analysis.shuffled_test_sets import load_test_sets
from shuffletruffle.files import write_json
from shuffletruffle.models.model_store import RECORD_FILE, read_record
from shuffletruffle.models.storage import load_model
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.tracking.tracker import ModelOutputs, log_stage_results
from shuffletruffle.training.device import set_up_device


def main(
    model_directory: Path,
    split_directory: Path,
    shuffled_directory: Path,
    metrics_path: Path,
    output_directory: Path,
    *,
    patch_sizes: list[int],
    protocol_settings: dict[str, Any],
    save_logits: bool,
    save_embeddings: bool,
) -> None:
    name = model_directory.name
    test_sets = load_test_sets(split_directory, shuffled_directory, patch_sizes)
    record = read_record(model_directory / RECORD_FILE)
    model = load_model(model_directory).to(set_up_device())
    protocol = Protocol.parse(**protocol_settings)
    title = f"{name}: the classifier alone, without its solver" if model.solver else name
    curves = draw_curves(title, record["histories"]["classifier"], record["kept_epoch"])
    shuffle = f"p{patch_sizes[-1]}"
    indices = list_example_indices(len(test_sets[CLEAN]))
    examples = test_sets[CLEAN].data[indices], test_sets[shuffle].data[indices]
    attention = draw_attention_examples(model, *examples, protocol.describe_test(shuffle))
    with (
        write_output(output_directory) as staging,
        OutputStore(logits=save_logits, embeddings=save_embeddings) as store,
    ):
        predictions = evaluate_model(model, test_sets, protocol, OutputRecorder(store))
        predictions.save(staging / PREDICTIONS_FILE)
        store.save(staging)
        figures = [save_figure(curves, staging / "curves.png", "pdf")]
        if attention:
            figures.append(save_figure(attention, staging / "attention.png", "pdf"))
        metrics = build_mlflow_metrics(predictions) | {"test_images": len(test_sets[CLEAN])}
        if model.solver:
            is_restored = predictions.clean.restored
            reassembly = draw_reassembly(name, model, test_sets[CLEAN].data, is_restored)
            figures.append(save_figure(reassembly, staging / "restored.png"))
            metrics["restored_percent"] = round(compute_percent(is_restored), 2)
        log_stage_results("evaluate", staging, [ModelOutputs(model_directory, figures, metrics)])
    write_json(metrics_path, {"acc_val": record["acc_val"], **build_table_row(predictions, list(test_sets))})


if __name__ == "__main__":
    run(main)
