"""The networks, the jigsaw solver, the `Classifier` that combines them, and saving and loading models."""
