"""Selecting the device, choosing its training precision, and configuring torch and the allocator for it."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from shuffletruffle.errors import UserError
from shuffletruffle.training.cuda_devices import describe_unusable_gpu, list_usable_gpus

logger = logging.getLogger(__name__)

MIN_FP16_CAPABILITY = (7, 0)  # The first CUDA compute capability with tensor cores.
PRECISION_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def select_device() -> torch.device:
    """Return the device that SHUFFLETRUFFLE_DEVICE names, by default the first usable GPU or else the CPU."""
    available = list_available_devices()
    name = os.environ.get("SHUFFLETRUFFLE_DEVICE") or available[0]
    if name not in available:
        reason = describe_unusable_gpu() or f"this machine has: {', '.join(available)}"
        raise UserError(f"SHUFFLETRUFFLE_DEVICE is {name!r}, but {reason}")
    return torch.device(name)


def list_available_devices() -> list[str]:
    """Return the names of the usable devices, with the default first."""
    gpu_indices = list_usable_gpus()
    names = ["cuda"] if 0 in gpu_indices else []
    names += [f"cuda:{index}" for index in gpu_indices]
    names.append("cpu")
    if torch.backends.mps.is_available():  # Never the default: torch has had wrong channels-last gradients on MPS.
        names.append("mps")
    return names


def describe_device(device: torch.device) -> str:
    """Return the hardware name of `device`, for logs and provenance."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    thread_count = torch.get_num_threads()
    return f"{platform.machine()} CPU, {thread_count} {'thread' if thread_count == 1 else 'threads'}"


def get_training_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports one natively, and otherwise fp32, which is faster than emulation."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability(device) >= MIN_FP16_CAPABILITY else torch.float32
    has_native_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_native_bf16 and device.type == "cpu" else torch.float32


def describe_precision(device: torch.device) -> str:
    """Return "bf16", "fp16" or "fp32": the training dtype of `device`."""
    return PRECISION_NAMES[get_training_dtype(device)]


def use_autocast(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to the training dtype of `device`."""
    dtype = get_training_dtype(device)
    enabled = dtype != torch.float32
    # Cached casts of the weights cannot be captured in a CUDA graph.
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled, cache_enabled=False)


def set_up_device() -> torch.device:
    """Select and configure the device for the rest of this process. Library calls have `use_device` instead."""
    device = configure_device()
    if device.type == "cpu":
        disable_malloc_trim()
    return device


@contextmanager
def use_device() -> Iterator[torch.device]:
    """Select and configure the device, and restore torch's settings and CPU random state on exit."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # Reading these two legacy settings raises if the caller has set `fp32_precision`.
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if select_device().type == "cuda":
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield configure_device()


def configure_device() -> torch.device:
    device = select_device()
    use_full_precision()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # Streams and graphs belong to the current device.
        torch.backends.cudnn.benchmark = True
    elif device.type == "cpu" and (reason := describe_unusable_gpu()):
        logger.warning("running on the CPU, because %s", reason)
    return device


def use_full_precision() -> None:
    """Disable TF32, which a network's code may have enabled, so that fp32 scores are the same on every device."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed blocks to the kernel, which makes every step page-fault on its activations."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
