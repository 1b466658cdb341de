"""Reading an autograd graph just before its backward pass."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.torch.tensors import is_tensor, unobserved

#: A node that Python has touched is freed by recursion, and a long chain of them overflows the C stack.
MAX_NODES = 8192
_RECTIFIERS = ("Relu", "Threshold", "Clamp", "Hardtanh")
#: Where each kind of layer saves its input, and which of its edges leads to that input.
_INPUTS = {"Addmm": ("mat1", 1), "Mm": ("self", 0), "Convolution": ("input", 0)}
VIEWS = ("View", "Reshape", "UnsafeView", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "ToCopy", "Clone")
#: Older versions of torch do not say whether a tensor was saved through hooks. There, any use of hooks counts for all.
TELLS_OF_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
hooks_were_used = False

#: torch makes the classes of nodes at run time.
Node = Any


@dataclass
class FirstLayer:
    weight: torch.Tensor
    input: torch.Tensor
    normalised_next: bool


@dataclass
class AutogradGraph:
    #: The tensors that will receive a gradient, by id.
    leaves: dict[int, torch.Tensor] = field(default_factory=dict)
    #: The ids of those behind a ReLU or clamp.
    rectified: set[int] = field(default_factory=set)
    first_layers: list[FirstLayer] = field(default_factory=list)
    #: It has more than `MAX_NODES` nodes, and these are the ones nearest to the loss.
    cut_short: bool = False


def operation(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def inputs_of(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions]


def saved(node: Node, name: str) -> torch.Tensor | None:
    """A tensor that a node keeps for backward. Unpacking one that was saved through hooks would run them."""
    with tolerating(RuntimeError, AttributeError):  # freed or changed in place, which backward will tell the user
        if not hooks_were_used and getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) is None:
            tensor = getattr(node, f"_saved_{name}")
            return tensor if is_tensor(tensor) else None
    return None


@unobserved
def read_graph(roots: Iterable[object]) -> AutogradGraph:
    graph = AutogradGraph()
    pending: deque[tuple[Node, bool, str]] = deque((root.grad_fn, False, "") for root in roots if is_tensor(root))
    seen: dict[Node, bool] = {}
    touched = len(pending)
    while pending:
        node, rectified, consumer = pending.popleft()
        if node is None or (node in seen and seen[node] >= rectified):
            continue
        is_new, seen[node] = node not in seen, rectified
        kind = operation(node)
        if kind == "AccumulateGrad":
            graph.leaves[id(node.variable)] = node.variable
            if rectified:
                graph.rectified.add(id(node.variable))
            continue
        if touched > MAX_NODES and is_new:
            graph.cut_short = True
            continue
        children = inputs_of(node)
        touched += is_new
        if is_new and kind in _INPUTS and (layer := _as_first_layer(node, kind, consumer)) is not None:
            graph.first_layers.append(layer)
        inherited = rectified or kind.startswith(_RECTIFIERS), consumer if kind in VIEWS else kind
        pending += [(child, *inherited) for child in children]
    return graph


def _as_first_layer(node: Node, kind: str, consumer: str) -> FirstLayer | None:
    name, edge = _INPUTS[kind]
    edges = inputs_of(node)
    weight = edges[edge + 1]
    for _ in VIEWS:
        if weight is not None and operation(weight) in VIEWS:
            weight = inputs_of(weight)[0]
    if edges[edge] is not None or operation(weight) != "AccumulateGrad":
        return None
    given = saved(node, name)
    return None if given is None else FirstLayer(weight.variable, given, "Norm" in consumer)
