"""The training baseline: stock torch layers, per-image PIL transforms, a DataLoader and an eager loop."""

from contextlib import nullcontext
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from shuffletruffle.data.images import Images
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.layers import Dropout, GlobalAvgPool, PerPatch
from shuffletruffle.models.network import Network
from shuffletruffle.models.transformer import NORM_EPSILON, Encoder, Transformer
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.recipe import Recipe

# From each submodule of nn.TransformerEncoderLayer to its counterpart in the library's transformer block.
SUBMODULE_NAMES = {
    "self_attn": "attention",
    "linear1": "mlp.0",
    "linear2": "mlp.3",
    "norm1": "attention_norm",
    "norm2": "mlp_norm",
}


class StockEncoder(nn.Sequential):
    """The library's `Encoder`, with its weights copied into nn.TransformerEncoderLayer modules."""

    def __init__(self, encoder: Encoder, settings: Transformer) -> None:
        sizes = settings.width, settings.heads, settings.mlp_width
        layers = [
            nn.TransformerEncoderLayer(
                *sizes, settings.dropout, "gelu", NORM_EPSILON, batch_first=True, norm_first=True
            )
            for _ in encoder.blocks
        ]
        for layer, block in zip(layers, encoder.blocks, strict=True):
            for stock_name, library_name in SUBMODULE_NAMES.items():
                targets = layer.get_submodule(stock_name).parameters()
                sources = block.get_submodule(library_name).parameters()
                for target, source in zip(targets, sources, strict=True):
                    target.data.copy_(source)
        super().__init__(nn.Dropout(settings.dropout), *layers, encoder.norm)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """`query_count` is ignored, because stock layers always compute every token."""
        return super().forward(tokens)


def build_stock_model(model: Classifier) -> nn.Module:
    """Return a copy of `model` in torch's own layers and contiguous memory format. It takes normalized floats."""
    stock_model = nn.Sequential(deepcopy(model.network), deepcopy(model.head))
    replace_with_stock_layers(stock_model, model.blueprint.network)
    return stock_model.to(model.mean.device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def replace_with_stock_layers(parent: nn.Module, settings: Network) -> None:
    for name, child in parent.named_children():
        if isinstance(child, Encoder) and isinstance(settings, Transformer):
            setattr(parent, name, StockEncoder(child, settings))
        elif isinstance(child, WinogradConv2d):
            child.max_input_size = 0  # Disables Winograd at every feature map size.
        elif isinstance(child, Dropout):
            setattr(parent, name, nn.Dropout(child.p))
        elif isinstance(child, GlobalAvgPool):
            setattr(parent, name, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
        else:
            if isinstance(child, PerPatch):
                child.network.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            replace_with_stock_layers(child, settings)


class PilDataset(Dataset[tuple[Tensor, int]]):
    """Applies `image_transforms` to one PIL image at a time, as torchvision's data sets do."""

    def __init__(self, images: Images, image_transforms: list[object]) -> None:
        self.images = images
        self.transform = transforms.Compose(image_transforms)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images.data[index])), int(self.images.labels[index])


class BaselineSettings(NamedTuple):
    worker_count: int  # Of each DataLoader.
    dtype: torch.dtype  # Any other than float32 enables autocast.


class ConventionalTrainer:
    """Trains a stock copy of `model` with the batch size, augmentation and loss of `recipe`."""

    def __init__(
        self, model: Classifier, recipe: Recipe, train: Images, validation: Images, settings: BaselineSettings
    ) -> None:
        self.model = build_stock_model(model)
        self.recipe = recipe
        self.settings = settings
        self.device = model.mean.device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), recipe.lr, weight_decay=recipe.weight_decay)
        self.scaler = torch.GradScaler(self.device.type, enabled=settings.dtype == torch.float16)

        inputs = model.blueprint.inputs
        normalization = [transforms.ToTensor(), transforms.Normalize(inputs.mean, inputs.std)]
        augment = recipe.augment
        augmentation = [
            transforms.RandomCrop(model.image_size, augment.crop_padding),
            transforms.RandomHorizontalFlip(),
        ]
        if augment.randaugment_ops:
            augmentation.append(transforms.RandAugment(augment.randaugment_ops, augment.magnitude))
        self.train_loader = self.create_loader(PilDataset(train, augmentation + normalization), shuffle=True)
        self.validation_loader = self.create_loader(PilDataset(validation, normalization), shuffle=False)

    def create_loader(self, dataset: PilDataset, *, shuffle: bool) -> DataLoader[tuple[Tensor, int]]:
        return DataLoader(
            dataset,
            self.recipe.batch_size,
            shuffle=shuffle,
            num_workers=self.settings.worker_count,
            persistent_workers=self.settings.worker_count > 0,
            pin_memory=self.device.type == "cuda",
        )

    def compute_logits(self, images: Tensor) -> Tensor:
        dtype = self.settings.dtype
        with nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype):
            return self.model(images.to(self.device, non_blocking=True)).float()

    def run_epoch(self) -> int:
        """Train for one epoch, and return the number of correct predictions on the validation images."""
        self.model.train()
        for images, labels in self.train_loader:
            labels = labels.to(self.device, non_blocking=True)
            loss = F.cross_entropy(self.compute_logits(images), labels, label_smoothing=self.recipe.label_smoothing)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.model.eval()
        correct_count = 0
        with torch.no_grad():
            for images, labels in self.validation_loader:
                correct_count += int((self.compute_logits(images).argmax(1).cpu() == labels).sum())
        return correct_count
