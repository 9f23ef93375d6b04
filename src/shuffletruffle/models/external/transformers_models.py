"""Loading transformers' image classifiers, feature extractors and CLIP-style models, without running remote code."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shuffletruffle.errors import UserError, import_extra
from shuffletruffle.models.external.checkpoints import StateDict, read_checkpoint, strip_prefixes
from shuffletruffle.models.external.config import ModelConfig, ModelOptions, parse_classes
from shuffletruffle.models.external.image_processors import reproduce_processor
from shuffletruffle.models.external.imagenet import get_readable_name
from shuffletruffle.models.kinds.wrapped import Wrapped
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import require

DEFAULT_PROMPT = "a photo of a {}."
PROMPTS_PER_BATCH = 64
# Model types whose embedding is the class token. Their pooler is a dense layer that few checkpoints have trained.
CLASS_TOKEN_MODELS = ("vit", "deit", "vit_msn")


class ImageModel(nn.Module):
    """Maps normalized (B, 3, H, W) RGB images to the logits of `model` or, if it has no head, to its embeddings."""

    def __init__(self, model: Any, *, is_bgr: bool) -> None:
        super().__init__()
        self.model = model
        self.is_bgr = is_bgr

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.is_bgr else images
        if is_dual_encoder(self.model):
            return F.normalize(self.model.get_image_features(pixel_values=images).pooler_output, dim=1)
        output = self.model(pixel_values=images, return_dict=True)
        if "logits" in output:
            return output.logits
        if self.model.config.model_type in CLASS_TOKEN_MODELS:
            return output.last_hidden_state[:, 0]
        if self.model.config.model_type == "ijepa":  # It has no class token.
            return output.last_hidden_state.mean(1)
        embeddings = output.get("image_embeds", output.get("pooler_output"))
        require(embeddings is not None, "it has no pooled output. Pool it in a module of your own, as file.py:function")
        return embeddings.flatten(1)


def is_dual_encoder(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("get_image_features", "get_text_features", "logit_scale"))


def is_classifier(architecture: str) -> bool:
    return "ForImageClassification" in architecture


def load_transformers_model(name: str, options: ModelOptions, data_classes: list[str]) -> tuple[Network, ModelConfig]:
    """Load `name`, a Hub repository or a directory, with any checkpoint in `options`.

    The result, and the use of `data_classes`, are those of `wrap_transformers_model`.
    """
    transformers = import_extra("transformers", "hf")
    state = read_checkpoint(options.checkpoint, options.checkpoint_key) if options.checkpoint else None
    with suppress_warnings():
        try:
            model, mismatched_keys = create_model(transformers, name, state)
        except Exception as error:  # The Hub and each architecture have their own exceptions.
            if "trust_remote_code" in str(error):
                raise UserError(f"hf:{name} needs code from its repository, which is never run") from error
            raise ValueError(f"transformers cannot load it: {str(error).splitlines()[0]}") from error
    if mismatched_keys:
        weights_source = options.checkpoint or name
        raise UserError(f"the weights of {weights_source} do not match the model at {min(mismatched_keys)}")
    return wrap_transformers_model(model, options, data_classes)


def create_model(transformers: Any, name: str, state: StateDict | None) -> tuple[Any, set[str]]:
    """Return the model `name`, with the weights `state` if given, and its missing keys or those extra in `state`."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    require(config.model_type != "timm_wrapper", f"it is a timm model. Use timm:hf-hub:{name}")
    architecture = (config.architectures or [""])[0]
    if state:
        state = strip_prefixes(state)
        head_biases = [state[key] for key in state if key.startswith("classifier.") and key.endswith("bias")]
        if head_biases:
            config.num_labels = len(head_biases[-1])  # A different count resets the class names.
            architecture = architecture if is_classifier(architecture) else "ForImageClassification"
    auto_class = transformers.AutoModelForImageClassification if is_classifier(architecture) else transformers.AutoModel
    model_class = getattr(transformers, architecture) if architecture.endswith("WithProjection") else auto_class
    if state:
        with torch.device("meta"):  # An auto class does not accept `state_dict`, so find the concrete class.
            model_class = type(model_class.from_config(config, trust_remote_code=False))
    source_args: dict[str, Any] = {"state_dict": state} if state else {"trust_remote_code": False}
    model, loading_info = model_class.from_pretrained(
        None if state else name,
        config=config,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        **source_args,
    )
    model.config.name_or_path = name
    mismatched_keys = set(loading_info["missing_keys"])
    if state:
        mismatched_keys.update(loading_info["unexpected_keys"])
    if config.model_type in CLASS_TOKEN_MODELS:
        mismatched_keys = {key for key in mismatched_keys if "pooler." not in key}
    return model, mismatched_keys


def wrap_transformers_model(model: Any, options: ModelOptions, data_classes: list[str]) -> tuple[Network, ModelConfig]:
    """Return the network and configuration of a loaded `model`.

    A CLIP-style model gets a zero-shot head for the classes in `options`, by default for `data_classes`.
    """
    config, is_bgr = read_processor_config(model.config.name_or_path)
    zero_shot_classes = data_classes if options.classes is None else parse_classes(options.classes)
    module: nn.Module = ImageModel(model.eval(), is_bgr=is_bgr)
    if any(is_classifier(base.__name__) for base in type(model).__mro__):
        classes = parse_classes(model.config.id2label)
        is_unnamed = classes == [f"LABEL_{index}" for index in range(len(classes))]
        config = replace(config, classes=[] if is_unnamed else classes, outputs="logits")
    elif is_dual_encoder(model) and zero_shot_classes and options.outputs != "embeddings":
        prompts = create_prompts(zero_shot_classes, options.prompt or DEFAULT_PROMPT)
        module = nn.Sequential(module, create_zero_shot_head(model, prompts))
        config = replace(config, classes=zero_shot_classes, outputs="logits", prompts=prompts)
    return Wrapped.wrap_module(module), config


def read_processor_config(name: str) -> tuple[ModelConfig, bool]:
    """Return the preprocessing of the image processor of `name`, and whether it produces BGR."""
    import transformers

    processor = None
    with suppress(OSError, ValueError), suppress_warnings():
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    preprocessing = reproduce_processor(processor) if processor else None
    if preprocessing is None:  # The user's options must then specify it.
        return ModelConfig("none", outputs="embeddings"), False
    framing, mean, std, is_bgr = preprocessing
    return ModelConfig(f"its {type(processor).__name__}", framing.model_dump(), mean, std, outputs="embeddings"), is_bgr


def create_prompts(classes: list[str], template: str) -> list[str]:
    if "{}" not in template:
        raise UserError(f"`--prompt` {template!r} must contain {{}} for the class name, as in {DEFAULT_PROMPT!r}")
    if numeric_name := next(filter(str.isdecimal, classes), None):
        raise UserError(f"zero-shot scoring needs class names, not numbers such as {numeric_name}. Pass `--classes`")
    return [template.replace("{}", get_readable_name(name)) for name in classes]


@torch.no_grad()
def create_zero_shot_head(model: Any, prompts: list[str]) -> nn.Linear:
    """Return a layer from image embeddings to the logits of `model` for `prompts`, up to an additive constant."""
    from transformers import AutoTokenizer

    try:
        with suppress_warnings():
            tokenizer = AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"cannot load the tokenizer of {model.config.name_or_path}: {str(error).strip()}") from error
    # SigLIP pools the last token, so it needs the padding that it was trained with.
    padding = "max_length" if model.config.model_type.startswith("siglip") else "longest"
    max_length = model.config.get_text_config().max_position_embeddings
    batches = []
    for start in range(0, len(prompts), PROMPTS_PER_BATCH):
        batch = prompts[start : start + PROMPTS_PER_BATCH]
        tokens = tokenizer(batch, padding=padding, truncation=True, max_length=max_length, return_tensors="pt")
        batches.append(model.get_text_features(**tokens.to(model.device)).pooler_output)
    embeddings = F.normalize(torch.cat(batches), dim=1)
    head = nn.Linear(embeddings.shape[1], len(prompts), bias=False, device=embeddings.device)
    head.weight.copy_(model.logit_scale.exp() * embeddings)
    return head


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide transformers' warnings during the block, since its loading report repeats what is checked here."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
