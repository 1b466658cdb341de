"""`graph`: the workflow of an engine that has not run, or of a recording."""

from typing import Any

from event_recorder.identity import callable_name, engine_ids
from event_recorder.recording import Recording
from event_recorder.reports.dot import WorkflowGraph, graph_of
from event_recorder.schema import event_name
from event_recorder.views.workflow import STEP, Node


def graph(source: Any) -> WorkflowGraph:
    """The workflow graph of an engine, with the engines that its handlers refer to, or of a `Recording`.

    An engine's graph is inferred from the source of its handlers; none of them is called.
    """
    if isinstance(source, Recording):
        return graph_of(source)
    if not hasattr(source, "add_event_handler"):
        raise TypeError(f"graph() needs an Ignite engine or a Recording, not {type(source).__name__}")
    from event_recorder.probes.engine.registrations import survey
    from event_recorder.probes.engines import name_of

    found = WorkflowGraph({}, [])
    engines = [source]
    for engine in engines:
        number = engine_ids(engine)
        found.engines[number] = name_of(engine, afresh=True)
        for event, function, filter_text, accesses in survey(engine):
            node = Node(number, STEP if event is None else event_name(event), callable_name(function), filter_text)
            if event is None:
                node.infer("write", number, "output")
            for access in (access for access in accesses if access.engine is not None):
                node.infer(access.kind, engine_ids(access.engine), access.key or "")
                if all(access.engine is not known for known in engines):
                    engines.append(access.engine)
            found.nodes.append(node)
    return found
