"""The `nonfinite_origins` table. Every step is watched, at the price of reading its loss."""

import math
from collections.abc import Sequence

import torch

from event_recorder.introspect.torch.autograd import Node, is_singular, nearest_nodes, node_of, operation
from event_recorder.introspect.torch.compiler import compiles_backward
from event_recorder.introspect.torch.nonfinite import Origin, forward_origin, is_finite
from event_recorder.introspect.torch.tensors import host_number
from event_recorder.probes.model.places import NOWHERE, Blueprint, Place
from event_recorder.probes.model.watches import BackwardWatch, ForwardWatch
from event_recorder.probes.run import Run
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Row
from event_recorder.stats.columns import MAX, MIN
from event_recorder.stats.summary import summarise

#: Once a run has gone non-finite, as a rule it stays so.
_MAX_ROWS = 8
#: In every backward pass on the host, so many singular operations are hooked, among so many nearest to the loss.
_MAX_HOOKED, _NEAREST = 4, 64


class Origins:
    """Of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rows = 0
        #: A step gets one row: what turns non-finite later in it merely follows.
        self._last_iteration: int | None = None
        #: While a backward pass is watched: the watch, and what places its operations.
        self._backward: tuple[BackwardWatch, list[Node], Blueprint] | None = None

    def before_backward(
        self, roots: Sequence[torch.Tensor], blueprint: Blueprint | None, watch: ForwardWatch | None
    ) -> None:
        """With a `watch`, the user has asked for this step: all its operations are hooked, on any device."""
        if self._rows >= _MAX_ROWS or not roots:
            return
        loss = host_number(roots[0])
        is_broken = loss is not None and not math.isfinite(loss)
        if watch:
            is_broken = is_finite(roots[0]) is False
        if is_broken:
            self._trace_forward(node_of(roots[0]), blueprint, watch)
        elif blueprint is not None and (watch or (loss is not None and blueprint.singular)):
            self._hook([node_of(root) for root in roots], blueprint, everything=watch is not None)

    def _trace_forward(self, root: Node, blueprint: Blueprint | None, watch: ForwardWatch | None) -> None:
        origin = root and forward_origin(root)
        if watch and watch.birth and (origin is None or origin.cause in ("constant", "earlier")):
            self.note_birth(watch)
        elif origin is not None:
            place = NOWHERE if blueprint is None else blueprint.place_of(origin.node, nearest_nodes([root]))
            self._write(self._forward_row(origin, place))

    def _forward_row(self, origin: Origin, place: Place) -> Row:
        row = {"direction": "forward", **place.columns(), "operation": operation(origin.node), "cause": origin.cause}
        if origin.cause == "parameter":
            slot = self._run.models.slots().get(id(origin.parameter))
            return row | {"detail": slot and slot.name}
        if origin.cause == "constant":
            return row
        ranges = summarise(origin.operands).result()[:, [MIN, MAX]]
        return row | {"detail": " and ".join(f"{low:.3g} to {high:.3g}" for low, high in ranges) or None}

    def note_birth(self, watch: ForwardWatch) -> None:
        if watch.birth is not None:
            self._write(watch.birth)

    def _hook(self, roots: list[Node], blueprint: Blueprint, *, everything: bool) -> None:
        if compiles_backward():
            return
        if everything:
            chosen = nearest_nodes(roots)
        else:
            positions = [index for index in blueprint.singular[:_MAX_HOOKED] if index < _NEAREST]
            near = nearest_nodes(roots, max(positions, default=-1) + 1)
            chosen = [near[index] for index in positions if index < len(near) and is_singular(near[index])]
        if chosen:
            self._backward = BackwardWatch(chosen), roots, blueprint

    def after_backward(self) -> None:
        if self._backward is None:
            return
        (watch, roots, blueprint), self._backward = self._backward, None
        if (node := watch.close()) is not None:
            place = blueprint.place_of(node, nearest_nodes(roots)).columns()
            self._write({"direction": "backward", **place, "operation": operation(node), "cause": "operation"})

    def _write(self, row: Row) -> None:
        if self._rows < _MAX_ROWS and self._last_iteration != self._run.iteration:
            self._rows += 1
            self._last_iteration = self._run.iteration
            write_row("nonfinite_origins", row)
