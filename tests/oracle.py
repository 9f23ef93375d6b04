"""Solid-color images that encode a class index, and a model that decodes it, so the expected accuracy is 100%."""

import numpy as np
import torch
from PIL import Image
from torch import nn


def create_image(class_index, serial=0):
    """Red and green encode `class_index`. Blue is `serial`, which makes images of one class distinct."""
    return np.full((8, 8, 3), (class_index // 100, class_index % 100, serial), np.uint8)


def write_image(path, class_index, serial=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(create_image(class_index, serial)).save(path, "png")


def write_classes(root, names):
    """Write a directory for each of `names` under `root`, with one image that encodes the name's index."""
    for class_index, name in enumerate(names):
        write_image(root / name / "a.png", class_index)
    return root


class Oracle(nn.Module):
    """The logit of a class is minus its distance from the encoded class index."""

    size, mean, std = 8, (0, 0, 0), (1, 1, 1)

    def __init__(self, class_count, classes=None):
        super().__init__()
        self.class_count, self.classes = class_count, classes

    def forward(self, images):
        red_green = (255 * images[:, :2, 0, 0]).round()
        class_indices = 100 * red_green[:, :1] + red_green[:, 1:]
        return -(class_indices - torch.arange(self.class_count)).abs()
