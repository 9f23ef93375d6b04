from torch import nn


def build(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, width))
