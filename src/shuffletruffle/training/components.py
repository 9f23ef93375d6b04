"""A model's separately trained components: its jigsaw solver, if it has one, and its classifier."""

# The solver's code is not in the cache key of a model without a solver, so such a model must not execute it.
__lazy_modules__ = ["shuffletruffle.models.jigsaw.solver", "shuffletruffle.training.solver"]

from collections.abc import Callable

from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.training.classifier import create_classifier_trainer
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.loop import Trainer
from shuffletruffle.training.solver import create_solver_trainer


def create_trainer_factories(
    config: TrainingConfig, train_set: Images, validation_set: Images, name: str
) -> dict[str, Callable[[Classifier], Trainer]]:
    """Return, for each component of `config` in training order, a function from the model to its trainer."""

    def create_for_solver(model: Classifier) -> Trainer:
        assert isinstance(model.solver, JigsawSolver)
        assert config.model.solver
        images, _ = as_tensors(train_set, model.mean.device)
        flip = bool(config.model.augment.flip)
        return create_solver_trainer(
            model.solver, config.model.solver, images, f"{name} solver", flip=flip, seed=config.seed
        )

    def create_for_classifier(model: Classifier) -> Trainer:
        return create_classifier_trainer(config.get_classifier_config(), model, train_set, validation_set, name)

    if config.model.solver:
        return {"solver": create_for_solver, "classifier": create_for_classifier}
    return {"classifier": create_for_classifier}
