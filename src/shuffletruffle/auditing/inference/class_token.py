"""Skipping the work on patch tokens at the end of a ViT that pools its class token."""

from typing import Any

from torch import Tensor, nn


class ClassTokenSelector(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, :1]


def prune_last_block(module: Any) -> bool:
    """Restrict the last block of `module` to the class token, in place. Return False if it is not such a timm ViT."""
    if get_class_path(module) != "timm.models.vision_transformer.VisionTransformer" or module.global_pool != "token":
        return False
    block = module.blocks[-1]
    if get_class_path(block) != "timm.models.vision_transformer.Block" or not hasattr(block.attn, "proj"):
        return False
    # The residual additions broadcast the class token's update to the patch tokens, which nothing reads afterwards.
    block.attn.proj = nn.Sequential(ClassTokenSelector(), block.attn.proj)
    block.norm2 = nn.Sequential(ClassTokenSelector(), block.norm2)
    return True


def get_class_path(module: nn.Module) -> str:
    """Return the qualified name of the class of `module`. Unlike `isinstance`, it does not need timm's slow import."""
    return f"{type(module).__module__}.{type(module).__name__}"
