"""Independent implementations of the study's nine models, from their description and in torch's standard layers."""

from itertools import pairwise

import torch
from torch import nn


def extract_patches(images, size):
    """Return [batch · patches, 3, size, size]."""
    return images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


def build_dense_layers(*widths):
    layers = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.GELU()]
    return nn.Sequential(*layers)


def build_conv_layers():
    def build_block(in_channels, out_channels):
        return nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()

    return nn.Sequential(
        *build_block(3, 32), nn.MaxPool2d(2), *build_block(32, 64), nn.MaxPool2d(2), *build_block(64, 128)
    )


def build_encoder(width, depth, mlp_width):
    options = {"activation": "gelu", "layer_norm_eps": 1e-6, "batch_first": True, "norm_first": True}
    blocks = (nn.TransformerEncoderLayer(width, 8, mlp_width, **options) for _ in range(depth))
    return nn.Sequential(*blocks, nn.LayerNorm(width, 1e-6))


class FC(nn.Module):
    def __init__(self, patch_size):
        super().__init__()
        self.patch_size = patch_size
        self.patch_layers = build_dense_layers(3 * patch_size**2, 1024, 1024, 512) if patch_size else None
        self.image_layers = (
            build_dense_layers(1024, 512, 256) if patch_size else build_dense_layers(3072, 2048, 1024, 512, 256)
        )
        self.head = nn.Linear(256, 10)

    def forward(self, images):
        if not self.patch_size:
            return self.head(self.image_layers(images.flatten(1)))
        features = self.patch_layers(extract_patches(images, self.patch_size).flatten(1)).unflatten(
            0, (len(images), -1)
        )
        return self.head(self.image_layers(torch.cat([features.mean(1), (features.var(1) + 1e-6).sqrt()], 1)))


class CNN(nn.Module):
    def __init__(self, patch_size):
        super().__init__()
        self.patch_size = patch_size
        self.convolutions = build_conv_layers()
        self.fc_layers = nn.Sequential(nn.Linear(128 if patch_size else 8192, 256), nn.BatchNorm1d(256), nn.ReLU())
        self.head = nn.Linear(256, 10)

    def forward(self, images):
        if not self.patch_size:
            return self.head(self.fc_layers(self.convolutions(images).movedim(1, -1).flatten(1)))
        features = self.fc_layers(self.convolutions(extract_patches(images, self.patch_size)).mean((2, 3)))
        return self.head(features.unflatten(0, (len(images), -1)).mean(1))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.class_token = nn.Parameter(torch.empty(1, 1, 512))
        self.positions = nn.Parameter(torch.empty(1, 65, 512))
        self.projection = nn.Linear(48, 512)
        self.encoder = build_encoder(512, 8, 1024)
        self.head = nn.Linear(512, 10)

    def forward(self, images):
        tokens = self.projection(extract_patches(images, 4).movedim(1, -1).reshape(len(images), 64, 48))
        tokens = torch.cat([self.class_token.expand(len(images), 1, 512), tokens], 1) + self.positions
        return self.head(self.encoder(tokens)[:, 0])


class SetAttention(nn.Module):
    def __init__(self, patch_size, channels, width, depth, mlp_width):
        super().__init__()
        self.patch_size = patch_size
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, channels, 3, padding=1), nn.GELU(), nn.Conv2d(channels, channels, 3, padding=1), nn.GELU()
        )
        self.projection = nn.Linear(channels, width)
        self.encoder = build_encoder(width, depth, mlp_width)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.projection(self.convolutions(extract_patches(images, self.patch_size)).mean((2, 3)))
        return self.head(self.encoder(tokens.unflatten(0, (len(images), -1))).mean(1))


REFERENCES = {
    "plain_fc": lambda: FC(None),
    "d_fc": lambda: FC(16),
    "n_fc": lambda: FC(8),
    "plain_cnn": lambda: CNN(None),
    "d_cnn": lambda: CNN(16),
    "n_cnn": lambda: CNN(8),
    "plain_attention": ViT,
    "d_attention": lambda: SetAttention(16, 384, 768, 10, 2048),
    "n_attention": lambda: SetAttention(8, 256, 512, 8, 1024),
}
TORCH_LAYER_ORDER = ["attention.qkv", "attention.out", "mlp.0", "mlp.3", "attention_norm", "mlp_norm"]


def build_reference_model(name, model):
    """Return the reference for `name`, with the weights of `model`.

    Weights are matched by order, which differs from torch's only within a transformer block.
    """
    state = [(key, value) for key, value in model.state_dict().items() if key not in ("mean", "std")]
    block_indices = [index for index, (key, _) in enumerate(state) if ".blocks." in key]

    def get_torch_order(entry):
        block_index, layer = entry[0].partition(".blocks.")[2].split(".", 1)
        return int(block_index), TORCH_LAYER_ORDER.index(layer.rpartition(".")[0])

    if block_indices:
        state[block_indices[0] : block_indices[-1] + 1] = sorted(
            (state[index] for index in block_indices), key=get_torch_order
        )
    reference = REFERENCES[name]()
    reference.load_state_dict(dict(zip(reference.state_dict(), (value for _, value in state), strict=True)))
    return reference.eval()


def tiny_network():
    """A target for `kind: custom`."""
    return nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.Dropout(0.1), nn.Flatten())
