"""The implementation of `audit`, which evaluates any model on any data and needs no project."""
