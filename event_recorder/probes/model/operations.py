"""The `loss_operations`, `attention` and `singular_operations` tables, from an inspected step's autograd graph."""

from collections.abc import Mapping, Sequence

from event_recorder.introspect.torch.autograd import Node, operation
from event_recorder.introspect.torch.loss_graph import attention_in, loss_operations, operand_of
from event_recorder.introspect.torch.modules import Slot
from event_recorder.introspect.torch.operations import axis_of, number_of, parameters_feeding, shape_of_result
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.probes.emit import emit
from event_recorder.probes.model.places import Timeline
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.stream import Site
from event_recorder.stats.layers import sees_next
from event_recorder.stats.numbers import Numbers
from event_recorder.stats.summary import MAX, MIN, summarise

_MAX_ATTENTION = 128
_MAX_SINGULAR = 256


@unobserved
def write_loss_operations(roots: Sequence[Node], timeline: Timeline, batch_size: int | None) -> None:
    found = loss_operations(roots)
    if not found:
        return
    rows = []
    for each in found:
        source_place = timeline.place_of(each.source)
        rows.append(
            {
                "operation": operation(each.node),
                "location": timeline.place_of(each.node).location,
                "shape": shape_of_result(each.node),
                "axis": axis_of(each.node),
                "source": operation(each.source),
                "source_location": source_place.made_at or source_place.location,
                "source_axis": axis_of(each.source),
                "input_shape": each.input_shape,
                "other_shape": each.other_shape,
                "other_has_graph": each.other_has_graph,
                "averaged": each.averaged,
                "batch_size": batch_size,
            }
        )
    numbers = summarise([operand_of(each.node) for each in found])
    numbers.then.append(lambda values: values[:, [MIN, MAX]])
    emit(Site("loss_operations", *rows), numbers)


@unobserved
def write_attention(nodes: Sequence[Node], timeline: Timeline) -> None:
    found = sorted(attention_in(nodes), key=lambda each: number_of(each.node))[:_MAX_ATTENTION]
    if not found:
        return
    rows, numbers = [], Numbers(len(found), 1)
    for index, each in enumerate(found):
        rows.append(timeline.place_of(each.node).columns() | {"operation": operation(each.node), "length": each.length})
        if each.is_causal or each.weights is None:
            numbers.put((index, 0), float(not each.is_causal))
        else:
            numbers.put((index, 0), sees_next(each.weights, each.floor, each.length))
    emit(Site("attention", *rows), numbers)


def write_singular_operations(
    nodes: Sequence[Node], timeline: Timeline, slots: Mapping[int, Slot], written: set[object]
) -> None:
    """`written` holds those that the run has rows for."""
    for node in nodes:
        key = operation(node), timeline.place_of(node)
        if key in written or len(written) >= _MAX_SINGULAR:
            continue
        written.add(key)
        names = (slots[id(tensor)].name for tensor in parameters_feeding(node) if id(tensor) in slots)
        write_row("singular_operations", key[1].columns() | {"operation": key[0], "parameter": next(names, None)})
