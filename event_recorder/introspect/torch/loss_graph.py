"""What an autograd graph shows of a hand-written loss, and of attention."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from event_recorder.introspect.torch.autograd import Node, inputs_of, operation
from event_recorder.introspect.torch.operations import is_leaf, past_views, saved_values, shape_of_result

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


@dataclass(frozen=True)
class LossOperation:
    node: Node
    #: What made its first operand with a gradient, views aside.
    source: Node
    input_shape: tuple[int, ...] | None
    other_shape: tuple[int, ...] | None
    other_has_graph: bool
    averaged: bool


def loss_operations(roots: Iterable[Node]) -> list[LossOperation]:
    """From the loss back to the last layers."""
    pending = [(past_views(root), True) for root in roots]
    found: dict[Node, LossOperation] = {}
    for node, averaged in pending:
        if node is None or node in found or is_leaf(node) or len(found) == _MAX_OPERATIONS:
            continue
        kind = operation(node)
        if kind.startswith(_LAYERS) or any(word in kind for word in _LOSSES) or not any(inputs_of(node)):
            continue
        found[node] = _described(node, averaged)
        stays_averaged = averaged and (kind in _ELEMENTWISE or kind in _REDUCTIONS)
        pending += [(past_views(child), stays_averaged) for child in inputs_of(node)]
    return list(found.values())


def _described(node: Node, averaged: bool) -> LossOperation:
    edges = [(child, output) for child, output in node.next_functions if child is not None]
    shapes = [shape_of_result(child, output) for child, output in edges[:2]]
    if len(edges) == 1 and len(node.next_functions) == 2:
        constant = saved_values(node, "other" if inputs_of(node)[0] is not None else "self")
        shapes.append(None if constant is None else tuple(constant.shape))
    other_shape = shapes[1] if len(shapes) > 1 else None
    return LossOperation(node, past_views(edges[0][0]), shapes[0], other_shape, len(edges) > 1, averaged)


def operand_of(node: Node) -> torch.Tensor | None:
    """The values of its first operand with a gradient, if it or the operation before it has saved them."""
    edges = inputs_of(node)
    own = saved_values(node, "self" if edges[0] is not None else "other")
    return own if own is not None else saved_values(next(filter(None, edges)), "result")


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
    query, key = saved_values(node, "query"), saved_values(node, "key")
    if query is not None and key is not None and query.shape[-2] == key.shape[-2] > 1:
        masks = (saved_values(node, name) for name in ("attn_mask", "attn_bias"))
        mask = next((mask for mask in masks if mask is not None), None)
        yield Attention(node, query.shape[-2], mask, _HIDDEN_BELOW, bool(node._saved_is_causal))


def _softmax_before(node: Node) -> Node:
    node = past_views(node)
    if node is not None and operation(node) in ("Mul", "NativeDropout"):
        node = past_views(inputs_of(node)[0])
    return node if node is not None and operation(node) in ("Softmax", "SafeSoftmax") else None
