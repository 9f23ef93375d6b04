"""Auditing a timm, torchvision or transformers model gives the same predictions as that library's own preprocessing.

The weights are small and random, so nothing is downloaded. test_pretrained.py has the published ones.
"""

import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

import shuffletruffle
from shuffletruffle.errors import UserError
from tests.support import create_noise_images

CLASSES = ["zebra", "sea_lion", "ant"]
TRANSFORMER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT_CONFIG = TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 8, "initializer_range": 0.5}
SQUARE_SIZE = {"height": 32, "width": 32}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for index, pixels in enumerate(create_noise_images(6, size=12).data):
        (root / CLASSES[index % 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((45 + 7 * index, 57)).save(root / CLASSES[index % 3] / f"{index}.jpg")
    return root


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def assert_same_predictions(image_directory, tmp_path):
    """Compares an audit of `model` with `compute_logits`, which takes PIL images and has the outputs `classes`."""

    def compare_audit(model, compute_logits, classes, **options):
        table = shuffletruffle.audit(model, image_directory, [], **options)
        files = sorted(image_directory.glob("*/*"))
        with torch.no_grad():
            logits = compute_logits([Image.open(file) for file in files])
        labels = torch.tensor([classes.index(file.parent.name) for file in files])
        assert table.loss[0] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=2e-5)
        assert table.accuracy[0] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())

    return compare_audit


def compose_with_transform(module, transform):
    return lambda images: module.eval()(torch.stack(list(map(transform, images))))


def compose_with_timm_transform(module, **overrides):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module) | overrides)
    return compose_with_transform(module, transform)


def compose_with_processor(model, processor):
    return lambda images: model.eval()(**processor(images=images, return_tensors="pt")).logits


def save_pretrained(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return f"hf:{directory}"


def create_vit():
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**VIT_CONFIG, id2label=dict(enumerate(CLASSES)))
    )
    return model, transformers.ViTImageProcessor(size=SQUARE_SIZE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {"size": SQUARE_SIZE}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 37}, "crop_size": SQUARE_SIZE}),
        ("DeiTImageProcessor", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE_SIZE}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": SQUARE_SIZE}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 36}, "crop_size": SQUARE_SIZE}),
        ("EfficientNetImageProcessor", {"size": SQUARE_SIZE, "resample": 0}),
    ],
)
def test_transformers_model_predicts_as_with_its_processor(assert_same_predictions, tmp_path, name, options):
    model, _ = create_vit()
    processor = getattr(transformers, name)(**options)
    assert_same_predictions(
        save_pretrained(tmp_path, model, processor), compose_with_processor(model, processor), CLASSES
    )


def test_transformers_module_finds_its_processor(assert_same_predictions, tmp_path):
    model, processor = create_vit()
    save_pretrained(tmp_path, model, processor)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_same_predictions(loaded, compose_with_processor(model, processor), CLASSES)


def test_transformers_checkpoint_adds_a_head(assert_same_predictions, tmp_path):
    model, processor = create_vit()
    name = save_pretrained(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VIT_CONFIG)), processor)
    torch.save({f"module.{key}": value for key, value in model.state_dict().items()}, tmp_path / "tuned.pt")
    assert_same_predictions(
        name, compose_with_processor(model, processor), sorted(CLASSES), checkpoint=tmp_path / "tuned.pt"
    )


def test_transformers_model_with_missing_weights_is_rejected(image_directory, tmp_path):
    name = save_pretrained(tmp_path, *create_vit())
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    headless_state = {key: tensor for key, tensor in state.items() if "classifier" not in key}
    safetensors.torch.save_file(headless_state, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"do not match the model at classifier\.bias"):
        shuffletruffle.audit(name, image_directory)


def test_remote_code_never_runs(image_directory, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="never run"):
        shuffletruffle.audit(f"hf:{tmp_path}", image_directory, trust=True)
    assert not (tmp_path / "ran").exists()


def test_clip_is_scored_zero_shot(assert_same_predictions, tmp_path):
    words = ["<start>", "<unknown>", "a", "<end>", "photo", "of", ".", "zebra", "sea", "lion", "ant"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<start> $A <end>", None, [("<start>", 0), ("<end>", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<end>")
    text = TRANSFORMER_CONFIG | {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 3}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=VIT_CONFIG, projection_dim=8)
    ).eval()
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE_SIZE)
    tokens = tokenizer(
        [f"a photo of a {name}." for name in ("zebra", "sea lion", "ant")], padding=True, return_tensors="pt"
    )

    def compute_logits(images):
        return model(**tokens, **processor(images=images, return_tensors="pt")).logits_per_image

    assert_same_predictions(save_pretrained(tmp_path, model, processor, tokenizer), compute_logits, CLASSES)


def test_feature_extractors_are_recognized(image_directory, tmp_path):
    dino = save_pretrained(tmp_path, transformers.Dinov2Model(transformers.Dinov2Config(**VIT_CONFIG)), create_vit()[1])
    headless = torchvision.models.shufflenet_v2_x0_5()
    headless.fc = nn.Identity()
    headless.size = 32
    headless.mean, headless.std = 0, 1
    projection = timm.create_model("vit_base_patch32_clip_224.openai", depth=1, embed_dim=24)
    table = shuffletruffle.audit(
        [dino, timm.create_model("test_resnet", num_classes=0), headless, projection], image_directory, ["g2"]
    )
    assert table[["accuracy", "changed"]].isna().all(axis=None)
    assert table.embedding_shift.notna().all()


def test_torchvision_model_uses_the_transform_of_its_weights(assert_same_predictions, tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    module = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(module.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    classes = [name.replace(" ", "_") for name in weights.meta["categories"]]
    assert_same_predictions("torchvision:squeezenet1_1", compose_with_transform(module, weights.transforms()), classes)


@pytest.mark.parametrize("name", ["tuned.pt", "tuned.safetensors"])
def test_torchvision_checkpoint_may_have_a_new_head(assert_same_predictions, tmp_path, name):
    module = torchvision.models.squeezenet1_1(num_classes=3).eval()
    if name.endswith(".pt"):
        torch.save({"epoch": 3, "state_dict": nn.DataParallel(module).state_dict()}, tmp_path / name)
    else:
        safetensors.torch.save_file(module.state_dict(), tmp_path / name)
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms(crop_size=56, resize_size=64)
    assert_same_predictions(
        "torchvision:squeezenet1_1",
        compose_with_transform(module, transform),
        sorted(CLASSES),
        checkpoint=tmp_path / name,
        size=56,
    )


def test_timm_name_takes_a_checkpoint_and_a_size(assert_same_predictions, tmp_path):
    module = timm.create_model("test_vit", num_classes=3, img_size=64)
    torch.save({"model": module.state_dict(), "model_ema": {"weight": torch.ones(1)}}, tmp_path / "last.pt")
    options = {"checkpoint": tmp_path / "last.pt", "checkpoint_key": "model", "size": (64, 64)}
    assert_same_predictions(
        "timm:test_vit", compose_with_timm_transform(module, input_size=(3, 64, 64)), sorted(CLASSES), **options
    )


def test_checkpoint_with_several_state_dicts_needs_a_key(image_directory, tmp_path):
    torch.save({"model": {"weight": torch.ones(1)}, "model_ema": {"weight": torch.ones(1)}}, tmp_path / "last.pt")
    with pytest.raises(UserError, match=r"model, model_ema.*--checkpoint-key"):
        shuffletruffle.audit("timm:test_vit", image_directory, checkpoint=tmp_path / "last.pt")


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_timm_module_with_a_replaced_head_has_no_class_names(assert_same_predictions, name):
    module = timm.create_model(name)
    owner = next(layer for layer in module.modules() if module.get_classifier() in layer.children())
    attribute = next(key for key, layer in owner.named_children() if layer is module.get_classifier())
    setattr(owner, attribute, nn.Linear(module.get_classifier().in_features, 3))
    assert_same_predictions(module, compose_with_timm_transform(module), sorted(CLASSES))


def test_checkpoint_with_training_metadata_adds_a_head_to_a_backbone(assert_same_predictions, tmp_path):
    module = timm.create_model("mobilenetv4_conv_small_035", num_classes=3)
    state = {f"model.{name}": tensor for name, tensor in module.state_dict().items()}
    metadata = {"args": argparse.Namespace(lr=0.1), "metric": np.float64(1)}
    torch.save({"state_dict": state | {"criterion.weight": torch.ones(3)}} | metadata, tmp_path / "last.pt")
    timm.models._hub.save_for_hf(
        timm.create_model("mobilenetv4_conv_small_035", num_classes=0), tmp_path, safe_serialization=True
    )
    assert_same_predictions(
        f"timm:local-dir:{tmp_path}",
        compose_with_timm_transform(module),
        sorted(CLASSES),
        checkpoint=tmp_path / "last.pt",
    )


def test_timm_repository_supplies_its_label_names(assert_same_predictions, tmp_path):
    module = timm.create_model("test_resnet", num_classes=3)
    timm.models._hub.save_for_hf(module, tmp_path, {"label_names": dict(enumerate(CLASSES))}, safe_serialization=True)
    assert_same_predictions(f"timm:local-dir:{tmp_path}", compose_with_timm_transform(module), CLASSES)


def test_pickled_module_is_rejected_as_a_checkpoint(image_directory, tmp_path):
    torch.save(timm.create_model("test_resnet"), tmp_path / "module.pt")
    with pytest.raises(UserError, match="never run"):
        shuffletruffle.audit("timm:test_resnet", image_directory, checkpoint=tmp_path / "module.pt")


def test_checkpoint_with_a_missing_weight_is_rejected(image_directory, tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    del state[next(iter(state))]
    torch.save(state, tmp_path / "incomplete.pt")
    with pytest.raises(UserError, match="Missing key"):
        shuffletruffle.audit("timm:test_resnet", image_directory, checkpoint=tmp_path / "incomplete.pt")


@pytest.mark.parametrize("normalizes_itself", [False, True])
def test_mean_and_std_tensors_are_applied_once(normalizes_itself):
    class Model(nn.Linear):
        size = 8

        def forward(self, images):
            return super().forward(((images - self.mean) / self.std if normalizes_itself else images).flatten(1))

    model = Model(3 * 8 * 8, 10)
    images = create_noise_images(20, size=8)
    model.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))
    model.register_buffer("std", torch.full((3, 1, 1), 0.2))
    normalized = (torch.from_numpy(images.data).permute(0, 3, 1, 2) / 255 - model.mean) / model.std
    expected = nn.functional.cross_entropy(nn.Linear.forward(model, normalized.flatten(1)), torch.tensor(images.labels))
    assert shuffletruffle.audit(model, (images.data, images.labels), []).loss[0] == pytest.approx(expected.item(), 1e-5)


def test_options_apply_to_a_user_module_but_not_to_a_library_model_in_the_same_audit(image_directory, tmp_path):
    models = {"custom": nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), "vit": save_pretrained(tmp_path, *create_vit())}
    decisions = shuffletruffle.audit(models, image_directory, [], size=8, mean=0, std=1).attrs["decisions"]["models"]
    assert [(model["size"], model["std"][0]) for model in decisions.values()] == [(8, 1), (32, 0.5)]


@pytest.mark.parametrize("create_model", [torchvision.models.squeezenet1_1, lambda: create_vit()[0]])
def test_module_without_preprocessing_is_rejected(image_directory, create_model):
    with pytest.raises(UserError, match="`--size` and `--mean` and `--std`"):
        shuffletruffle.audit(create_model(), image_directory)


@pytest.mark.parametrize("name", ["resnet50", "timm:resnet51x", "torchvision:resnet51", "onnx:a", 3])
def test_unknown_model_lists_the_accepted_forms(image_directory, name):
    with pytest.raises(UserError, match=r"timm:NAME.*torchvision:NAME.*hf:.*file\.py:function"):
        shuffletruffle.audit(name, image_directory)
