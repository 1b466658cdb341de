"""The `operations` table's rows from an inspected step's autograd graph."""

from collections.abc import Sequence

from event_recorder.introspect.torch.autograd import Node, number_of, operation, shape_of_result
from event_recorder.introspect.torch.graphs import attention_in, loss_operations, operands_of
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
    for node, is_averaged in loss_operations(nodes):
        source, row = operands_of(node)
        row |= {"source": operation(source), "source_location": timeline.line_to_change(source)}
        write_row("operations", columns("loss", node) | row | {"shape": shape_of_result(node), "averaged": is_averaged})
