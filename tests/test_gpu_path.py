"""The CUDA code path: with fakes on any machine, and on a real GPU where there is one."""

import gc
import weakref
from functools import partial
from unittest.mock import Mock

import psutil
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shuffletruffle.commands.parallel import list_visible_gpus
from shuffletruffle.data.augment import augment_batch
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.errors import UserError
from shuffletruffle.models import kinds
from shuffletruffle.params.recipe import Augmentation
from shuffletruffle.params.registry import list_module_names
from shuffletruffle.pipeline.config import PipelineConfig, build_meta_model
from shuffletruffle.pipeline.preflight import run_preflight_checks
from shuffletruffle.training import classifier, device, memory, muon, step
from shuffletruffle.training.acceleration import WARMUP_STEPS, CudaGraphStep
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.training.config import ModelSettings
from tests.support import (
    INPUTS,
    ROOT,
    create_noise_images,
    get_training_config,
    load_pipeline_config,
    load_shipped_params,
)
from tests.tape import patch_cuda_graphs

TINY_TIMM = {"kind": "timm", "name": "test_resnet"}
# For each network kind, a model in params.yaml and the settings to override.
KINDS = {
    "dense": ("n_fc", {}),
    "conv": ("d_cnn", {}),
    "vit": ("plain_attention", {}),
    "set_transformer": ("n_attention", {}),
    "mixer": ("tuned_plain_fc", {}),
    "compact_transformer": ("tuned_plain_attention", {}),
    "airbench": ("tuned_plain_cnn", {"curriculum": {"small": 0.5, "skip_easy": 0.2}}),
    "resnet": ("tuned_plain_fc", {"network": {"kind": "resnet", "channels": [8, 16]}}),
    "timm": ("plain_cnn", {"network": TINY_TIMM}),
    "custom": ("plain_cnn", {"network": {"kind": "custom", "target": f"{ROOT}/tests/references.py:tiny_network"}}),
}
ALL_TRAINERS = pytest.mark.parametrize("kind", [*KINDS, "solver"])
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def create_tiny_config(kind):
    name, overrides = ("tuned_n_fc", {}) if kind == "solver" else KINDS[kind]
    config = get_training_config(name)
    short_recipe = {"epochs": 2, "batch_size": 4}
    settings = config.model.model_dump() | short_recipe | overrides
    if settings["solver"]:
        settings["solver"] |= short_recipe
    return config.model_copy(update={"model": ModelSettings.model_validate(settings)})


def create_tiny_trainer(kind, device_name="cpu"):
    config = create_tiny_config(kind)
    factories = create_trainer_factories(config, create_noise_images(32), create_noise_images(4, seed=1), kind)
    create_trainer = next(iter(factories.values()))  # The solver's, if the model has one.
    return create_trainer(config.build(INPUTS).to(device_name))


def flatten_state_dict(trainer):
    return torch.cat([tensor.flatten().float().cpu() for tensor in trainer.task.module.state_dict().values()])


def flatten_parameters(trainer):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in trainer.task.module.parameters()])


def list_train_losses(history):
    return [metrics["train_loss"] for metrics in history]


def load_full_profile(overrides=None):
    return PipelineConfig.model_validate(load_shipped_params({"profile": "full"} | (overrides or {})))


@pytest.fixture
def deterministic_cudnn():
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        yield


@pytest.fixture
def fp16_training(monkeypatch):
    for module in (device, step, muon):
        monkeypatch.setattr(module, "get_training_dtype", lambda _: torch.float16)


def test_every_trainable_network_kind_is_covered():
    assert set(KINDS) == set(list_module_names(kinds)) - {"wrapped"}


def assert_graph_replay_matches_eager(kind, monkeypatch):
    eager = create_tiny_trainer(kind)
    captured = create_tiny_trainer(kind)
    patch_cuda_graphs(monkeypatch)
    captured.run_step = CudaGraphStep(captured.eager_step)
    assert list_train_losses(captured.fit()) == list_train_losses(eager.fit())
    assert captured.run_step.graph.replay_count > 2
    assert torch.equal(flatten_state_dict(captured), flatten_state_dict(eager))


@ALL_TRAINERS
def test_graph_replay_matches_eager(kind, monkeypatch):
    assert_graph_replay_matches_eager(kind, monkeypatch)


@pytest.mark.parametrize("kind", ["dense", "mixer", "airbench", "solver"])
def test_graph_replay_matches_eager_in_fp16(kind, monkeypatch, fp16_training):
    assert_graph_replay_matches_eager(kind, monkeypatch)


def test_fake_graph_detects_state_that_is_not_updated_in_place(monkeypatch):
    original_step = muon.Muon.step

    def step_with_new_momentum_tensor(self):
        for state in self.state.values():
            state["momentum"] = state["momentum"].clone()
        original_step(self)

    monkeypatch.setattr(muon.Muon, "step", step_with_new_momentum_tensor)
    with pytest.raises(AssertionError, match="!="):
        assert_graph_replay_matches_eager("mixer", monkeypatch)


@pytest.mark.parametrize("kind", ["vit", "mixer", "airbench"])
def test_fp16_overflow_skips_the_update_and_lowers_the_loss_scale(kind, fp16_training):
    trainer = create_tiny_trainer(kind)
    trainer.eager_step.scaler = torch.GradScaler("cpu", init_scale=2.0**60)
    initial_weights = [weight.clone() for weight in trainer.task.module.parameters()]
    trainer.run_epoch()
    for initial, final in zip(initial_weights, trainer.task.module.parameters(), strict=True):
        # Only directions are compared, because `RescalingMuon` rescales its filters even in a skipped step.
        assert torch.allclose(final, initial * final.norm() / initial.norm().clamp(min=1e-9), atol=1e-6)
    assert trainer.eager_step.scaler.get_scale() < 2.0**55


@NEEDS_GPU
@pytest.mark.parametrize("precision", ["fastest", "fp16"])
@ALL_TRAINERS
def test_cuda_graph_updates_weights_as_eager_steps_do(kind, precision, request, deterministic_cudnn):
    if precision == "fp16":
        request.getfixturevalue("fp16_training")
    eager, captured = (create_tiny_trainer(kind, "cuda") for _ in range(2))
    eager.run_step = eager.eager_step
    initial_weights = flatten_parameters(eager)
    assert captured.fit()[-1]["train_loss"] == pytest.approx(eager.fit()[-1]["train_loss"], rel=0.02)
    assert captured.run_step.call_count > WARMUP_STEPS + 2
    update_norm = (flatten_parameters(eager) - initial_weights).norm()
    assert (flatten_parameters(captured) - flatten_parameters(eager)).norm() < 0.05 * update_norm


@NEEDS_GPU
@pytest.mark.parametrize("kind", ["set_transformer", "mixer", "airbench", "solver"])
def test_cuda_graph_resumes_from_a_checkpoint(kind, tmp_path):
    uninterrupted, interrupted, resumed = (create_tiny_trainer(kind, "cuda") for _ in range(3))
    interrupted.run_epoch()
    checkpoint = Checkpoint(tmp_path / "state.pt")
    checkpoint.save(interrupted.state_dict())
    resumed_loss = resumed.fit(checkpoint)[-1]["train_loss"]
    assert resumed_loss == pytest.approx(uninterrupted.fit()[-1]["train_loss"], rel=0.02)
    assert resumed.run_step.call_count > WARMUP_STEPS + 2


def test_deleted_trainer_frees_its_graph_without_garbage_collection(monkeypatch):
    patch_cuda_graphs(monkeypatch)
    trainer = create_tiny_trainer("solver")
    trainer.run_step = CudaGraphStep(trainer.eager_step)
    trainer.fit()
    graph_step_reference = weakref.ref(trainer.run_step)
    gc.disable()
    try:
        del trainer
        assert graph_step_reference() is None
    finally:
        gc.enable()


@ALL_TRAINERS
def test_forward_pass_stays_on_the_input_device(kind):
    model = create_tiny_config(kind).build(INPUTS).requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        cuda_state = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
            for name, tensor in model.state_dict().items()
        }
        model.load_state_dict(cuda_state, assign=True)
        images = torch.zeros(4, 3, 32, 32, dtype=torch.uint8, device="cuda")
        assert (model.solver.compute_loss(images) if model.solver else model.compute_logits(images)).is_cuda


def test_augmentation_stays_on_the_input_device():
    settings = Augmentation(crop_padding=2, flip=True, cutout=4, mix=0.5, shuffle=0.5, shuffle_size=8)
    images, _ = as_tensors(create_noise_images(4), "meta")
    targets = torch.zeros(4, 10, device="meta")
    assert all(result.is_meta for result in augment_batch(images, targets, settings, torch.arange(4)))


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_step_has_no_graph_break_or_recompilation(kind, monkeypatch):
    torch.compiler.reset()
    compile_full_graph = partial(torch.compile, fullgraph=True, backend="eager", dynamic=False)
    monkeypatch.setattr(classifier, "should_compile", lambda *_: True)
    monkeypatch.setattr(classifier, "compile_function", compile_full_graph)
    config = create_tiny_config(kind)
    config = config.model_copy(update={"model": config.model.model_copy(update={"curriculum": None})})
    trainer = classifier.create_classifier_trainer(
        config, config.build(INPUTS), create_noise_images(8), create_noise_images(4, seed=1), kind
    )
    trainer.run_epoch()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert trainer.run_epoch()["epoch"] == 2


def patch_total_memory(monkeypatch, gigabytes):
    monkeypatch.setattr(memory, "get_total_memory", lambda _: gigabytes * 1e9)


def test_micro_batches_match_the_full_batch(monkeypatch):
    monkeypatch.setattr(device, "get_training_dtype", lambda _: torch.float32)
    # In the demo profile, n_attention has no dropout.
    config = get_training_config("n_attention", epochs=3, batch_size=16, optimizer="muon")

    def train_model(micro_batch_count):
        trainer = classifier.create_classifier_trainer(
            config, config.build(INPUTS), create_noise_images(16), create_noise_images(2), "model"
        )
        trainer.eager_step.micro_batch_count = micro_batch_count
        return list_train_losses(trainer.fit())

    full_batch_losses = train_model(micro_batch_count=1)
    assert train_model(micro_batch_count=3) == pytest.approx(full_batch_losses, abs=1e-3)
    assert full_batch_losses[0] - full_batch_losses[-1] > 0.02


@pytest.mark.parametrize("name", ["plain_attention", "d_attention", "n_attention"])
def test_full_size_batch_is_split_in_4_gb_but_not_in_80(name, monkeypatch):
    model = build_meta_model(get_training_config(name, "full"), load_pipeline_config("full").current_profile)
    patch_total_memory(monkeypatch, 4)
    assert 2 < memory.count_micro_batches(name, model, 1024, torch.device("cpu")) < 32
    patch_total_memory(monkeypatch, 80)
    assert memory.count_micro_batches(name, model, 1024, torch.device("cpu")) == 1


def test_preflight_rejects_an_oversized_batch_with_batch_norm(monkeypatch):
    patch_total_memory(monkeypatch, 4)
    run_preflight_checks(load_full_profile())
    with pytest.raises(UserError, match=r"n_cnn does not fit in the 4.0 GB.*`batch_size` to \d+"):
        run_preflight_checks(load_full_profile({"models.n_cnn.batch_size": 40_000}))


@pytest.mark.parametrize(("limit", "expected"), [("1000\n", 1000), ("max\n", psutil.virtual_memory().total)])
def test_memory_estimate_respects_a_container_limit(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(memory, "CGROUP_LIMIT_FILES", [tmp_path / "memory.max"])
    assert memory.get_total_memory(torch.device("cpu")) == expected


def test_checkpoint_restores_the_loss_scale(fp16_training, tmp_path):
    interrupted = create_tiny_trainer("dense")
    interrupted.eager_step.scaler = torch.GradScaler("cpu", init_scale=8.0)
    interrupted.run_epoch()
    checkpoint = Checkpoint(tmp_path / "state.pt")
    checkpoint.save(interrupted.state_dict())
    resumed = create_tiny_trainer("dense")
    resumed.load_state_dict(checkpoint.load())
    assert resumed.eager_step.scaler.get_scale() == 8


def test_checkpoint_lists_each_device_that_trained_it(tmp_path):
    interrupted = create_tiny_trainer("dense")
    interrupted.run_epoch()
    Checkpoint(tmp_path / "state.pt", {"device": "first"}).save(interrupted.state_dict())
    for device_name in ("second", "third"):  # The third finds no epoch left to train.
        checkpoint = Checkpoint(tmp_path / "state.pt", {"device": device_name})
        create_tiny_trainer("dense").fit(checkpoint)
        assert checkpoint.saved_provenance == [{"device": "first"}, {"device": "second"}]


def test_device_setup_resets_reduced_matmul_precision():
    torch.set_float32_matmul_precision("high")
    device.set_up_device()
    assert torch.get_float32_matmul_precision() == "highest"


def test_out_of_memory_error_names_the_batch_size():
    trainer = create_tiny_trainer("dense")
    trainer.run_step = Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(UserError, match="lower `batch_size` from 4"):
        trainer.fit()


def patch_gpus(monkeypatch, capabilities, driver_works=True):
    """Make torch report one GPU for each compute capability in `capabilities`."""
    monkeypatch.delenv("SHUFFLETRUFFLE_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stubs = {
        "is_available": lambda: driver_works,
        "device_count": lambda: len(capabilities),
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"],
        "get_device_capability": lambda gpu: capabilities[getattr(gpu, "index", gpu) or 0],
        "get_device_name": lambda _: "GTX 1080",
        "is_bf16_supported": lambda including_emulation: capabilities[0] >= (8, 0),
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)


@pytest.fixture(params=[((6, 1), True, "no kernels for the GTX 1080"), ((8, 6), False, "driver")])
def unusable_gpu_cause(request, monkeypatch):
    """Fakes a GPU that torch cannot use, and returns the cause that messages must give."""
    capability, driver_works, cause = request.param
    patch_gpus(monkeypatch, [capability], driver_works)
    return cause


def test_unusable_gpu_falls_back_to_the_cpu_with_a_warning(unusable_gpu_cause, caplog):
    assert device.set_up_device().type == "cpu"
    assert unusable_gpu_cause in caplog.text
    assert list_visible_gpus() == []


def test_unusable_gpu_blocks_a_long_run_unless_the_cpu_is_requested(unusable_gpu_cause, monkeypatch):
    run_preflight_checks(load_pipeline_config("quick"))
    full_config = load_full_profile()
    with pytest.raises(UserError, match=f"hours or days.*{unusable_gpu_cause}.*SHUFFLETRUFFLE_DEVICE=cpu"):
        run_preflight_checks(full_config)
    monkeypatch.setenv("SHUFFLETRUFFLE_DEVICE", "cpu")
    run_preflight_checks(full_config)


def test_gpu_without_kernels_is_skipped(monkeypatch):
    patch_gpus(monkeypatch, [(6, 1), (8, 6), (13, 0)])
    assert str(device.select_device()) == "cuda:1"
    assert list_visible_gpus() == ["1", "2"]


def test_requested_gpu_is_an_index_into_cuda_visible_devices(monkeypatch):
    patch_gpus(monkeypatch, [(6, 1), (8, 6), (13, 0)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setenv("SHUFFLETRUFFLE_DEVICE", "cuda:2")
    assert list_visible_gpus() == ["7"]


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_training_dtype_follows_the_compute_capability(capability, dtype, monkeypatch):
    patch_gpus(monkeypatch, [capability])
    assert device.get_training_dtype(torch.device("cuda")) == dtype


def test_mps_is_used_only_when_requested(monkeypatch):
    patch_gpus(monkeypatch, [], driver_works=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device.select_device().type == "cpu"
    monkeypatch.setenv("SHUFFLETRUFFLE_DEVICE", "mps")
    assert device.select_device().type == "mps"
