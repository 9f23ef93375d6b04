"""The training loop, its optimizers, its curriculum and its checkpoints."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from benchmarks.conventional import build_stock_model
from shuffletruffle.analysis.curves import draw_curves
from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.errors import UserError
from shuffletruffle.params.recipe import Augmentation, Curriculum, MuonSettings
from shuffletruffle.training import acceleration, checkpoint, device
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.classifier import create_classifier_trainer
from shuffletruffle.training.muon import Muon
from shuffletruffle.training.optimizers import compute_learning_rate
from shuffletruffle.training.solver import create_solver_trainer
from tests.support import ALL_MODELS, INPUTS, create_noise_images, get_training_config

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def create_trainer(config, image_count=8, device_name="cpu"):
    model = config.build(INPUTS).to(device_name)
    train_set = create_noise_images(image_count)
    return create_classifier_trainer(config, model, train_set, create_noise_images(2, seed=1), "model")


def disable_dropout(config):
    network = config.model.network
    zeros = {key: [0.0] * len(value) if isinstance(value, list) else 0.0 for key, value in network if "drop" in key}
    model_settings = config.model.model_copy(update={"network": network.model_copy(update=zeros)})
    return config.model_copy(update={"model": model_settings})


def list_train_losses(history):
    return [metrics["train_loss"] for metrics in history]


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize(
    "name", [name for name in ALL_MODELS if not name.startswith(("tuned_d", "tuned_n", "tuned_p4"))]
)
def test_step_updates_every_weight_of_the_full_size_network(name, device_name):
    trainer = create_trainer(get_training_config(name, "full", epochs=1, schedule=None), 4, device_name)
    weights = [parameter for parameter in trainer.task.module.parameters() if parameter.ndim > 1]
    initial_weights = [weight.clone() for weight in weights]
    (metrics,) = trainer.fit()
    assert math.isfinite(metrics["train_loss"])
    assert not any(map(torch.equal, initial_weights, weights))


def train_reference_model(config, image_count, device_name):
    """Return the losses of a conventional loop over stock torch layers, with one batch per epoch."""
    recipe = config.model
    model = config.build(INPUTS).to(device_name)
    stock_model = build_stock_model(model)
    images, labels = as_tensors(create_noise_images(image_count), device_name)
    optimizer = torch.optim.AdamW(stock_model.parameters(), weight_decay=recipe.weight_decay)
    losses = []
    for step_index in range(recipe.epochs):
        optimizer.param_groups[0]["lr"] = compute_learning_rate(recipe, step_index / recipe.epochs)
        logits = stock_model(model.normalise(images).contiguous())
        losses.append(F.cross_entropy(logits, labels).item())
        F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing).backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fastest"])
@pytest.mark.parametrize("name", ["plain_fc", "n_fc", "plain_cnn", "d_cnn", "plain_attention", "n_attention"])
def test_trainer_matches_a_conventional_loop(name, precision, device_name, monkeypatch):
    """It takes six steps, so that on a GPU the captured graph replays with a changing learning rate."""
    if precision == "fp32":
        monkeypatch.setattr(device, "get_training_dtype", lambda _: torch.float32)
    config = disable_dropout(get_training_config(name, epochs=6, batch_size=16, lr=2e-4, augment=Augmentation()))
    expected = train_reference_model(config, 16, device_name)
    actual = list_train_losses(create_trainer(config, 16, device_name).fit())
    tolerance = 1e-3 if (precision, device_name) == ("fp32", "cpu") else 0.02
    assert expected[0] - expected[-1] > 0.02
    assert actual == pytest.approx(expected, abs=tolerance)


def test_compiled_step_matches_eager(monkeypatch):
    config = disable_dropout(get_training_config("plain_fc", epochs=3, lr=1e-4))
    eager_losses = list_train_losses(create_trainer(config).fit())
    monkeypatch.setattr(acceleration, "MIN_FLOPS_TO_COMPILE", 0)
    initial_graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled_losses = list_train_losses(create_trainer(config).fit())
    # One graph for the training step, and one for validation.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == initial_graph_count + 2
    assert compiled_losses == pytest.approx(eager_losses, abs=0.03)


def should_compile_model(name, profile):
    config = get_training_config(name, profile)
    return acceleration.should_compile(config.build(INPUTS), 40_000 * config.model.epochs)


@pytest.mark.parametrize(
    ("name", "profile", "expected"),
    [("n_attention", "full", True), ("n_attention", "quick", False), ("plain_cnn", "full", False)],
)
def test_only_long_runs_are_compiled(name, profile, expected):
    assert should_compile_model(name, profile) == expected


def test_nothing_is_compiled_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_compile_model("n_attention", "full")


def test_learning_rate_schedule_matches_the_study():
    recipe = get_training_config("plain_cnn", "full").model
    learning_rates = [compute_learning_rate(recipe, progress) for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert learning_rates == pytest.approx([1e-3, 5.5e-3, 1e-2, (1e-2 + 1e-6) / 2, 1e-6])


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in ((8, 24), (8, 24), (24, 8))]
    reference_weights = deepcopy(weights)
    optimizer = Muon(weights, torch.tensor(0.1), 0.2, MuonSettings())
    reference_optimizer = torch.optim.Muon(
        reference_weights, lr=0.1, weight_decay=0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        for weight, reference in zip(weights, reference_weights, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.clone()
        optimizer.step()
        reference_optimizer.step()
    for weight, reference in zip(weights, reference_weights, strict=True):
        assert torch.allclose(weight, reference, atol=0.01)


@pytest.mark.parametrize(("image_count", "batch_size", "batch_count"), [(9, 4, 3), (5, 100, 1)])
def test_epoch_covers_every_image_in_equal_batches(image_count, batch_size, batch_count):
    trainer = create_trainer(get_training_config("plain_fc", epochs=1, batch_size=batch_size), image_count)
    batches = torch.stack([batch.inputs for batch in trainer.sampler.iterate_batches(0)])
    assert len(batches) == batch_count
    assert len(batches.flatten(0, 1).unique(dim=0)) == image_count
    assert len(trainer.fit()) == 1


def test_weights_of_the_best_validation_epoch_are_restored():
    trainer = create_trainer(get_training_config("plain_fc", epochs=3))
    weight = next(trainer.task.module.parameters())
    accuracies = iter([10, 30, 20])
    snapshots = []

    def validate_epoch():
        snapshots.append(weight.clone())
        return {"val_acc": next(accuracies)}

    trainer.task = replace(trainer.task, validate=validate_epoch)
    trainer.fit()
    assert [torch.equal(weight, snapshot) for snapshot in snapshots] == [False, True, False]


@pytest.mark.parametrize("name", ["plain_attention", "tuned_d_cnn"])
def test_resumed_training_matches_uninterrupted_training(name, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FIRST_SAVE_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_FACTOR", 0)
    augment = Augmentation(crop_padding=4, flip=True, randaugment_ops=2, mix=0.5)
    config = get_training_config(name, epochs=4, batch_size=8, augment=augment, curriculum=Curriculum(skip_easy=0.5))
    train_set = create_noise_images(20)
    reported_epochs = []

    def train_model(directory, interrupt_after=None):
        def on_save(history):
            reported_epochs.append(len(history))
            if len(history) == interrupt_after:
                raise KeyboardInterrupt

        model = config.build(INPUTS)
        if model.solver:
            images, _ = as_tensors(train_set)
            trainer = create_solver_trainer(model.solver, config.model.solver, images, name, flip=True, seed=0)
            trainer.fit(Checkpoint(directory / "solver.pt"))
        trainer = create_classifier_trainer(
            config.get_classifier_config(), model, train_set, create_noise_images(4, seed=1), name
        )
        trainer.fit(Checkpoint(directory / "classifier.pt"), on_save)
        return model.state_dict()

    expected = train_model(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path / "interrupted", interrupt_after=2)
    actual = train_model(tmp_path / "interrupted")
    assert reported_epochs == [0, 1, 2, 3, 4, 0, 1, 2, 2, 3, 4]
    assert all(torch.equal(expected[key], actual[key]) for key in expected)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[: len(data) // 2], lambda data: data[:2000] + b"?" + data[2001:], lambda data: b""],
    ids=["truncated", "one byte changed", "empty"],
)
def test_corrupt_checkpoint_error_names_the_file(tmp_path, corrupt_bytes):
    path = tmp_path / "classifier.pt"
    Checkpoint(path).save({"weights": torch.zeros(1000)})
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UserError, match=r"classifier\.pt is corrupt"):
        Checkpoint(path).load()


def test_checkpoint_of_a_newer_format_is_rejected(tmp_path):
    path = tmp_path / "classifier.pt"
    Checkpoint(path).save({"format_version": 99})
    with pytest.raises(UserError, match="has format 99"):
        Checkpoint(path).load()


def test_divergence_error_names_the_model_and_the_epoch():
    with pytest.raises(UserError, match=r"model diverged in epoch \d+.*`lr`"):
        create_trainer(get_training_config("plain_attention", lr=1e30)).fit()


def test_unavailable_device_is_rejected(monkeypatch):
    monkeypatch.setenv("SHUFFLETRUFFLE_DEVICE", "cuda:99")
    with pytest.raises(UserError, match=r"SHUFFLETRUFFLE_DEVICE is 'cuda:99'.*cpu"):
        device.set_up_device()


@pytest.fixture(scope="module")
def curriculum_run():
    """A trainer with a curriculum after its first epoch, and the step costs that it reported."""
    curriculum = Curriculum(small=0.5, small_scale=0.75, skip_easy=0.5, skip_after=0.25)
    trainer = create_trainer(get_training_config("tuned_plain_cnn", epochs=4, batch_size=10, curriculum=curriculum), 40)
    step_costs = []
    trainer.run_epoch(step_costs.append)
    return trainer, step_costs


def test_curriculum_starts_with_small_images_and_later_takes_fewer_steps(curriculum_run):
    trainer, _ = curriculum_run
    epochs = [list(trainer.sampler.iterate_batches(epoch_index)) for epoch_index in range(4)]
    assert [(len(batches), batches[0].inputs.shape[-1]) for batches in epochs] == [(4, 24), (2, 24), (2, 32), (2, 32)]
    assert list(map(trainer.sampler.count_steps_before, range(5))) == [0, 4, 6, 8, 10]


def test_progress_weights_each_step_by_its_image_area(curriculum_run):
    trainer, step_costs = curriculum_run
    epoch_costs = [4 * 24**2, 2 * 24**2, 2 * 32**2, 2 * 32**2]
    assert list(map(trainer.sampler.compute_cost_before, range(5))) == list(accumulate(epoch_costs, initial=0))
    assert step_costs == [24**2] * 4


def test_curriculum_keeps_the_images_with_the_highest_loss(curriculum_run):
    trainer, _ = curriculum_run
    losses = trainer.sampler.losses
    assert losses.mean().item() == pytest.approx(trainer.history[0]["train_loss"])
    sampled_indices = set(torch.cat([batch.indices for batch in trainer.sampler.iterate_batches(1)]).tolist())
    assert len(sampled_indices) == 20
    assert set(losses.topk(14).indices.tolist()) < sampled_indices


def test_validate_every_counts_back_from_the_last_epoch():
    history = create_trainer(get_training_config("plain_fc", epochs=5, validate_every=3)).fit()
    assert [metrics["epoch"] for metrics in history if "val_acc" in metrics] == [2, 5]
    assert draw_curves("model", history, 5).axes[1].lines[1].get_xdata().tolist() == [2, 5]


def test_whitened_training_patches_are_uncorrelated():
    noise = create_noise_images(200)
    train_set = Images(noise.data.cumsum(2, dtype="uint8") // 2, noise.labels)  # Neighboring pixels are correlated.
    config = get_training_config("tuned_plain_cnn")
    model = config.build(INPUTS)
    create_classifier_trainer(config, model, train_set, create_noise_images(2), "model")
    images, _ = as_tensors(train_set)
    whitened = model.network[1](model.normalise(images))[:, :12].transpose(0, 1).flatten(1)
    assert torch.allclose(whitened @ whitened.T / whitened.shape[1], torch.eye(12), atol=0.02)


def test_airbench_learning_rates_match_the_published_ones(monkeypatch):
    """The published code sums the loss over the batch, and divides the logits by the head's input width."""
    monkeypatch.setattr(device, "get_training_dtype", lambda _: torch.float32)
    config = get_training_config("tuned_plain_cnn", epochs=1, batch_size=20, augment=Augmentation())
    model = config.build(INPUTS)
    trainer = create_classifier_trainer(config, model, create_noise_images(20), create_noise_images(2), "model")

    reference = deepcopy(model).train()
    width = model.head.in_features
    head_weight = (width * reference.head.weight).detach().requires_grad_()
    bias = reference.network[3].down[2].bias
    images, labels = as_tensors(create_noise_images(20))
    logits = reference.network(reference.normalise(images)) @ head_weight.T / width
    F.cross_entropy(logits, labels, label_smoothing=0.2, reduction="sum").backward()
    for weight, lr in ((head_weight, 0.67), (bias, 0.053)):
        torch.optim.SGD([weight], lr, 0.85, nesterov=True, weight_decay=2e-6 * 20 / lr).step()

    trainer.fit()
    assert torch.allclose(width * model.head.weight, head_weight, atol=1e-4)
    assert torch.allclose(model.network[3].down[2].bias, bias, atol=1e-5)
