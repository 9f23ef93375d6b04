"""Data sources and readers, image decoding, splitting, patch shuffling and batched augmentation."""
