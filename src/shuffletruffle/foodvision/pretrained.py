"""Loading published ViT-B/16 weights into this library's ViT."""

__lazy_modules__ = ["timm", "torchvision"]  # Each takes seconds to import.

import re

import timm
import torchvision
from torch import Tensor, nn

from shuffletruffle.errors import UserError
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.kinds.vit import ViT
from shuffletruffle.params.inputs import Framing

VIT_B_16 = ViT(kind="vit", token_size=16, width=768, depth=12, heads=12, mlp_width=3072, dropout=0.1)
TIMM_NAME = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
# Patterns in the parameter names of timm and torchvision, and their replacements. They are applied in this order.
PARAMETER_RENAMES = {
    r"^(patch_embed\.proj|conv_proj)": "patches",
    r"^cls_token": "class_token",
    r"^(pos_embed|encoder\.pos_embedding)": "positions",
    r"^(blocks\.|encoder\.layers\.encoder_layer_)": "encoder.blocks.",
    r"^(norm|encoder\.ln)\.": "encoder.norm.",
    r"\.(norm1|ln_1)\.": ".attention_norm.",
    r"\.(norm2|ln_2)\.": ".mlp_norm.",
    r"\.(attn\.qkv\.|self_attention\.in_proj_)": ".attention.qkv.",
    r"\.(attn\.proj|self_attention\.out_proj)": ".attention.out",
    r"\.mlp\.fc1": ".mlp.0",
    r"\.mlp\.fc2": ".mlp.3",
}


def pretrained_classifier(weights: str, classes: list[str], framing: Framing | None = None) -> Classifier:
    """Return a frozen ViT-B/16 with `weights`, "timm" or "torchvision", and an untrained head for `classes`.

    `framing` overrides the resize and crop that the weights were published with.
    """
    model = Classifier(Blueprint(inputs=PREPROCESSING[weights].create_inputs(classes, framing), network=VIT_B_16))
    model.network.load_state_dict(convert_state_dict(load_published_model(weights).state_dict()))
    return model.eval().requires_grad_(False)


def load_published_model(weights: str) -> nn.Module:
    """Return the pretrained ViT-B/16 of the library `weights`, "timm" or "torchvision"."""
    try:
        if weights == "timm":
            return timm.create_model(TIMM_NAME, pretrained=True)
        return torchvision.models.vit_b_16(weights=torchvision.models.ViT_B_16_Weights.IMAGENET1K_V1)
    except Exception as error:  # Each library raises different exceptions for a failed download.
        raise UserError(
            f"cannot load {weights}'s ViT-B/16 weights, which are downloaded on first use: {error}"
        ) from error


def convert_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict`, from timm or torchvision, with this library's parameter names and without the head."""
    converted = {}
    for name, tensor in state_dict.items():
        for pattern, replacement in PARAMETER_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith("head"):
            converted[name] = tensor
    # From a convolution, width × 3 × 16 × 16, to a linear layer on flattened channels-last patches.
    converted["patches.weight"] = converted["patches.weight"].permute(0, 2, 3, 1).flatten(1)
    return converted
