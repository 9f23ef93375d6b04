"""Training a classifier's network and head."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors, shuffle_patches
from shuffletruffle.models.classifier import Classifier, apply_in_chunks
from shuffletruffle.progress import track_progress
from shuffletruffle.training.acceleration import compile_function, should_compile
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.device import use_autocast
from shuffletruffle.training.loop import EpochMetrics, Trainer, TrainingTask
from shuffletruffle.training.memory import count_micro_batches
from shuffletruffle.training.objectives import compute_accuracy, create_classification_objective, score_logits

TensorFunction = Callable[[Tensor], Tensor]
INIT_SAMPLE_PIXELS = 2000 * 32 * 32  # The size of the sample for data-dependent initialization.
FEATURE_BATCH_SIZE = 64


def create_classifier_trainer(
    config: TrainingConfig, model: Classifier, train_set: Images, validation_set: Images, name: str
) -> Trainer:
    """Initialize `model` from `train_set`, and return its trainer for `config`. `name` appears in messages."""
    recipe = config.model
    images, labels = as_tensors(train_set, model.mean.device)
    initialize_model(config, model, images)

    is_frozen = not any(parameter.requires_grad for parameter in model.network.parameters())
    # A frozen network stays in eval mode, which disables its dropout and fixes its BatchNorm statistics.
    trained_module = model.eval().head if is_frozen else nn.ModuleList([model.network, model.head])

    preprocess: TensorFunction = nn.Identity()
    classify: TensorFunction = model.compute_logits
    has_varying_inputs = recipe.augment.changes_images or (recipe.curriculum and recipe.curriculum.small)
    if is_frozen and not has_varying_inputs:  # The features are the same in every epoch, so they are computed once.
        preprocess = partial(precompute_features, model)
        classify = model.head

    objective = create_classification_objective(classify, recipe.label_smoothing)
    if not is_frozen and should_compile(model, recipe.epochs * len(train_set)):
        objective = compile_function(objective)
        classify = compile_function(classify)

    validate = create_validator(config, model, preprocess, classify, validation_set)
    micro_batch_count = count_micro_batches(name, model, min(recipe.batch_size, len(train_set)), images.device)
    task = TrainingTask(
        name, trained_module, objective, preprocess(images), labels, len(model.classes), validate, micro_batch_count
    )
    return Trainer(task, recipe, config.seed)


def initialize_model(config: TrainingConfig, model: Classifier, images: Tensor) -> None:
    """Run the network's data-dependent initialization, such as whitening, on a strided sample of `images`."""
    stride = max(images[:, 0].numel() // INIT_SAMPLE_PIXELS, 1)
    # Reseeding makes the weights independent of a jigsaw solver's random draws, so that models can share a classifier.
    torch.manual_seed(config.seed)
    config.model.network.start(model.network, model.head, model.normalise(images[::stride]))


def precompute_features(model: Classifier, images: Tensor) -> Tensor:
    """Return the (N, D) fp32 features of `images` under the frozen network of `model`."""
    with torch.no_grad(), use_autocast(images.device):
        batches = track_progress("features", images.split(FEATURE_BATCH_SIZE))
        return torch.cat([apply_in_chunks(model.extract_features, batch).float() for batch in batches])


def create_validator(
    config: TrainingConfig,
    model: Classifier,
    preprocess: TensorFunction,
    classify: TensorFunction,
    validation_set: Images,
) -> Callable[[], EpochMetrics]:
    """Return a function that computes `val_acc`, `val_loss` and, for each patch size, `val_gap_p<size>`.

    A gap is the accuracy that shuffling loses on the first `config.gap_images` of `validation_set`.
    `preprocess` is applied to the images once, and `classify` to its result on every call.
    """
    images, labels = as_tensors(validation_set, model.mean.device)
    gap_subset = slice(config.gap_images)
    sort_patches: TensorFunction = model.sort_patches if config.patch_size else nn.Identity()
    clean_images = apply_in_chunks(sort_patches, images)
    patch_sizes = config.patch_sizes.sizes
    shuffled_inputs = {}
    for size in patch_sizes:
        shuffled_images = sort_patches(shuffle_patches(images[gap_subset], size, config.gap_seed))
        if not torch.equal(shuffled_images, clean_images[gap_subset]):  # Equal inputs need no second forward pass.
            shuffled_inputs[size] = preprocess(shuffled_images)
    clean_inputs = preprocess(clean_images)

    def compute_validation_metrics() -> EpochMetrics:
        logits = apply_in_chunks(classify, clean_inputs)
        clean_accuracy = compute_accuracy(logits[gap_subset], labels[gap_subset])
        gaps = {f"val_gap_p{size}": 0.0 for size in patch_sizes}
        for size, inputs in shuffled_inputs.items():
            shuffled_accuracy = compute_accuracy(apply_in_chunks(classify, inputs), labels[gap_subset])
            gaps[f"val_gap_p{size}"] = round((clean_accuracy - shuffled_accuracy).item(), 2)
        return score_logits(logits, labels, "val_") | gaps

    return compute_validation_metrics


@torch.no_grad()
def compute_validation_accuracy(model: Classifier, validation_set: Images) -> float:
    """Freeze the trained `model`, and return its accuracy on `validation_set` in percent.

    It runs in fp32 and with its jigsaw solver, as it does after `shuffletruffle.load`.
    """
    images, labels = as_tensors(validation_set, model.mean.device)
    return score_logits(model.eval().requires_grad_(False)(images), labels)["acc"]
