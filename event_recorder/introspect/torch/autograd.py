"""The operations of an autograd graph, read just before its backward pass. `nearest_nodes` is the one walk of it."""

from collections.abc import Iterable
from typing import Any

import torch

from event_recorder.interrupts import tolerating
from event_recorder.introspect.torch.tensors import is_tensor, known_size, plain, unobserved

#: A node that Python has touched is freed by recursion, and a long chain of them overflows the C stack.
MAX_NODES = 8192
#: They pass values on unchanged.
_PASSING = frozenset(
    {
        *("View", "Reshape", "UnsafeView", "ReshapeAlias", "Alias", "Squeeze", "Unsqueeze", "ToCopy", "Clone"),
        *("T", "Transpose", "Permute", "Expand", "Slice", "Select", "Index", "AsStrided"),
    }
)
#: They have a pole, or a derivative with one, at some finite value; or they overflow early.
_SINGULAR = frozenset(
    {
        *("Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy", "Lgamma", "Logdet", "LinalgSlogdet"),
        *("Sqrt", "Rsqrt", "Pow", "Div", "Reciprocal", "Exp", "Expm1", "Std", "StdMean"),
        *("Acos", "Asin", "Acosh", "Atanh", "Atan2", "Erfinv", "LinalgSvd", "LinalgEigh", "LinalgInvEx"),
    }
)
#: Older versions of torch do not say whether a tensor was saved through hooks. There, any use of hooks counts for all.
TELLS_OF_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
hooks_were_used = False

#: torch makes the classes of nodes at run time.
Node = Any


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


def next_number() -> int:
    """The number that autograd will give to this thread's next operation."""
    return int(torch._C._autograd._get_sequence_nr())


def number_of(node: Node) -> int:
    return int(node._sequence_nr())


@unobserved
def node_of(value: object) -> Node:
    """The operation that made a tensor, or None."""
    with tolerating(RuntimeError):  # a view that was changed in place, which torch will tell the user
        return value.grad_fn if is_tensor(value) else None
    return None


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def nearest_nodes(roots: Iterable[Node], limit: int = MAX_NODES) -> list[Node]:
    """Breadth first, without the leaves."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) >= limit:
            break
        for child, _ in node.next_functions:
            if child is not None and child not in seen and not is_leaf(child):
                seen.add(child)
                nodes.append(child)
    return nodes[:limit]


def past_views(node: Node) -> Node:
    """The operation that computed the values, which views, copies and casts merely pass on."""
    for _ in range(32):
        if node is None or operation(node) not in _PASSING:
            break
        node = inputs_of(node)[0]
    return node


def last_layer_before(root: Node) -> Node:
    """The latest operation before the root that has a parameter among its operands, or the furthest that was tried."""
    node = root
    for _ in range(32):
        children = [child for child in inputs_of(node) if child is not None]
        if not children or any(is_leaf(past_views(child)) for child in children):
            break
        node = max(children, key=number_of)
    return node


def shape_of_result(node: Node, output: int = 0) -> tuple[int, ...] | None:
    """None before torch 2.3, and for nested tensors."""
    with tolerating(AttributeError, RuntimeError, IndexError):
        return tuple(map(known_size, node._input_metadata[output].shape))
    return None


def saved_values(node: Node, name: str) -> torch.Tensor | None:
    tensor = saved(node, name)
    return None if tensor is None else plain(tensor)


def saved_exponent(node: Node) -> Any:
    """Of a power whose exponent is a plain number; else None."""
    return node._saved_exponent if type(node).__name__ == "PowBackward0" else None


def is_singular(node: Node) -> bool:
    """Whether it can turn ordinary numbers into NaN or infinity, forward or backward."""
    kind = operation(node)
    if kind == "Pow":
        exponent = saved_exponent(node)
        return not (type(exponent) in (int, float) and exponent >= 1 and exponent == int(exponent))
    if kind == "Div" and not any(inputs_of(node)[1:]):
        divisor = saved(node, "other")
        return divisor is not None and divisor.ndim > 0  # as a rule, a single number is a count or a temperature
    return kind in _SINGULAR


class Witness:
    """Lives as long as the node that it is left with, which cannot be referred to weakly itself."""

    #: Which step of its run made the node, if anyone has said.
    step = 0


def witness_of(node: Node) -> Witness:
    witness: Witness = node.metadata.setdefault("event_recorder", Witness())
    return witness
