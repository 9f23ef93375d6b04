"""Tracing a network with torch.fx, and replacing its convolutions with `FusedConvolution`."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules.utils import _pair

from shuffletruffle.auditing.inference.direct_kernel import Geometry
from shuffletruffle.auditing.inference.fused_convolution import BatchNormState, FusedConvolution

# The targets of graph nodes: functions, and the names of tensor methods.
ADD_TARGETS = (operator.add, torch.add, "add")
RELU_TARGETS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
CONVOLUTION_DEFAULTS = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}


class FunctionalTracer(fx.Tracer):
    """Records the layers that can be fused as function calls, so that each has one form in the graph."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not isinstance(module, nn.Conv2d | nn.ReLU | nn.Identity) and super().is_leaf_module(module, name)

    def call_module(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if type(module) is nn.BatchNorm2d and module.running_mean is not None:  # Its `forward` cannot be traced.
            return F.batch_norm(
                args[0], module.running_mean, module.running_var, module.weight, module.bias, eps=module.eps
            )
        return super().call_module(module, forward, args, kwargs)


def fuse_convolutions(module: nn.Module) -> list[FusedConvolution]:
    """Fuse the convolutions of the eval-mode `module`, which takes one argument, in place. Return the fused layers.

    If `module` cannot be traced, as with data-dependent control flow, its own code is kept and its children are tried.
    """
    if not any(isinstance(layer, nn.Conv2d) and not is_patch_embedding(layer) for layer in module.modules()):
        return []
    root = nn.Sequential(module)  # It passes one argument, so that optional parameters keep their defaults.
    try:
        traced = fx.GraphModule(root, FunctionalTracer().trace(root))
    except Exception:  # Arbitrary code fails in arbitrary ways on a symbolic tensor.
        return fuse_children(module)
    convolutions = traced.graph.find_nodes(op="call_function", target=torch.conv2d)
    fused_nodes = [node for convolution in convolutions if (node := fuse_convolution(traced, convolution))]
    layers: list[FusedConvolution] = [getattr(traced, str(node.target)) for node in fused_nodes]
    for node, layer in zip(fused_nodes, layers, strict=True):
        layer.overwrites_residual = can_overwrite_residual(node, fused_nodes)
        layer.checks_inputs = not set(node.all_input_nodes) <= set(fused_nodes)
    if layers:
        traced.recompile()
        module.forward = traced.forward
    return layers


def is_patch_embedding(layer: nn.Conv2d) -> bool:
    """Whether `layer` projects disjoint patches. Fusing only that layer does not make a transformer faster."""
    return layer.kernel_size == layer.stride != (1, 1)


def fuse_children(module: nn.Module) -> list[FusedConvolution]:
    layers = []
    for child in module.children():
        takes_one_argument = len(inspect.signature(child.forward).parameters) == 1
        layers += fuse_convolutions(child) if takes_one_argument else fuse_children(child)
    return layers


def fuse_convolution(traced: fx.GraphModule, convolution: fx.Node) -> fx.Node | None:
    """Replace `convolution` and the nodes that fuse with it by one node. Return None if it is not supported."""
    arguments = (
        CONVOLUTION_DEFAULTS | dict(zip(CONVOLUTION_DEFAULTS, convolution.args, strict=False)) | convolution.kwargs
    )
    inputs = [arguments.pop("input")]
    constants = resolve_constants(traced, arguments)
    if constants is None or isinstance(constants["padding"], str):
        return None
    padding, stride, dilation = (_pair(constants[name]) for name in ("padding", "stride", "dilation"))
    fused = FusedConvolution(
        constants["weight"], constants["bias"], Geometry(padding, stride, dilation, constants["groups"])
    )
    chain = [convolution]
    if (user := get_sole_user(chain[-1], F.batch_norm)) and (state := read_batch_norm(traced, user)):
        fused.batch_norm = state
        chain.append(user)
    if (user := get_sole_user(chain[-1], *ADD_TARGETS)) and len(user.all_input_nodes) == 2 and not user.kwargs:
        inputs += [operand for operand in user.all_input_nodes if operand is not chain[-1]]
        chain.append(user)
    if user := get_sole_user(chain[-1], *RELU_TARGETS):
        fused.has_relu = True
        chain.append(user)
    if has_mutation_within(traced, chain):
        return None
    name = f"fused_{convolution.name}"
    traced.add_module(name, fused)
    with traced.graph.inserting_after(chain[-1]):
        node = traced.graph.call_module(name, tuple(inputs))
    chain[-1].replace_all_uses_with(node)
    for replaced_node in reversed(chain):
        traced.graph.erase_node(replaced_node)
    return node


def has_mutation_within(traced: fx.GraphModule, chain: list[fx.Node]) -> bool:
    """Whether an in-place operation runs between the nodes of `chain`. Fusion would move them all behind it."""
    node = chain[0]
    while node is not chain[-1]:
        if node not in chain and is_inplace_operation(traced, node):
            return True
        node = node.next
    return False


def is_inplace_operation(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return bool(getattr(traced.get_submodule(str(node.target)), "inplace", False))
    name = getattr(node.target, "__name__", str(node.target))
    has_inplace_name = node.op != "get_attr" and (name.endswith("_") or name == "setitem")
    return has_inplace_name or bool(node.kwargs.get("inplace")) or "out" in node.kwargs


def get_sole_user(node: fx.Node, *targets: Any) -> fx.Node | None:
    """Return the node that reads `node`, if there is exactly one and it calls one of `targets`."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return user if user.op in ("call_function", "call_method") and user.target in targets else None


def read_batch_norm(traced: fx.GraphModule, node: fx.Node) -> BatchNormState | None:
    """Return the state of the BatchNorm `node`, or None if it depends on the batch."""
    arguments = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs).arguments
    del arguments["input"]
    constants = resolve_constants(traced, arguments)
    if constants is None or constants["training"]:
        return None
    return BatchNormState(*(constants[name] for name in BatchNormState._fields))


def resolve_constants(traced: fx.GraphModule, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Return `arguments` with tensors in place of their nodes, or None if the graph computes one of them."""
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    if any(node.op != "get_attr" for node in nodes):
        return None
    return fx.map_arg(arguments, lambda node: operator.attrgetter(str(node.target))(traced))


def can_overwrite_residual(node: fx.Node, fused_nodes: list[fx.Node]) -> bool:
    """Whether `node` has a residual that has no aliases, and that is not read during or after the convolution."""
    if len(node.all_input_nodes) != 2:
        return False
    residual = node.all_input_nodes[1]
    return residual in fused_nodes and all(user in fused_nodes and user <= node for user in residual.users)
