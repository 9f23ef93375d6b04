"""A description of the machine that a figure was measured on."""

import re
from pathlib import Path

import torch

from shuffletruffle.training.device import describe_device, describe_precision, select_device

CPU_INFO = Path("/proc/cpuinfo")


def describe_hardware() -> str:
    """Return the training device, its precision and the torch version, with the processor's model on a CPU."""
    device = select_device()
    description = describe_device(device)
    if device.type == "cpu" and CPU_INFO.exists() and (match := re.search("model name.*: (.*)", CPU_INFO.read_text())):
        description = f"{match[1]}, {description}"
    return f"{description}, {describe_precision(device)}, torch {torch.__version__.partition('+')[0]}"
