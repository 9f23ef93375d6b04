"""Recording the attention operations of a forward pass, whichever library implements them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class AttentionCall:
    is_nan_key: Tensor  # [batch, keys]
    output: Tensor  # A view of the operation's result, as [batch, heads or 1, queries, features].
    compute_weights: Callable[[], Tensor]  # Returns [batch, heads, queries, keys].


class AttentionRecorder(TorchFunctionMode):
    """Records the last attention operation, and the batch size of each.

    With `isolate_tokens`, attention does not propagate NaNs from one token to another.
    `nan_queries` maps the index of an operation to the queries whose outputs are replaced with NaN.
    """

    last_call: AttentionCall

    def __init__(self, *, isolate_tokens: bool = False, nan_queries: dict[int, Tensor] | None = None) -> None:
        super().__init__()
        self.isolate_tokens = isolate_tokens
        self.nan_queries = nan_queries or {}
        self.batch_sizes: list[int] = []
        self.has_pending_weights = False  # Whether a softmax's result has yet to be multiplied by the values.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]  # An exported model calls `softmax.int`.
        if name in ("scaled_dot_product_attention", "softmax") and result.ndim > 4:
            # Windows and heads have an axis each, in either order, so count both as batch entries.
            self.batch_sizes.append(result.shape[:-2].numel())
        elif name == "scaled_dot_product_attention" and result.ndim == 4:
            self.record_call(parse_fused_attention(function, result, *args, **kwargs))
        elif name == "multi_head_attention_forward" and result[0].ndim == 3:
            self.record_call(parse_multi_head_attention(function, result[0], *args, **kwargs))
        elif name == "softmax" and result.ndim == 4:
            scores, dim = parse_softmax_arguments(*args, **kwargs)
            if dim in (-1, 3):
                self.record_call(AttentionCall(scores.isnan().all(2).any(1), result, lambda: result))
                self.has_pending_weights = True
        elif name in ("matmul", "__matmul__", "einsum") and self.has_pending_weights:
            self.has_pending_weights = False
            if self.isolate_tokens:
                result.zero_()
        return result

    def record_call(self, call: AttentionCall) -> None:
        if self.isolate_tokens:
            call.output.zero_()
        if (queries := self.nan_queries.get(len(self.batch_sizes))) is not None:
            call.output[:, :, queries] = torch.nan
        self.batch_sizes.append(len(call.output))
        self.last_call = call


def parse_fused_attention(
    function: Callable[..., Tensor],
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> AttentionCall:
    def compute_weights() -> Tensor:
        # With the identity matrix as values, the output equals the weights, including any mask, bias or scale.
        identity = torch.eye(key.shape[2], dtype=value.dtype, device=value.device).repeat(*value.shape[:2], 1, 1)
        return function(query, key, identity, *args, **kwargs)

    return AttentionCall(key.isnan().any((1, 3)), output, compute_weights)


def parse_multi_head_attention(
    function: Callable[..., tuple[Tensor, Tensor]],
    output: Tensor,
    query: Tensor,
    key: Tensor,
    *args: Any,
    **kwargs: Any,
) -> AttentionCall:
    def compute_weights() -> Tensor:
        return function(query, key, *args, **kwargs | {"need_weights": True, "average_attn_weights": False})[1]

    # `key` and `output` are [tokens, batch, width].
    return AttentionCall(key.isnan().any(2).T, output.transpose(0, 1)[:, None], compute_weights)


def parse_softmax_arguments(input: Tensor, dim: int | None = None, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Any]:
    return input, dim
