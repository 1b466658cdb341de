"""A workflow: engines, events, handlers, and the state that flows between them. reports/dot.py draws it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, cycle
from typing import NamedTuple

import pyarrow.compute as pc

from event_recorder.schema import ENGINE_KEYS
from event_recorder.views.runs import engine_names, engine_runs, registrations, run_calls
from event_recorder.views.tables import IN_ENGINE, Row, Tables, grouped, view
from event_recorder.views.times import HANDLER, handler_costs

#: Stands for an event, between ITERATION_STARTED and ITERATION_COMPLETED.
STEP = "(step)"
#: An engine's id, and a key of its state.
Key = tuple[int, str]
#: An engine's id, an event, and a `handler_id`.
HandlerKey = tuple[int, str, int]


@dataclass(eq=False)
class Node:
    """A handler on an event, or an engine's step."""

    engine: int
    event: str
    name: str
    filter: str | None = None
    #: None in a graph that was built before anything ran.
    calls: int | None = None
    seconds: float = 0.0
    reads: set[Key] = field(default_factory=set)
    #: For each key written, and each engine run: whether that was observed.
    writes: dict[Key, bool] = field(default_factory=dict)
    runs: dict[int, bool] = field(default_factory=dict)
    location: str | None = None
    #: It stands for all the handlers of a metric.
    is_metric: bool = False

    def infer(self, access: str, engine: int, key: str) -> None:
        if access == "read":
            self.reads.add((engine, key))
        elif access == "write":
            self.writes.setdefault((engine, key), False)
        elif access == "run":
            self.runs.setdefault(engine, False)

    def metrics_read(self, engine: int) -> set[str]:
        return {key for owner, key in self.reads if owner == engine and _is_metric_key(key)}

    def reads_unknown_metrics(self, engine: int) -> bool:
        """It takes the engine's metrics as a whole, or by a key that its source does not show."""
        return self.metrics_read(engine) == {"metrics"}

    def may_read(self, key: Key) -> bool:
        engine, name = key
        if name == "metrics":
            return bool(self.metrics_read(engine))
        return key in self.reads or (_is_metric_key(name) and self.reads_unknown_metrics(engine))


class Flow(NamedTuple):
    writer: Node
    reader: Node
    keys: list[str]
    observed: bool
    #: The reader runs before the writer.
    stale: bool
    #: False where the reader takes some of several metrics, and it is not known which.
    certain: bool


@dataclass
class Workflow:
    engines: dict[int, str]
    #: Within one event, in the order of calling.
    nodes: list[Node]

    def flows(self) -> Iterator[Flow]:
        for writer in self.nodes:
            written = [key for key in writer.writes if key[1] == "output" or key[1] not in ENGINE_KEYS]
            for reader in self.nodes if written else ():
                keys = [key for key in written if reader.may_read(key)]
                if keys and reader is not writer:
                    observed = any(writer.writes[key] for key in keys)
                    certain = any(key in reader.reads or len(self.metric_writers(key[0])) == 1 for key in keys)
                    stale = self._runs_before(reader, writer)
                    yield Flow(writer, reader, [name for _, name in keys], observed, stale, certain)

    def metric_writers(self, engine: int) -> list[Node]:
        return [
            node for node in self.nodes if any(owner == engine and _is_metric_key(key) for owner, key in node.writes)
        ]

    def _runs_before(self, reader: Node, writer: Node) -> bool:
        """Whether, on the reader's event, the writer comes only later: itself, or in an engine that is run there."""
        neighbours = [node for node in self.nodes if (node.engine, node.event) == (reader.engine, reader.event)]
        causes = [at for at, node in enumerate(neighbours) if node is writer or writer.engine in node.runs]
        keeps_its_own = any(key in writer.reads for key in writer.writes)
        return bool(causes) and neighbours.index(reader) < causes[0] and not keeps_its_own

    def with_metrics_merged(self) -> "Workflow":
        """Ignite attaches a metric as three handlers. Here it is one node, where its result is written."""
        nodes = [replace(node, reads=set(node.reads), writes=dict(node.writes)) for node in self.nodes]
        merged: set[Node] = set()
        for engine in self.engines:
            merged |= _merge_metrics([node for node in nodes if node.engine == engine])
        return Workflow(self.engines, [node for node in nodes if node not in merged])


def _is_metric_key(key: str) -> bool:
    return key.partition(".")[0] == "metrics"


def _merge_metrics(nodes: list[Node]) -> set[Node]:
    """Adds the resets and updates of one engine's metrics to their results, and returns them."""
    by_name = grouped(nodes, "name")
    classes = [name.removesuffix(".iteration_completed") for name in by_name if name.endswith(".iteration_completed")]
    # The operands of `precision * recall` are updated, but have no result of their own.
    formulas = by_name.get("MetricsLambda.completed", [])
    merged = set()
    for metric_class in classes:
        results = by_name.get(f"{metric_class}.completed", [])
        for method in ("started", "iteration_completed"):
            parts = by_name.get(f"{metric_class}.{method}", [])
            for part, result in zip(parts, chain(results, cycle(formulas)), strict=False):
                result.seconds += part.seconds
                result.reads |= part.reads
                result.is_metric = True
                merged.add(part)
    for formula in formulas:
        formula.is_metric = True
    for node in nodes:
        if node.is_metric:
            node.reads = {key for key in node.reads if not _is_metric_key(key[1])}
    return merged


@view
def accesses(tables: Tables) -> list[Row]:
    """What each handler and step may read, write and run, as its source shows."""
    return tables.rows("accesses")


def workflow_of(tables: Tables) -> Workflow:
    nodes, by_attachment = _handler_nodes(tables)
    steps = _step_nodes(tables)
    _add_state(tables, by_attachment, steps)
    _add_runs(tables, by_attachment)
    names = engine_names(tables)
    order = dict.fromkeys([*(run.engine_id for run in engine_runs(tables)), *names])
    return Workflow({engine: names[engine] for engine in order}, [*nodes, *steps])


def _handler_nodes(tables: Tables) -> tuple[list[Node], dict[HandlerKey, Node]]:
    """Handlers made anew in a loop, at one place, are one node."""
    nodes: dict[tuple[int, str, str, str | int], Node] = {}
    by_attachment: dict[HandlerKey, Node] = {}
    for row in (row for row in registrations(tables) if row.action == "attached"):
        identity = row.seq if row.parent_seq is None else row.location
        new = Node(row.target_engine_id, row.event, row.handler, row.filter, calls=0, location=row.location)
        node = nodes.setdefault((new.engine, new.event, new.name, identity), new)
        by_attachment.setdefault((new.engine, new.event, row.handler_id), node)
        if row.duplicate_of == row.handler_id:
            node.calls = None  # its calls are counted with the first
    for key, cost in handler_costs(tables).items():
        if (found := by_attachment.get(key)) is not None:
            found.calls = (found.calls or 0) + cost.calls
            found.seconds += cost.total_s
    return list(nodes.values()), by_attachment


def _step_nodes(tables: Tables) -> list[Node]:
    nodes = []
    for step in tables.totals("steps", ["engine_id", "function"], calls=("seq", "count"), ns=("duration_ns", "sum")):
        node = Node(step.engine_id, STEP, step.function, calls=step.calls, seconds=(step.ns or 0) / 1e9)
        node.writes[step.engine_id, "output"] = "state" in tables.reader.channels
        nodes.append(node)
    return nodes


def _add_state(tables: Tables, by_attachment: dict[HandlerKey, Node], steps: list[Node]) -> None:
    handlers: dict[tuple[int, int], list[Node]] = {}
    for (engine, _, handler_id), node in by_attachment.items():
        handlers.setdefault((engine, handler_id), []).append(node)

    def nodes_of(row: Row) -> list[Node]:
        as_step = [node for node in steps if (node.engine, node.name) == (row.engine_id, row.handler)]
        return handlers.get((row.engine_id, row.handler_id), as_step) if row.target_engine_id is not None else []

    by = ["engine_id", "handler", "handler_id", "target_engine_id", "key"]
    for row in tables.totals("state_changes", by, IN_ENGINE & (pc.field("key") != "output")):
        for node in nodes_of(row):
            node.writes[row.target_engine_id, row.key] = True
    for row in accesses(tables):
        for node in nodes_of(row):
            node.infer(row.access, row.target_engine_id, row.key)


def _add_runs(tables: Tables, by_attachment: dict[HandlerKey, Node]) -> None:
    calls = tables.rows("handlers", HANDLER, seq={row.parent_seq for row in run_calls(tables)})
    callers = {call.seq: by_attachment.get((call.engine_id, call.event, call.handler_id)) for call in calls}
    for row in run_calls(tables):
        if node := callers.get(row.parent_seq):
            node.runs[row.engine_id] = True
