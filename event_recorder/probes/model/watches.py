"""Close watches for the first NaN or infinity: on the lines of a forward pass, and on a backward pass's operations."""

import re
from collections.abc import Sequence
from functools import partial
from types import FrameType

import torch

from event_recorder.introspect.python.source import line_at
from event_recorder.introspect.torch.autograd import Node
from event_recorder.introspect.torch.layers import tensors_in
from event_recorder.introspect.torch.nonfinite import is_finite
from event_recorder.introspect.torch.tensors import is_tensor, plain, unobserved
from event_recorder.probes.model.places import Place
from event_recorder.runtime.faults import contained
from event_recorder.schema import Row

_MASKING = re.compile(r"\binf\b|mask", re.IGNORECASE)


class ForwardWatch:
    """Looks at every layer's output and at the user's variables after every line. It needs no autograd graph."""

    def __init__(self, batch: object) -> None:
        #: The row of the first non-finite value that is no mask.
        self.birth: Row | None = None
        self._of_batch = {id(tensor) for _, tensor in tensors_in(batch)}
        self._has_seen_mask = False

    def check_variables(self, frame: FrameType, place: Place) -> None:
        """`place` is that of the line that has just run."""
        if self.birth is None:
            for name, value in list(frame.f_locals.items()):
                self._check(value, place, {"cause": "line", "detail": name})

    def check_result(self, result: object, place: Place, maker: str | None) -> None:
        for _, tensor in tensors_in(result):
            self._check(tensor, place, {"cause": "operation" if maker else "line", "operation": maker})

    def _check(self, value: object, place: Place, columns: Row) -> None:
        if self.birth is not None or not is_tensor(value) or id(value) in self._of_batch:
            return
        if is_finite(value) is False and not self._is_mask(value, place):
            self.birth = {"direction": "forward", **place.columns(), **columns}

    @unobserved
    def _is_mask(self, tensor: torch.Tensor, place: Place) -> bool:
        """A mask holds -inf on purpose, and so does what is computed from it."""
        values = plain(tensor)
        if values is None or not bool(values.max() < torch.inf):
            return False
        self._has_seen_mask |= _MASKING.search(line_at(place.location)) is not None
        return self._has_seen_mask


class BackwardWatch:
    """Hooks on some operations for the length of one backward pass. They only look."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._guilty: list[int] = []
        # The hooks get a position and not the node, which would then keep itself alive.
        hooks = [partial(_check_gradients, self._guilty, index) for index in range(len(nodes))]
        self._handles = [node.register_hook(hook) for node, hook in zip(nodes, hooks, strict=True)]

    def close(self) -> Node:
        """The first operation that made a non-finite gradient of finite ones, or None."""
        for handle in self._handles:
            handle.remove()
        return self._nodes[self._guilty[0]] if self._guilty else None


@contained
def _check_gradients(guilty: list[int], index: int, made: Sequence[object], given: Sequence[object]) -> None:
    if not guilty and False in map(is_finite, made) and False not in map(is_finite, given):
        guilty.append(index)
