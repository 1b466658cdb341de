"""Finding where a NaN or infinity was born, from the tensors that an autograd graph has saved for backward.

This waits for the tensors' device.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from event_recorder.introspect.torch.autograd import (
    Node,
    inputs_of,
    is_leaf,
    is_singular,
    nearest_nodes,
    number_of,
    operation,
    past_views,
    saved_exponent,
    saved_values,
)
from event_recorder.introspect.torch.tensors import is_tensor, plain, unobserved

Cause = Literal["operation", "constant", "parameter", "earlier"]
#: An operation, and which of its results.
_Value = tuple[Node, int]

#: The names under which operations save their operands, in the order of their edges.
_OPERANDS = {
    "Addmm": ("self", "mat1", "mat2"),
    "Baddbmm": ("self", "batch1", "batch2"),
    "Mm": ("self", "mat2"),
    "Bmm": ("self", "mat2"),
}
_USUAL_OPERANDS = (("self", "input", "query"), ("other", "target", "weight", "key"), ("value",))
#: These save their operands and not their result, which is cheap to compute again.
_UNARY = ("Log", "Log2", "Log10", "Log1P", "Logit", "Acos", "Asin", "Acosh", "Atanh", "Erfinv", "Lgamma")
_BINARY = ("Div", "Xlogy", "Pow")


@dataclass(frozen=True)
class Origin:
    node: Node
    cause: Cause
    #: The operands that the graph has kept.
    operands: Sequence[torch.Tensor] = ()
    parameter: torch.Tensor | None = None


@unobserved
def is_finite(tensor: object) -> bool | None:
    """None if its values cannot be read."""
    values = plain(tensor) if is_tensor(tensor) else None
    if values is None:
        return None
    if not values.is_floating_point() or not values.numel() or values.element_size() == 1:
        return True
    # A sum is the fastest test, but may itself overflow.
    return bool(values.sum().isfinite()) or all(bool(extreme.isfinite()) for extreme in torch.aminmax(values))


@unobserved
def forward_origin(root: Node) -> Origin:
    """The earliest operation from which non-finite values lead all the way to the root.

    A mask's -inf is passed over, since the softmax after it is finite.
    """
    nodes = nearest_nodes([root])
    known = _what_is_finite(nodes) | {(root, 0): False}
    walked = set(nodes)
    suspects, seen = [root], {root}
    for node in suspects:
        for child, output in node.next_functions:
            if child in walked and child not in seen and not known.get((child, output)):
                seen.add(child)
                suspects.append(child)
    spoilt = {node for (node, _), finite in known.items() if not finite}
    for node in sorted(suspects, key=number_of):
        origin = _given_nonfinite(node) or (_made_nonfinite(node, known) if node in spoilt else None)
        if origin is not None:
            return origin
    raise AssertionError("the root is spoilt")


def _what_is_finite(nodes: Iterable[Node]) -> dict[_Value, bool]:
    known: dict[_Value, bool] = {}
    for node in nodes:
        values = [(edge, operand) for edge, operand in _operands(node) if edge[0] is not None]
        for value, tensor in (*values, ((node, 0), _result(node))):
            if value not in known and (finite := is_finite(tensor)) is not None:
                known[value] = finite
    return known


def _operands(node: Node) -> Iterator[tuple[_Value, torch.Tensor | None]]:
    """Each edge, with the values that came along it if they were saved."""
    special = _OPERANDS.get(operation(node))
    choices = [(name,) for name in special] if special else _USUAL_OPERANDS
    for position, edge in enumerate(node.next_functions):
        names = choices[position] if position < len(choices) else ()
        found = (saved_values(node, name) for name in names if hasattr(type(node), f"_saved_{name}"))
        yield edge, next((values for values in found if values is not None), None)


def _result(node: Node) -> torch.Tensor | None:
    for name in ("result", "output"):
        if hasattr(type(node), f"_saved_{name}"):
            return saved_values(node, name)
    kind = operation(node)
    operands = [operand for _, operand in _operands(node)]
    if kind == "Div" and operands[0] is None and operands[1] is not None:
        reciprocal = 1 / operands[1]  # the dividend is not saved, but any at all is spoilt by a divisor of zero
        return None if is_finite(reciprocal) else reciprocal
    if any(operand is None for operand in operands):
        return None
    if kind == "Pow":
        operands.append(saved_exponent(node))
    can_recompute = (kind in _UNARY and len(operands) == 1) or (kind in _BINARY and len(operands) == 2)
    return getattr(torch, kind.lower())(*operands) if can_recompute else None


def _given_nonfinite(node: Node) -> Origin | None:
    if any(child is None and is_finite(operand) is False for (child, _), operand in _operands(node)):
        return Origin(node, "constant")
    if past_views(node) is node:  # the transpose of a weight is not where it is used
        for child in map(past_views, inputs_of(node)):
            if is_leaf(child) and is_finite(child.variable) is False:
                return Origin(node, "parameter", parameter=child.variable)
    return None


def _made_nonfinite(node: Node, known: dict[_Value, bool]) -> Origin | None:
    if past_views(node) is not node and is_leaf(past_views(node)):
        return None
    node = past_views(node) or node
    operands = list(_operands(node))
    kept = [operand for _, operand in operands if operand is not None]
    all_finite = all(
        operand is not None or known.get(edge) or is_leaf(past_views(edge[0])) for edge, operand in operands
    )
    is_certain = all_finite or is_singular(node) or operation(node) == "Div"
    return Origin(node, "operation" if is_certain else "earlier", kept)
