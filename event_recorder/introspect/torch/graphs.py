"""What an autograd graph shows of the parameters, of a hand-written loss, and of attention."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from event_recorder.introspect.torch.autograd import (
    MAX_NODES,
    Node,
    inputs_of,
    is_leaf,
    nearest_nodes,
    node_of,
    operation,
    past_views,
    saved,
    saved_values,
    shape_of_result,
)
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.schema import Row

_RECTIFIERS = ("Relu", "Threshold", "Clamp", "Hardtanh")
#: Where each kind of layer saves its input, and which of its edges leads to that input.
_INPUTS = {"Addmm": ("mat1", 1), "Mm": ("self", 0), "Convolution": ("input", 0)}
_MAX_OPERATIONS = 64
#: Their results are a layer's, so the loss begins after them.
_LAYERS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Convolution", "Embedding", "Native", "Cudnn", "Mkldnn", "Compiled")
#: torch's own losses, which are recorded as they are called.
_LOSSES = ("Loss", "CrossEntropy")
_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Where", "Maximum", "Clamp", "ClampMin", "Relu"}
)
_REDUCTIONS = frozenset({"Mean", "Sum", "LinalgVectorNorm", "Norm", "Stack"})
_MATRIX_PRODUCTS = frozenset({"Bmm", "Mm"})
#: An additive mask hides a position with -inf, or with a number such as -1e4.
_HIDDEN_BELOW = -1e3


class AutogradGraph:
    """The parameters that a loss depends on. It holds none of the graph's nodes."""

    @unobserved
    def __init__(self, roots: Iterable[object]) -> None:
        nodes = nearest_nodes(map(node_of, roots))
        #: It has more than `MAX_NODES` nodes, and these are the ones nearest to the loss.
        self.cut_short = len(nodes) == MAX_NODES
        #: The tensors that will receive a gradient, by id.
        self.leaves = _leaves(nodes)
        rectifiers = (node for node in nodes if operation(node).startswith(_RECTIFIERS))
        #: The ids of those behind a ReLU or clamp.
        self.rectified = set(_leaves(nearest_nodes(rectifiers)))
        self.first_layers = list(_first_layers(nodes))


def _leaves(nodes: list[Node]) -> dict[int, torch.Tensor]:
    return {id(child.variable): child.variable for node in nodes for child in inputs_of(node) if is_leaf(child)}


def _first_layers(nodes: list[Node]) -> Iterator[tuple[torch.Tensor, torch.Tensor, bool]]:
    """The weight and the input of each, and whether a normalisation follows it."""
    normalised = {past_views(inputs_of(node)[0]) for node in nodes if "Norm" in operation(node)}
    for node in nodes:
        if operation(node) in _INPUTS:
            name, edge = _INPUTS[operation(node)]
            source, weight = map(past_views, inputs_of(node)[edge : edge + 2])
            if source is None and is_leaf(weight) and (given := saved(node, name)) is not None:
                yield weight.variable, given, node in normalised


def loss_operations(nodes: Sequence[Node]) -> list[tuple[Node, bool]]:
    """Those between the loss, which is the first of these nodes, and the last layers; and whether each is averaged."""
    #: The nodes that have been reached, and whether only element-wise operations and sums come after them.
    averaged = {past_views(node): True for node in nodes[:1]}
    found = []
    for node in nodes[: 4 * _MAX_OPERATIONS]:
        kind = operation(node)
        is_boundary = kind.startswith(_LAYERS) or any(word in kind for word in _LOSSES)
        if node not in averaged or is_boundary or not any(inputs_of(node)):
            continue
        found.append((node, averaged[node]))
        for child in inputs_of(node):
            averaged.setdefault(past_views(child), averaged[node] and kind in _ELEMENTWISE | _REDUCTIONS)
    return found[:_MAX_OPERATIONS]


def operands_of(node: Node) -> tuple[Node, Row]:
    """What made its first operand with a gradient, views aside; and the operands' columns of `operations`."""
    first, *others = [edge for edge in node.next_functions if edge[0] is not None]
    row: Row = {"input_shape": shape_of_result(*first), "other_has_graph": bool(others)}
    if others:
        row["other_shape"] = shape_of_result(*others[0])
    elif len(node.next_functions) == 2:
        constant = saved_values(node, "self" if inputs_of(node)[0] is None else "other")
        if constant is not None:
            row["other_shape"] = tuple(constant.shape)
    return past_views(first[0]), row


@dataclass(frozen=True)
class Attention:
    node: Node
    length: int
    #: The weights or a mask, with queries and keys as the last axes; None if all positions are alike.
    weights: torch.Tensor | None = None
    #: A weight above this lets a query see a key.
    floor: float = 0.0
    is_causal: bool = False


def attention_in(nodes: Iterable[Node]) -> Iterator[Attention]:
    """Fused attention, and any square softmax whose result is multiplied with a matrix."""
    for node in nodes:
        kind = operation(node)
        if kind.startswith("ScaledDotProduct"):
            yield from _fused(node)
        elif kind in _MATRIX_PRODUCTS:
            for softmax in filter(None, map(_softmax_before, inputs_of(node))):
                weights = saved_values(softmax, "result")
                if weights is not None and weights.ndim >= 2 and weights.shape[-1] == weights.shape[-2] > 1:
                    yield Attention(softmax, weights.shape[-1], weights)


def _fused(node: Node) -> Iterator[Attention]:
    query = saved_values(node, "query")
    key = saved_values(node, "key")
    if query is not None and key is not None and query.shape[-2] == key.shape[-2] > 1:
        masks = (saved_values(node, name) for name in ("attn_mask", "attn_bias"))
        mask = next((mask for mask in masks if mask is not None), None)
        yield Attention(node, query.shape[-2], mask, _HIDDEN_BELOW, bool(node._saved_is_causal))


def _softmax_before(node: Node) -> Node:
    node = past_views(node)
    if node is not None and operation(node) in ("Mul", "NativeDropout"):
        node = past_views(inputs_of(node)[0])
    return node if node is not None and operation(node) in ("Softmax", "SafeSoftmax") else None
