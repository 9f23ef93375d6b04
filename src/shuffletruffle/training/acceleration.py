"""`torch.compile` and CUDA graphs. Neither changes what is computed."""

import os
import shutil
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from shuffletruffle.models.classifier import Classifier

# Compilation takes up to 30 s, which is about what an H100 needs for this many FLOPs in eager mode.
MIN_FLOPS_TO_COMPILE = 4e15
WARMUP_STEPS = 3


def count_flops_per_image(model: Classifier) -> int:
    """Return the FLOPs of training `model` on one image: a forward pass, and a backward pass that costs twice that."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.run_dummy_forward(1, model.image_size)
    return 3 * counter.get_total_flops()


def should_compile(model: Classifier, image_count: int) -> bool:
    """Whether `model` can be compiled, and training on `image_count` images over all epochs amortizes that."""
    if model.mean.device.type == "mps" or not shutil.which(os.environ.get("CXX", "g++")):
        return False
    return count_flops_per_image(model) * image_count >= MIN_FLOPS_TO_COMPILE


def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for static shapes. If compilation fails, it warns and runs eagerly."""
    torch._dynamo.config.suppress_errors = True
    return cast(Function, torch.compile(function, dynamic=False))


class CudaGraphStep:
    """Captures `step` as one CUDA graph, and replays it on each batch.

    For each input shape, the first `WARMUP_STEPS` calls run eagerly, so that lazy initialization precedes the capture.
    """

    def __init__(self, step: Callable[[Tensor, Tensor], None]) -> None:
        # `step` must not refer to this object. With a reference cycle, the garbage collector could free this graph
        # while another is being captured.
        self.step = step
        self.stream = torch.cuda.Stream()
        self.static_inputs = torch.empty(0)

    def __call__(self, inputs: Tensor, targets: Tensor) -> None:
        if inputs.shape != self.static_inputs.shape:  # On the first call, and when the curriculum changes the size.
            self.reset_graph(inputs, targets)
        self.static_inputs.copy_(inputs)
        self.static_targets.copy_(targets)
        self.call_count += 1
        if self.call_count <= WARMUP_STEPS:
            self.run_warmup_step()
            return
        if self.call_count == WARMUP_STEPS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):  # Records the step without running it.
                self.step(self.static_inputs, self.static_targets)
        self.graph.replay()

    def reset_graph(self, inputs: Tensor, targets: Tensor) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0
        self.static_inputs = torch.empty_like(inputs)
        self.static_targets = torch.empty_like(targets)

    def run_warmup_step(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            self.step(self.static_inputs, self.static_targets)
        torch.cuda.current_stream().wait_stream(self.stream)
