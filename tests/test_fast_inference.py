"""The optimized networks of an audit, against the modules that they replace."""

from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

from shuffletruffle.auditing.inference.fusion import fuse_convolutions
from shuffletruffle.auditing.inference.optimized_network import get_original_network, optimize_network
from shuffletruffle.auditing.inference.winograd_kernel import WinogradKernel
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.models.external.initialization import ZeroInitialization
from shuffletruffle.models.opening import open_model

SIZE = 32
OPTIONS = ModelOptions(size=SIZE, mean=0.5, std=0.25, outputs="embeddings")


@pytest.fixture(autouse=True)
def seeded_inference():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


class SmallNetwork(nn.Module):
    """Pools the feature maps that `body` computes from this module's layers and the output of its stem."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.stem = nn.Conv2d(3, 4, 3, stride=2)
        self.first = nn.Conv2d(4, 4, 3, padding=1)
        self.second = nn.Conv2d(4, 4, 1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.batch_dependent_norm = nn.BatchNorm2d(4, track_running_stats=False)

    def forward(self, images):
        return self.body(self, self.stem(images)).mean((2, 3))


def apply_residual_block(network, features):
    return F.relu(network.norm(network.first(features)) + features)


def randomize_batch_norms(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                values.uniform_(0.5, 1)
    return module.eval()


def open_optimized(module):
    classifier = open_model(randomize_batch_norms(module), OPTIONS).classifier
    optimize_network(classifier)
    return classifier


def create_images(count=3):
    return torch.randn(count, 3, SIZE, SIZE)


def create_transformers_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return transformers.ResNetForImageClassification(config)


def create_vit(**args):
    return timm.models.VisionTransformer(SIZE, 8, embed_dim=16, depth=2, num_heads=2, num_classes=5, **args)


@pytest.mark.parametrize("size", [4, 7, 9, 14, 40])
@pytest.mark.parametrize("has_residual", [False, True])
def test_winograd_kernel_matches_a_float64_convolution(size, has_residual):
    input, weight, bias = torch.randn(6, 5, size, size), torch.randn(7, 5, 3, 3) / 7, torch.randn(7)
    expected = F.conv2d(input.double(), weight.double(), bias.double(), padding=1)
    residual = torch.randn(expected.shape) if has_residual else None
    expected = (expected + residual).relu() if has_residual else expected
    output = WinogradKernel(weight, bias, input.shape).compute_output(input, residual, has_relu=has_residual)
    torch.testing.assert_close(output, expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: timm.models.ResNet(timm.models.resnet.BasicBlock, (2, 1, 1, 1), channels=(64, 16, 16, 16)),
        lambda: timm.create_model("test_efficientnet"),
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5),
        create_transformers_resnet,
        create_vit,
    ],
    ids=["timm ResNet", "timm EfficientNet", "torchvision ShuffleNet", "transformers ResNet", "timm ViT"],
)
def test_library_model_is_optimized_and_keeps_its_outputs(create_module):
    module = create_module()
    network = open_optimized(module).network
    for images in (create_images(3), create_images(5)):
        expected = module(images)
        torch.testing.assert_close(network(images), getattr(expected, "logits", expected), rtol=1e-4, atol=1e-4)
    assert network.is_verified
    assert network.optimized is not None


def test_resnet_block_runs_no_separate_batch_norm_addition_or_relu():
    block = randomize_batch_norms(torchvision.models.resnet.Bottleneck(16, 4))
    features = torch.randn(2, 16, 8, 8)
    fuse_convolutions(block)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block(features)  # The first call folds the weights.
    assert {"aten::batch_norm", "aten::relu", "aten::relu_", "aten::add_"}.isdisjoint(
        event.name for event in profile.events()
    )


def read_residual_afterwards(network, features):
    return (network.first(features.sin()) + features) * features


def read_view_of_residual_afterwards(network, features):
    view = features[:, :1]
    return (network.first(features.sin()) + features) * view


def read_convolution_twice(network, features):
    convolved = network.first(features)
    return network.norm(convolved).relu() * convolved


@pytest.mark.parametrize(
    "body",
    [
        apply_residual_block,
        read_residual_afterwards,
        read_view_of_residual_afterwards,
        read_convolution_twice,
        lambda network, features: torch.add(network.first(features), network.second(features), alpha=2),
        lambda network, features: network.first(features) + 1,
        lambda network, features: network.batch_dependent_norm(network.first(features)),
        lambda network, features: F.conv2d(features, network.first.weight * 2),
        lambda network, features: F.conv2d(features, network.first.weight, padding="same"),
    ],
)
def test_fusion_preserves_the_computation(body):
    module = randomize_batch_norms(SmallNetwork(body))
    images = create_images()
    expected = module(images)
    assert fuse_convolutions(module)
    torch.testing.assert_close(module(images), expected)


def add_through_alias(network, features):
    alias = features
    features += network.first(features)  # torch.fx records an addition that is not in place.
    return alias


def select_layer_by_values(network, features):
    return network.first(features) if features.mean() > 0 else network.second(features)


@pytest.mark.parametrize(
    "body",
    [
        add_through_alias,
        select_layer_by_values,
        lambda network, features: network.batch_dependent_norm(features).relu(),
        lambda network, features: network.first(features) + features.mean((2, 3), keepdim=True),
    ],
)
def test_network_that_fails_verification_runs_as_the_original(body):
    classifier = open_optimized(SmallNetwork(body))
    for images in (create_images(), create_images() + 9, create_images() - 9):
        assert torch.equal(classifier.network(images), get_original_network(classifier)(images))
    assert classifier.network.optimized is None


def test_hook_sees_every_batch():
    module = SmallNetwork(apply_residual_block)
    batch_sizes = []
    module.first.register_forward_hook(lambda layer, inputs, output: batch_sizes.append(len(output)))
    classifier = open_optimized(module)
    batch_sizes.clear()
    classifier.network(create_images(3))
    classifier.network(create_images(5))
    assert batch_sizes == [3, 5]


@pytest.mark.parametrize("create_module", [lambda: SmallNetwork(apply_residual_block), create_vit])
def test_original_network_is_unchanged(create_module):
    classifier = open_model(randomize_batch_norms(create_module()), OPTIONS).classifier
    original, images = classifier.network, create_images()
    expected_outputs, expected_layers = original(images), repr(original)
    optimize_network(classifier)
    classifier.network(images)
    assert get_original_network(classifier) is original is not classifier.network
    assert torch.equal(original(images), expected_outputs)
    assert repr(original) == expected_layers


def test_vit_that_pools_its_patch_tokens_is_not_pruned():
    classifier = open_optimized(create_vit(global_pool="avg"))
    assert classifier.network is get_original_network(classifier)


def test_outputs_do_not_depend_on_the_batch():
    network = open_optimized(SmallNetwork(apply_residual_block)).network
    images = create_images(130)
    assert torch.equal(network(images)[-2:], network(images[-2:]))


def test_gradients_come_from_the_original_network():
    classifier = open_optimized(SmallNetwork(apply_residual_block))
    images = create_images().requires_grad_()
    classifier.network(images)
    with torch.enable_grad():
        networks = (classifier.network, get_original_network(classifier))
        gradients, expected = (torch.autograd.grad(network(images).sum(), images)[0] for network in networks)
    assert torch.equal(gradients, expected)


def test_autocast_runs_the_original_network():
    classifier = open_optimized(SmallNetwork(apply_residual_block))
    images = create_images()
    classifier.network(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(classifier.network(images), get_original_network(classifier)(images))


def test_copy_of_a_classifier_shares_its_packed_weights():
    classifier = open_optimized(SmallNetwork(apply_residual_block))
    classifier.network(create_images())
    assert deepcopy(classifier).network is classifier.network


def test_zero_initialization_applies_to_parameters_but_not_to_buffers():
    with ZeroInitialization():
        layer = nn.Conv2d(3, 4, 3)
        buffer = torch.empty(9).normal_()
    assert not layer.weight.any()
    assert buffer.all()


def test_convolution_is_not_moved_behind_an_inplace_operation_on_its_input():
    module = SmallNetwork(lambda network, features: add_in_reverse(network.first(features), features.relu_().abs()))
    images = create_images()
    expected = module.eval()(images)
    fuse_convolutions(module)
    torch.testing.assert_close(module(images), expected, rtol=1e-4, atol=1e-4)


def add_in_reverse(first, second):
    return second + first


def test_fused_relu_does_not_hide_nan():
    network = open_optimized(SmallNetwork(apply_residual_block)).network
    network(create_images())
    assert network(create_images() * torch.nan).isnan().all()
