"""Wrapping timm, torchvision, transformers and user-supplied models, with their preprocessing, as a `Classifier`."""
