"""The standalone jigsaw solver: training it, restoring images, and making a trained model permutation-invariant."""
