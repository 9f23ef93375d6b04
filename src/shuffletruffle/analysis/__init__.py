"""Perturbations, evaluation, metrics, significance tests and the figures of single models."""
