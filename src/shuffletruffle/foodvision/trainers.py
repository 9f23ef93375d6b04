"""Training a linear head on cached features."""

from torch import Tensor

from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.recipe import Recipe
from shuffletruffle.training.loop import Trainer, TrainingTask
from shuffletruffle.training.objectives import create_classification_objective, score_logits


def head_trainer(model: Classifier, features: dict[str, Tensor], recipe: Recipe, seed: int) -> Trainer:
    """Return a trainer of the head of `model` on `features`, from `extract_features`, with `recipe` and `seed`.

    There is no validation set. The test set is scored only for the curves, and the last epoch's weights are kept.
    """
    features = {name: tensor.to(model.mean.device) for name, tensor in features.items()}
    task = TrainingTask(
        "transfer",
        model.head.requires_grad_(),
        create_classification_objective(model.head, recipe.label_smoothing),
        features["train"],
        features["train_labels"],
        class_count=len(model.classes),
        validate=lambda: score_logits(model.head(features["test"]), features["test_labels"], "test_"),
    )
    return Trainer(task, recipe, seed)
