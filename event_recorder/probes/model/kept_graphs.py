"""Whether something keeps the autograd graphs of earlier steps: `live_graphs` in the `memory` table."""

import weakref
from collections.abc import Iterable

from event_recorder.introspect.python.source import line_at
from event_recorder.introspect.torch.autograd import Node, Witness, last_layer_before, witness_of
from event_recorder.probes.model.places import Place
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Row

#: The graphs of a run's first steps are followed.
FOLLOWED_STEPS = 64


class KeptGraphs:
    def __init__(self) -> None:
        self._witnesses: weakref.WeakSet[Witness] = weakref.WeakSet()

    def follow(self, root: Node, step: int) -> None:
        """The last layer's node outlives the step whether the loss, a multiple of it or the predictions are kept."""
        witness = witness_of(last_layer_before(root))
        witness.step = witness.step or step
        self._witnesses.add(witness)

    def write(self, step: int, unused: Iterable[Place]) -> None:
        """`unused` are the places that added to a graph, yet to no loss. A running sum is one of them."""
        alive = {witness.step for witness in self._witnesses} - {step}
        sums = (place.location for place in unused if "+" in line_at(place.location))
        row: Row = {"moment": "inspection", "live_graphs": len(alive)}
        if len(alive) > 1:
            row["location"] = next(sums, None)
        write_row("memory", row)
