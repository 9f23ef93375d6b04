"""The networks: architecture, permutation invariance and input handling."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.conventional import build_stock_model
from shuffletruffle.data.patches import as_tensors, cut, join_patches, shuffle_patches
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.kinds.vit import ViT
from shuffletruffle.models.layers import Dropout
from shuffletruffle.models.transformer import Block
from tests.references import build_reference_model
from tests.support import ALL_MODELS, INPUTS, create_noise_images, get_training_config

PARAMETER_COUNTS = {
    "plain_fc": 9_058_058,
    "d_fc": 3_027_210,
    "n_fc": 2_437_386,
    "plain_cnn": 2_194_186,
    "d_cnn": 129_802,
    "n_cnn": 129_802,
    "plain_attention": 16_887_306,
    "d_attention": 56_782_986,
    "n_attention": 17_557_258,
}
INVARIANT_MODELS = [name for name in ALL_MODELS if "plain" not in name]


def create_random_model(name, seed=0):
    blueprint = get_training_config(name).build(INPUTS).blueprint
    torch.manual_seed(seed)
    return Classifier(blueprint).eval().requires_grad_(False)


def create_noise_tensor(count, seed=0):
    return as_tensors(create_noise_images(count, seed))[0]


@pytest.mark.parametrize(("name", "count"), PARAMETER_COUNTS.items())
def test_parameter_count_matches_the_study(name, count):
    assert sum(parameter.numel() for parameter in get_training_config(name, "full").build(INPUTS).parameters()) == count


@pytest.mark.parametrize("name", INVARIANT_MODELS)
@given(
    seed=st.integers(0, 2**31), distinct_count=st.integers(1, 16), uniform_count=st.integers(0, 16), bf16=st.booleans()
)
def test_permutation_invariance_is_bit_exact(name, seed, distinct_count, uniform_count, bf16):
    model = create_random_model(name, seed)
    patches = cut(create_noise_tensor(5, seed), model.patch_size)
    patches[1:, :uniform_count] = patches[1:, :uniform_count, :1, :1].clone()
    patches[2:] = patches[2:, torch.arange(patches.shape[1]) % distinct_count]
    patches[4] = seed % 256
    images = join_patches(patches)
    with torch.autocast("cpu", enabled=bf16):
        for size in {16, model.patch_size}:
            shuffled = shuffle_patches(images, size, seed).contiguous()
            assert torch.equal(model(shuffled), model(images))
            assert torch.equal(model.embed(shuffled), model.embed(images))


@pytest.mark.parametrize("name", [name for name in INVARIANT_MODELS if not name.startswith("tuned")])
def test_study_networks_are_invariant_without_patch_sorting(name):
    """Sorting makes any network invariant. But training does not sort, so the architecture must be invariant too."""
    model = create_random_model(name)
    images = create_noise_tensor(4)
    assert torch.allclose(model.compute_logits(shuffle_patches(images, model.patch_size, 0)), model(images), atol=1e-5)


@pytest.mark.parametrize("name", [name for name in ALL_MODELS if "_n_" not in f"_{name}" and "p4" not in name])
@given(seed=st.integers(0, 2**31))
def test_model_is_not_invariant_to_permutations_of_smaller_patches(name, seed):
    model = create_random_model(name, seed)
    images = create_noise_tensor(8, seed)
    for size in (16, 8) if "plain" in name else (8,):
        assert (model.embed(shuffle_patches(images, size, seed)) - model.embed(images)).abs().max() > 1e-5


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_model_matches_its_reference_implementation(name):
    model = get_training_config(name, "full").build(INPUTS).requires_grad_(False)
    images = create_noise_tensor(4)
    model(images)  # Updates the BatchNorm statistics.
    normalized = (images / 255 - torch.tensor(INPUTS.mean).view(3, 1, 1)) / torch.tensor(INPUTS.std).view(3, 1, 1)
    expected = build_reference_model(name, model)(normalized)
    assert (expected[0] - expected[1]).abs().max() > 1e-4
    assert torch.allclose(model.eval()(images), expected, atol=1e-5)
    assert torch.allclose(build_stock_model(model).eval()(normalized), expected, atol=1e-5)  # The benchmark's baseline.


@pytest.mark.parametrize("name", ["tuned_plain_fc", "tuned_plain_cnn", "plain_attention", "plain_fc"])
def test_averaging_over_patches_makes_any_network_invariant(name):
    model = get_training_config(name, variant="n").build(INPUTS).eval()
    images = create_noise_tensor(4)
    assert torch.equal(model(shuffle_patches(images, 8, 0)), model(images))
    assert torch.allclose(model.compute_logits(shuffle_patches(images, 8, 0)), model(images), atol=1e-5)
    assert not torch.allclose(model.embed(shuffle_patches(images, 4, 0)), model.embed(images), atol=1e-5)


def test_tuned_fc_models_have_only_fully_connected_layers():
    layers = {layer for layer in create_random_model("tuned_n_fc").modules() if list(layer.parameters(recurse=False))}
    other_layers = [layer for layer in layers if not isinstance(layer, torch.nn.Linear | torch.nn.LayerNorm)]
    names = [name for layer in other_layers for name, _ in layer.named_parameters(recurse=False)]
    assert names == ["ways"]  # The jigsaw solver's bias for each edge direction.


def test_identical_patches_have_finite_gradients():
    model = get_training_config("n_fc").build(INPUTS).eval()
    model.compute_logits(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_zeroes_every_unit_at_its_rate_and_preserves_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(100_001, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


@pytest.mark.parametrize("name", ["plain_cnn", "n_cnn", "tuned_n_cnn"])
class TestInputFormats:
    def test_every_format_gives_the_same_logits_and_is_not_modified(self, name):
        model = create_random_model(name)
        images = create_noise_tensor(3)
        floats = (images / 255).requires_grad_()
        for inputs in (images.numpy(), create_noise_images(3).data, floats, images.double().numpy() / 255):
            original = inputs * 1  # Copies an array or a tensor.
            assert torch.allclose(model(inputs), model(images), atol=1e-5)
            assert (inputs == original).all()

    def test_float_images_receive_gradients(self, name):
        floats = (create_noise_tensor(3) / 255).requires_grad_()
        create_random_model(name)(floats).sum().backward()
        assert floats.grad.abs().sum() > 0

    def test_invariance_extends_to_float_images(self, name):
        model = create_random_model(name)
        floats = (create_noise_tensor(3) / 255).requires_grad_()
        assert torch.equal(model(shuffle_patches(floats, 8, 0)), model(floats)) == (name in INVARIANT_MODELS)


def test_compute_logits_does_not_modify_channels_last_floats():
    pixels = create_noise_tensor(2).float().contiguous(memory_format=torch.channels_last)
    original = pixels.clone()
    create_random_model("plain_cnn").compute_logits(pixels)
    assert torch.equal(pixels, original)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(1, 3, 16, 16), "expected uint8 images of N x 3 x 32 x 32"),
        (torch.zeros(1, 3, 32, 32, dtype=torch.int64), "expected uint8"),
        (torch.full((1, 3, 32, 32), 200.0), "floats from 0 to 1"),
        (torch.full((1, 3, 32, 32), -1.0), "not normalized"),
        (torch.full((1, 3, 32, 32), torch.nan), "floats from 0 to 1"),
    ],
)
def test_images_of_invalid_shape_dtype_or_range_are_rejected(images, message):
    with pytest.raises(ValueError, match=message):
        create_random_model("n_cnn")(images)


@pytest.fixture(scope="module")
def mirror_model():
    return get_training_config("tuned_n_cnn", mirror=True).build(INPUTS).eval()


def test_mirror_averages_the_logits_of_an_image_and_its_flip(mirror_model):
    model = get_training_config("tuned_n_cnn", mirror=False).build(INPUTS).eval()
    images = create_noise_tensor(4)
    arranged = model.arrange_patches(images)
    expected = (model.compute_logits(arranged) + model.compute_logits(arranged.flip(-1))) / 2
    assert torch.allclose(mirror_model(images), expected, atol=1e-6)
    assert not torch.allclose(mirror_model(images), model(images), atol=1e-6)


def test_mirror_preserves_invariance(mirror_model):
    images = create_noise_tensor(4)
    assert torch.equal(mirror_model(shuffle_patches(images, 8, 0)), mirror_model(images))


def test_mirror_does_not_change_the_classifier_training_config():
    without_mirror, with_mirror = (get_training_config("tuned_n_cnn", mirror=mirror) for mirror in (False, True))
    assert with_mirror.get_classifier_config() == without_mirror.get_classifier_config()


@pytest.mark.parametrize(("setting", "zeroes_outputs"), [("attention_dropout", False), ("dropout", True)])
def test_only_dropout_applies_after_the_attention_projection(setting, zeroes_outputs):
    block = Block(ViT(kind="vit", token_size=4, width=8, depth=1, heads=1, mlp_width=8, **{setting: 0.5}), 0).train()
    torch.nn.init.zeros_(block.mlp[3].weight)
    torch.nn.init.zeros_(block.mlp[3].bias)
    torch.nn.init.ones_(block.attention.out.bias)
    tokens = torch.randn(4, 16, 8)
    assert bool((block(tokens) == tokens).any()) == zeroes_outputs
