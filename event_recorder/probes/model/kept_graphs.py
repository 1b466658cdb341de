"""The `kept_graphs` table: whether something keeps the autograd graphs of earlier steps."""

import weakref
from collections.abc import Iterable

from event_recorder.introspect.python.source import line_at
from event_recorder.introspect.torch.autograd import Node
from event_recorder.introspect.torch.operations import last_layer_before
from event_recorder.probes.model.places import Place
from event_recorder.runtime.rows import write_row

#: The graphs of a run's first steps are followed.
FOLLOWED_STEPS = 64


class _Witness:
    """Lives as long as the autograd node that it is left with."""

    def __init__(self, step: int) -> None:
        self.step = step


class KeptGraphs:
    def __init__(self) -> None:
        self._witnesses: weakref.WeakSet[_Witness] = weakref.WeakSet()

    def follow(self, root: Node, step: int) -> None:
        """The last layer's node outlives the step whether the loss, a multiple of it or the predictions are kept."""
        metadata = last_layer_before(root).metadata
        self._witnesses.add(metadata.setdefault("event_recorder.step", _Witness(step)))

    def write(self, step: int, unused: Iterable[Place]) -> None:
        """`unused` are the places that added to a graph, yet to no loss. A running sum is one of them."""
        alive = {witness.step for witness in self._witnesses} - {step}
        sums = (place.location for place in unused if "+" in line_at(place.location))
        write_row("kept_graphs", {"alive": len(alive), "location": next(sums, None) if len(alive) > 1 else None})
