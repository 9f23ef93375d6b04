"""A fake of CUDA graphs that runs on a CPU. It does not cover streams or compiled kernels."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operators that synchronize with the host or copy from it, which a CUDA graph cannot capture.
UNCAPTURABLE_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "lift_fresh"}


class FakeCudaGraph(TorchDispatchMode):
    """Records operators on a tape. As in a real graph, a replay reuses the recorded tensors and runs no Python code."""

    def __init__(self):
        super().__init__()
        self.tape = []
        self.replay_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in UNCAPTURABLE_OPERATORS, f"{operator} cannot be captured"
        kwargs = kwargs or {}
        outputs = operator(*args, **kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            self.tape.append((operator, args, kwargs, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # Unlike a real capture, recording has already executed the operators once.
            return
        for operator, args, kwargs, recorded_outputs in self.tape:
            outputs = operator(*args, **kwargs)
            for recorded, output in zip(tree_leaves(recorded_outputs), tree_leaves(outputs), strict=True):
                if isinstance(recorded, torch.Tensor) and recorded is not output:
                    recorded.copy_(output)


def patch_cuda_graphs(monkeypatch):
    """Replace the stream and graph API of `torch.cuda` with fakes."""
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
