"""Hyperparameter search with Optuna, on validation data only."""
