"""Which layer and line made each operation of an autograd graph.

Autograd numbers operations in order, so noting the next number whenever the line or layer changes is enough.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from event_recorder.introspect.torch.autograd import Node, is_leaf, is_singular, next_number, number_of, operation
from event_recorder.schema import Row


class Place(NamedTuple):
    model: str | None = None
    layer: str | None = None
    location: str | None = None
    #: Inside an activation layer: the line that made the layer.
    made_at: str | None = None

    def columns(self) -> Row:
        return {"model": self.model, "layer": self.layer, "location": self.location}


NOWHERE = Place()


class Timeline:
    """The places of an inspected step."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._places: list[Place] = []

    def move_to(self, place: Place) -> None:
        number = next_number()
        if self._numbers and self._numbers[-1] == number:
            self._places[-1] = place
        else:
            self._numbers.append(number)
            self._places.append(place)

    def place_of(self, node: Node) -> Place:
        index = -1 if node is None or is_leaf(node) else bisect_right(self._numbers, number_of(node)) - 1
        return NOWHERE if index < 0 else self._places[index]

    def line_to_change(self, node: Node) -> str | None:
        place = self.place_of(node)
        return place.made_at or place.location

    def places_without(self, used: set[int]) -> Iterator[Place]:
        """Where operations were made, none of which has one of these numbers. The last comes first."""
        ends = [*self._numbers[1:], next_number()]
        for start, end, place in reversed(list(zip(self._numbers, ends, self._places, strict=True))):
            if start < end and used.isdisjoint(range(start, end)):
                yield place


class Blueprint:
    """An inspected step's graph, by which the operations of later steps are placed. It holds no part of the graph."""

    def __init__(self, nodes: Sequence[Node], timeline: Timeline) -> None:
        """`nodes` are breadth first."""
        ordered = sorted(nodes, key=number_of)
        self._operations = [operation(node) for node in ordered]
        self._places = [timeline.place_of(node) for node in ordered]
        #: The positions of the singular operations among `nodes`.
        self.singular = [index for index, node in enumerate(nodes) if is_singular(node)]

    def place_of(self, node: Node, nodes: Sequence[Node]) -> Place:
        """Graphs differ where loops do, so it is enough that they agree up to the node, or from it on."""
        ordered = sorted(nodes, key=number_of)
        if node not in ordered:
            return NOWHERE
        operations, index = [operation(each) for each in ordered], ordered.index(node)
        from_end = index - len(ordered)
        if operations[from_end:] == self._operations[from_end:]:
            return self._places[from_end]
        if operations[: index + 1] == self._operations[: index + 1]:
            return self._places[index]
        alike = {place for kind, place in zip(self._operations, self._places, strict=True) if kind == operations[index]}
        return alike.pop() if len(alike) == 1 else NOWHERE
