"""The `operations` table's rows from an inspected step's autograd graph."""

from collections.abc import Sequence

from event_recorder.introspect.torch.autograd import Node, number_of, operation, shape_of_result
from event_recorder.introspect.torch.graphs import attention_in, loss_operations
from event_recorder.introspect.torch.tensors import unobserved
from event_recorder.probes.emit import emit_values
from event_recorder.probes.model.places import Timeline
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.stream import Site
from event_recorder.schema import Row
from event_recorder.stats.layers import sees_next

_MAX_ATTENTION = 128


@unobserved
def write_operations(nodes: Sequence[Node], timeline: Timeline) -> None:
    def columns(role: str, node: Node) -> Row:
        return {"role": role, "operation": operation(node), **timeline.place_of(node).columns()}

    for attention in sorted(attention_in(nodes), key=lambda each: number_of(each.node))[:_MAX_ATTENTION]:
        site = Site("operations", columns("attention", attention.node) | {"shape": [attention.length] * 2})
        if attention.is_causal or attention.weights is None:
            emit_values(site, [float(not attention.is_causal)])
        else:
            emit_values(site, [sees_next(attention.weights, attention.floor, attention.length)])
    for each in loss_operations(nodes):
        source_place = timeline.place_of(each.source)
        operands = {
            "shape": shape_of_result(each.node),
            "source": operation(each.source),
            "source_location": source_place.made_at or source_place.location,
            "input_shape": each.input_shape,
            "other_shape": each.other_shape,
            "other_has_graph": each.other_has_graph,
            "averaged": each.averaged,
        }
        write_row("operations", columns("loss", each.node) | operands)
