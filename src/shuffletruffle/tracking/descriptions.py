"""The descriptions that MLflow's UI shows for runs and logged models, in Markdown."""

from shuffletruffle.models.model_store import TrainingRecord, get_reference

DESCRIPTION_TAG = "mlflow.note.content"
TEST_METRICS = """\
- `acc_`, `top5_`, `ece_` (expected calibration error) or `loss_`, followed by a perturbation, is measured on the \
test images. `clean` is none, `p16` shuffles 16-pixel patches, and `_then_` joins two.
- `gap_*` is `acc_clean` minus that accuracy, in points. `std_*` is an accuracy's standard deviation over repeats."""
SELECTION_METRICS = """\
- `acc_val` is the validation accuracy of the saved model, whose weights are those of `kept_epoch`. \
**Choose between models by it.**"""
EPOCH_METRICS = """\
- `train_*`, `val_*`, `test_*` and `learning_rate` are curves, of which a table shows **only the last epoch**. \
So `val_acc` is not `acc_val`, and `learning_rate` is the end of the schedule, whose peak is the parameter `lr`.
- `solver_*` are the jigsaw solver's curves. The other curves are those of the classifier without it."""


def describe_run(record: TrainingRecord) -> str:
    """Return the description of a run of the training `record`."""
    summary = f"Training of `{record['name']}`. Accuracies are percentages."
    return f"{summary}\n\n{SELECTION_METRICS}\n{EPOCH_METRICS}\n{TEST_METRICS}"


def describe_model(record: TrainingRecord) -> str:
    """Return the description of the logged model of the finished training `record`."""
    summary = (
        f"`{get_reference(record)}` in the model store. It takes encoded images or arrays of pixels, and returns "
        "class probabilities. Accuracies are percentages."
    )
    return f"{summary}\n\n{SELECTION_METRICS}\n{TEST_METRICS}"


def describe_audit(model_name: str) -> str:
    """Return the description of the run for `model_name` in an audit."""
    return (
        f"Audit of `{model_name}`. Accuracies are percentages.\n\n{TEST_METRICS}\n"
        "- Without labels, `changed_*` is the percentage of predictions that change. Without classes, "
        "`embedding_shift_*` is how far the embeddings move."
    )
