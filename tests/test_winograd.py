"""The Winograd convolution, and when `WinogradConv2d` selects it."""

import pytest
import torch
import torch.nn.functional as F

from shuffletruffle.models import winograd
from shuffletruffle.models.winograd import WinogradConv2d, compute_winograd_convolution


@pytest.fixture
def layer():
    layer = WinogradConv2d(4, 4)
    layer.max_input_size = 4  # With so few channels, the default disables Winograd.
    return layer


@pytest.fixture
def batch():
    return torch.randn(64, 4, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [2, 3, 4, 7, 8, 9, 12, 15, 16, 31])
@pytest.mark.parametrize("chunk_size", [2, 3])
def test_winograd_matches_torch_in_outputs_and_gradients(size, chunk_size, monkeypatch):
    monkeypatch.setattr(winograd, "MAX_CHUNK_ELEMENTS", chunk_size * 5 * size**2)
    torch.manual_seed(size)
    inputs = torch.randn(3, 5, size, size).requires_grad_()
    weight = torch.randn(4, 5, 3, 3).requires_grad_()
    grad_output = torch.randn(3, 4, size, size)

    def append_gradients(output):
        return output, *torch.autograd.grad(output, (inputs, weight), grad_output)

    actual_tensors = append_gradients(compute_winograd_convolution(inputs, weight))
    expected_tensors = append_gradients(F.conv2d(inputs, weight, padding=1))
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).square().mean().sqrt() < 2e-4 * expected.std()


def test_layer_that_uses_winograd_matches_torch(layer, batch):
    assert layer.should_use_winograd(batch)
    assert torch.allclose(layer(batch), F.conv2d(batch, layer.weight, layer.bias, padding=1), atol=1e-4)


def test_layer_with_few_channels_does_not_use_winograd(batch):
    assert not WinogradConv2d(4, 4).should_use_winograd(batch)


UNSUITABLE_INPUTS = {
    "few_tiles": lambda batch: batch[:1],
    "not_square": lambda batch: batch[..., :3],
    "too_large": lambda batch: batch.repeat(1, 1, 2, 2),
    "fp64": lambda batch: batch.double(),
    "not_on_cpu": lambda batch: batch.to("meta"),
}


@pytest.mark.parametrize("transform", UNSUITABLE_INPUTS.values(), ids=UNSUITABLE_INPUTS)
def test_unsuitable_input_does_not_use_winograd(layer, batch, transform):
    assert not layer.should_use_winograd(transform(batch))


def test_autocast_does_not_use_winograd(layer, batch):
    with torch.autocast("cpu"):
        assert not layer.should_use_winograd(batch)


@pytest.mark.parametrize("always_fast", [False, True])
def test_frozen_layer_uses_winograd_only_if_always_fast(layer, batch, always_fast):
    layer.always_fast = always_fast
    assert layer.eval().requires_grad_(False).should_use_winograd(batch) == always_fast


def test_input_gradient_in_eval_mode_does_not_use_winograd(layer, batch):
    layer.always_fast = True
    assert not layer.eval().requires_grad_(False).should_use_winograd(batch.requires_grad_())
