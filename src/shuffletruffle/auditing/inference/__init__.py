"""Faster fp32 inference on a CPU, for networks that are only evaluated."""
