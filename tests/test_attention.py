"""Attention maps, against explicit softmaxes and transformers' `output_attentions`."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from shuffletruffle.analysis.attention import compute_attention
from shuffletruffle.analysis.attention_figure import draw_attention_pairs
from shuffletruffle.data.patches import shuffle_patches
from shuffletruffle.errors import UserError
from shuffletruffle.foodvision.attention import class_token_attention
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.models.opening import open_model
from shuffletruffle.models.transformer import SelfAttention
from tests.support import INPUTS, create_noise_images, get_training_config

IMAGES = create_noise_images(3).data
PIXELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
ENCODER = {"width": 16, "depth": 2, "heads": 2, "mlp_width": 16, "attention_dropout": 0.5}
VIT = {"kind": "vit", "token_size": 4, **ENCODER}
COMPACT = {"kind": "compact_transformer", "channels": [4, 4], **ENCODER}
SET = {"kind": "set_transformer", "channels": 4, **ENCODER}
TIMM_ARGS = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
HF_ARGS = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def set_random_weights(module):
    """Default initializations give almost uniform attention, which would hide a misplaced weight."""
    torch.manual_seed(0)
    for weight in module.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.3)
    return module.eval()


def build_model(network, **settings):
    return set_random_weights(Classifier(Blueprint(inputs=INPUTS, network=network, **settings)))


def wrap_module(module):
    return open_model(module, ModelOptions(size=32, mean=0, std=1, outputs="embeddings")).classifier


def create_timm_vit(name="vit_tiny_patch16_224", **args):
    return set_random_weights(timm.create_model(name, img_size=32, **TIMM_ARGS | args))


@torch.no_grad()
def capture_output(layer, module, inputs):
    """Return the output of `layer` when `module` runs on `inputs`."""
    outputs = []
    with layer.register_forward_hook(lambda _layer, _args, output: outputs.append(output)):
        module(inputs)
    return outputs[0]


def compute_softmax_weights(qkv):
    """Return the mean weights of two heads as [batch, queries, keys], from `qkv` of [batch, tokens, 3 * 16]."""
    query, key, _ = qkv.unflatten(2, (3, 2, 8)).unbind(2)
    return (torch.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5).softmax(-1).mean(1)


def compute_own_weights(model):
    layer = [layer for layer in model.network.modules() if isinstance(layer, SelfAttention)][-1]
    return compute_softmax_weights(capture_output(layer.qkv, model, PIXELS))


def assert_maps_equal(maps, expected):
    expected = np.asarray(expected).reshape(len(IMAGES), *maps.shape[1:])
    assert expected.std() > 1e-4
    np.testing.assert_allclose(maps, expected, rtol=1e-3, atol=1e-6)


def find_source_positions(model, arranged_maps):
    """Return `arranged_maps` at pixel resolution, with each patch moved to its position in `IMAGES`."""
    size = model.patch_size
    scale = 32 // arranged_maps.shape[-1]
    pixel_maps = np.kron(arranged_maps, np.ones((scale, scale))) / scale**2
    arranged_images = model.arrange_patches(PIXELS).permute(0, 2, 3, 1).numpy()
    windows = [np.s_[top : top + size, left : left + size] for top in range(0, 32, size) for left in range(0, 32, size)]
    restored_maps = np.zeros_like(pixel_maps)
    for image, arranged, pixel_map, restored in zip(IMAGES, arranged_images, pixel_maps, restored_maps, strict=True):
        for window in windows:
            (match,) = [candidate for candidate in windows if np.array_equal(arranged[candidate], image[window])]
            restored[window] = pixel_map[match]
    return restored_maps


def compute_cell_sums(pixel_maps, grid_size):
    return pixel_maps.reshape(len(IMAGES), grid_size, 32 // grid_size, grid_size, -1).sum((2, 4))


def test_a_vit_gives_the_attention_of_its_class_token():
    model = build_model(VIT)
    assert_maps_equal(compute_attention(model, IMAGES), compute_own_weights(model)[:, 0, 1:])


def test_a_compact_transformer_gives_the_mean_over_queries():
    model = build_model(COMPACT)
    assert_maps_equal(compute_attention(model, IMAGES), compute_own_weights(model).mean(1))


@pytest.mark.parametrize("patch_size", [8, 16])
def test_the_weights_of_a_set_transformer_lie_over_their_patches(patch_size):
    model = build_model(SET, patch_size=patch_size)
    grid_size = 32 // patch_size
    expected = find_source_positions(model, compute_own_weights(model).mean(1).view(-1, grid_size, grid_size))
    assert_maps_equal(compute_attention(model, IMAGES), compute_cell_sums(expected, grid_size))


@pytest.mark.parametrize("network", [VIT, COMPACT])
def test_the_maps_of_a_per_patch_transformer_are_tiled_and_averaged(network):
    model = build_model(network, patch_size=16)
    weights = compute_own_weights(model)
    patch_maps = (weights[:, 0, 1:] if network is VIT else weights.mean(1)).view(-1, 2, 2, 4, 4)
    expected = find_source_positions(model, patch_maps.transpose(2, 3).reshape(-1, 8, 8) / 4)
    assert_maps_equal(compute_attention(model, IMAGES), compute_cell_sums(expected, 8))


@pytest.mark.parametrize(("token_size", "grid_size"), [(4, 8), (16, 4)])
def test_the_permutation_of_a_jigsaw_solver_is_inverted(token_size, grid_size):
    solver = get_training_config("tuned_n_attention").model.solver
    model = build_model(VIT | {"token_size": token_size}, patch_size=8, solver=solver)
    arranged_maps = compute_own_weights(model)[:, 0, 1:].unflatten(1, (32 // token_size, -1))
    expected = find_source_positions(model, arranged_maps)
    assert_maps_equal(compute_attention(model, IMAGES), compute_cell_sums(expected, grid_size))


def test_the_map_of_an_invariant_model_moves_with_the_patches_even_if_some_are_equal():
    model = build_model(SET, patch_size=8)
    images = IMAGES.copy()
    images[:, :8] = 0
    shuffled_images = shuffle_patches(torch.from_numpy(images).permute(0, 3, 1, 2), 8, seed=1).permute(0, 2, 3, 1)
    pixel_maps = torch.from_numpy(np.kron(compute_attention(model, images), np.ones((8, 8))))
    expected = shuffle_patches(pixel_maps[:, None], 8, seed=1)[:, 0, ::8, ::8]
    assert_maps_equal(compute_attention(model, shuffled_images.numpy()), expected)


@pytest.mark.parametrize("size", [None, 16, 112])
def test_kind_timm_gives_the_attention_of_its_class_token(size):
    model = build_model({"kind": "timm", "name": "vit_tiny_patch16_224", "size": size, "args": TIMM_ARGS})
    layer = [layer for name, layer in model.named_modules() if name.endswith("qkv")][-1]
    expected = compute_softmax_weights(capture_output(layer, model, PIXELS))[:, 0, 1:]
    assert_maps_equal(compute_attention(model, IMAGES), expected)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("args", "queries"),
    [
        ({"reg_tokens": 4}, np.s_[:1]),
        ({"name": "deit_tiny_distilled_patch16_224"}, np.s_[:1]),
        ({"global_pool": "avg"}, np.s_[-16:]),
        ({"global_pool": "avg", "class_token": False, "reg_tokens": 9}, np.s_[-16:]),
    ],
)
def test_a_timm_vit_gives_the_attention_of_the_queries_that_it_pools(args, queries, is_fused):
    module = create_timm_vit(**args)
    for block in module.blocks:
        block.attn.fused_attn = is_fused
    weights = compute_softmax_weights(capture_output(module.blocks[-1].attn.qkv, module, PIXELS / 255))
    assert_maps_equal(compute_attention(wrap_module(module), IMAGES), weights[:, queries, -16:].mean(1))


def test_a_torchvision_vit_gives_the_attention_of_its_class_token():
    module = set_random_weights(torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16))
    block = module.encoder.layers[-1]
    tokens = capture_output(block.ln_1, module, PIXELS / 255)
    qkv = tokens @ block.self_attention.in_proj_weight.detach().T + block.self_attention.in_proj_bias.detach()
    assert_maps_equal(compute_attention(wrap_module(module), IMAGES), compute_softmax_weights(qkv)[:, 0, 1:])


def create_transformers_model(class_name, directory):
    model_class = getattr(transformers, class_name)
    module = set_random_weights(model_class(model_class.config_class(**HF_ARGS)))
    module.config.name_or_path = str(directory)  # Keeps the search for an image processor local.
    return module


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "class_name",
    [
        "ViTForImageClassification",
        "DeiTForImageClassificationWithTeacher",
        "Dinov2ForImageClassification",
        "Dinov2WithRegistersModel",
        "CLIPVisionModelWithProjection",
    ],
)
def test_a_transformers_vit_matches_output_attentions(class_name, implementation, tmp_path):
    module = create_transformers_model(class_name, tmp_path)
    module.set_attn_implementation(implementation)
    maps = compute_attention(wrap_module(module), IMAGES)
    module.set_attn_implementation("eager")
    weights = module(pixel_values=PIXELS / 255, output_attentions=True).attentions[-1].detach()
    assert_maps_equal(maps, weights[:, :, 0, -16:].mean(1))


def test_siglip_gives_the_weights_of_its_pooling_query(tmp_path):
    module = create_transformers_model("SiglipVisionModel", tmp_path)
    (layer,) = [layer for layer in module.modules() if isinstance(layer, nn.MultiheadAttention)]
    _, weights = capture_output(layer, module, PIXELS / 255)
    assert_maps_equal(compute_attention(wrap_module(module), IMAGES), weights)


class TransformedInput(nn.Module):
    """Sums the outputs of a ViT over each of `transforms` of the input."""

    def __init__(self, *transforms):
        super().__init__()
        self.vit = create_timm_vit()
        self.transforms = transforms

    def forward(self, images):
        return sum(self.vit(transform(images)) for transform in self.transforms)


def reject_nans(images):
    assert not images.isnan().any()
    return images


UNSUPPORTED_MODULES = {
    "timm_swin": lambda: timm.models.SwinTransformer(
        32, 4, embed_dim=8, depths=(2, 2), num_heads=(1, 1), window_size=4
    ),
    "torchvision_swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 1], [4, 4]),
    "hiera": lambda: timm.models.Hiera((32, 32), embed_dim=8, stages=(1, 1, 2), q_pool=2, mask_unit_size=(4, 4)),
    "flip_averaging": lambda: TransformedInput(torch.clone, lambda images: images.flip(-1)),
    "transposition": lambda: TransformedInput(lambda images: images.mT),
    "crop": lambda: TransformedInput(lambda images: nn.functional.interpolate(images[..., 8:24, 8:24], 32)),
    "nan_check": lambda: TransformedInput(reject_nans),
    "callable": lambda: create_timm_vit().forward,
}


@pytest.mark.parametrize("name", UNSUPPORTED_MODULES)
def test_an_unsupported_model_has_no_map(name):
    assert compute_attention(wrap_module(UNSUPPORTED_MODULES[name]()), IMAGES) is None


def test_a_cnn_has_no_map_and_costs_one_forward_pass_of_one_image():
    model = build_model(get_training_config("plain_cnn").model.network)
    batch_sizes = []
    model.network.register_forward_hook(lambda _network, _args, output: batch_sizes.append(len(output)))
    assert compute_attention(model, IMAGES) is None
    assert batch_sizes == [1]


def test_a_model_in_training_mode_keeps_its_mode_and_state_and_applies_no_dropout():
    model = build_model(COMPACT)
    expected = compute_attention(model, IMAGES)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_maps_equal(compute_attention(model.train(), IMAGES), expected)
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_foodvision_gets_the_same_maps_as_a_contiguous_tensor():
    model = build_model(VIT)
    maps = class_token_attention(model, create_noise_images(3))
    assert maps.is_contiguous()  # As safetensors requires.
    assert_maps_equal(maps.numpy(), compute_own_weights(model)[:, 0, 1:])


def test_foodvision_rejects_a_model_without_attention():
    with pytest.raises(UserError, match="no global attention"):
        class_token_attention(build_model(get_training_config("plain_cnn").model.network), create_noise_images(1))


def test_each_row_of_the_figure_overlays_both_maps_on_one_scale():
    maps, shuffled_maps = np.random.default_rng(0).random((2, 3, 4, 4))
    shuffled_images = IMAGES[:, ::-1]
    figure = draw_attention_pairs(IMAGES, maps, shuffled_images, shuffled_maps, "8-pixel patches shuffled")
    assert figure.get_suptitle() == "8-pixel patches shuffled"
    original, overlay, shuffled, shuffled_overlay = (axes.images[-1] for axes in figure.axes[4:8])
    np.testing.assert_array_equal(original.get_array(), IMAGES[1])
    np.testing.assert_array_equal(shuffled.get_array(), shuffled_images[1])
    np.testing.assert_array_equal(overlay.get_array(), maps[1])
    np.testing.assert_array_equal(shuffled_overlay.get_array(), shuffled_maps[1])
    assert overlay.get_clim() == shuffled_overlay.get_clim()
    assert list(overlay.get_extent()) == list(original.get_extent())
