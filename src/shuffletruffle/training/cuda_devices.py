"""Which CUDA devices torch can use, and why it cannot use the others."""

import os
import re
from pathlib import Path

import torch


def list_usable_gpus() -> list[int]:
    """Return the indices of the visible CUDA devices for which this torch build has kernels."""
    return list(filter(has_kernels, range(torch.cuda.device_count()))) if torch.cuda.is_available() else []


def has_kernels(gpu_index: int) -> bool:
    """Binary code (`sm_*`) runs within its major compute capability, and PTX (`compute_*`) on every later one."""
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # ROCm builds name their architectures differently.
        return True
    capability = torch.cuda.get_device_capability(gpu_index)
    return any(
        capability >= (int(major), int(minor)) and (code_type == "compute" or capability[0] == int(major))
        for code_type, major, minor in architectures
    )


def describe_unusable_gpu() -> str | None:
    """Return the cause and the remedy if a GPU is installed and not disabled, but torch cannot use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or os.environ.get("SHUFFLETRUFFLE_DEVICE") == "cpu" or list_usable_gpus():
        return None
    if torch.cuda.is_available():
        cause = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}"
    elif torch.cuda.device_count():
        cause = f"the GPU's driver is incompatible with this torch, which is built for CUDA {torch.version.cuda}"
    elif not torch.version.cuda and any(Path("/dev").glob("nvidia[0-9]*")):
        cause = "there is a GPU, but this torch is built without CUDA"
    else:
        return None
    return f"{cause}. Install another torch build (see docs/hardware.md), or set SHUFFLETRUFFLE_DEVICE=cpu"
