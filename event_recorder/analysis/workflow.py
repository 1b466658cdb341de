"""The workflow graph: engines, events, handlers, and the state that flows between them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import graphviz
import pyarrow.compute as pc

from event_recorder.analysis.reduce import totals
from event_recorder.analysis.timing import engine_names, handler_times
from event_recorder.errors import RecorderError, SettingError
from event_recorder.schema import BUILTIN_EVENTS, ENGINE_KEYS
from event_recorder.storage.reader import Reader
from event_recorder.text import duration, listing, plural, printable, shorten

#: Stands for an event, between ITERATION_STARTED and ITERATION_COMPLETED.
STEP = "(step)"
_ORDER = [*BUILTIN_EVENTS[: BUILTIN_EVENTS.index("ITERATION_COMPLETED")], STEP, None]
_ORDER += BUILTIN_EVENTS[BUILTIN_EVENTS.index("ITERATION_COMPLETED") :]
_ALWAYS_SHOWN = ("STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED")
_BLUE, _RED, _GREY = "#2166ac", "#c0392b", "#8a8f98"
#: An engine's id, and a key of its state.
Key = tuple[int, str]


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

    def infer(self, access: str, engine: int, key: str) -> None:
        if access == "read":
            self.reads.add((engine, key))
        elif access == "write":
            self.writes.setdefault((engine, key), False)
        elif access == "run":
            self.runs.setdefault(engine, False)


@dataclass
class Graph:
    engines: dict[int, str]
    #: Within one event, in the order of calling.
    nodes: list[Node]

    def to_dot(self) -> str:
        """The graph in Graphviz's dot language. This needs no Graphviz program."""
        return str(self._draw().source)

    def render(self, kind: str) -> bytes:
        try:
            return bytes(self._draw().pipe(format=kind, quiet=True))
        except graphviz.ExecutableNotFound:
            how = "`apt install graphviz`, `brew install graphviz` or `conda install graphviz`"
            raise RecorderError(
                f"{kind.upper()} needs Graphviz's dot program: {how}. Dot text needs nothing."
            ) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write dot text or a picture, by the file's suffix."""
        path = Path(path).expanduser()
        kind = path.suffix.lower().lstrip(".")
        if kind not in ("dot", "gv", "svg", "png", "pdf"):
            raise SettingError(f"{path.name} does not end in .dot, .svg, .png or .pdf")
        path.write_bytes(self.to_dot().encode() if kind in ("dot", "gv") else self.render(kind))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.render("svg").decode(), "text/plain": repr(self)}
        except RecorderError as error:
            return {"text/plain": f"{error}\n\n{self.to_dot()}"}

    def __repr__(self) -> str:
        return f"<Graph of {listing(self.engines.values())}: {plural(len(self.nodes), 'node')}>"

    def _draw(self) -> graphviz.Digraph:
        font = {"fontname": "Helvetica", "fontsize": "11"}
        legend = "solid: the write or run was observed    dashed: inferred from the code    red: out of order"
        layout = {"compound": "true", "newrank": "true", "ranksep": "0.12", "nodesep": "0.45", "pad": "0.2"}
        dot = graphviz.Digraph("workflow", graph_attr={**font, **layout, "label": legend, "fontcolor": "#555555"})
        dot.attr("node", **font, shape="box", height="0.28", margin="0.12,0.05")
        dot.attr("edge", **{**font, "fontsize": "10"}, arrowsize="0.7")
        ids = {node: f"n{number}" for number, node in enumerate(self.nodes)}
        for engine, name in self.engines.items():
            with dot.subgraph(name=f"cluster_{engine}") as cluster:
                cluster.attr(label=_label(name), style="rounded,filled", fillcolor="#f6f7f9", color="#c9ced6")
                cluster.attr(fontsize="14", fontcolor="black")
                self._draw_engine(cluster, engine, ids)
        with dot.subgraph(graph_attr={"rank": "same"}) as top:
            for engine in self.engines:
                top.node(f"e{engine}_STARTED")
        for node in self.nodes:
            for engine, observed in node.runs.items():
                if engine in self.engines:
                    look = {
                        "style": "solid" if observed else "dashed",
                        "lhead": f"cluster_{engine}",
                        "labeldistance": "2.2",
                    }
                    dot.edge(ids[node], f"e{engine}_STARTED", taillabel="  runs", constraint="false", **look)
            for (engine, key), observed in node.writes.items():
                if key == "should_terminate" and engine in self.engines:
                    look = {"style": "solid" if observed else "dashed", "color": _BLUE, "fontcolor": _BLUE}
                    dot.edge(
                        ids[node], f"e{engine}_COMPLETED", " stops ", constraint=str(engine != node.engine), **look
                    )
        for writer, reader, keys, observed in self._flows():
            stale = self._runs_before(reader, writer)
            color = _RED if stale else _GREY if keys == ["output"] else _BLUE
            label = _label(f" {listing(keys)} ", *[" read before it is written "] * stale)
            look = {"style": "solid" if observed else "dashed", "color": color, "fontcolor": color}
            dot.edge(ids[writer], ids[reader], label, constraint="false", penwidth="2" if stale else "1", **look)
        return dot

    def _draw_engine(self, cluster: graphviz.Digraph, engine: int, ids: dict[Node, str]) -> None:
        own = [node for node in self.nodes if node.engine == engine]
        events = dict.fromkeys([*(node.event for node in own), *_ALWAYS_SHOWN])
        chain = []
        for number, event in enumerate(sorted(events, key=lambda e: _ORDER.index(e if e in _ORDER else None))):
            if event != STEP:
                chain.append(f"e{engine}_{event if event in _ALWAYS_SHOWN else number}")
                cluster.node(
                    chain[-1],
                    _label(event),
                    style="filled",
                    fillcolor="#39424e",
                    fontcolor="white",
                    fontsize="10",
                    group=str(engine),
                )
            for node in (node for node in own if node.event == event):
                chain.append(ids[node])
                facts = [node.filter] if node.filter else []
                if node.calls is not None:
                    facts.append(
                        f"{plural(node.calls, 'call')}, {duration(node.seconds)}" if node.calls else "never ran"
                    )
                look = {"style": "rounded,filled", "fillcolor": "#dbe9f6" if event == STEP else "white"}
                look |= {"style": "rounded,dashed", "fontcolor": _GREY, "color": _GREY} if node.calls == 0 else {}
                name = f"step: {node.name}" if event == STEP else node.name
                cluster.node(chain[-1], _label(name, *facts), group=str(engine), **look)
        for above, below in pairwise(chain):
            stretches = below == f"e{engine}_COMPLETED"  # to below a handler that stops this engine
            cluster.edge(above, below, color=_GREY, weight="10" if stretches else "50", arrowsize="0.5")

    def _flows(self) -> Iterator[tuple[Node, Node, list[str], bool]]:
        for writer in self.nodes:
            writes = {
                key: seen for key, seen in writer.writes.items() if key[1] == "output" or key[1] not in ENGINE_KEYS
            }
            for reader in self.nodes if writes else ():
                keys = [key for key in writes if any(_overlap(key, read) for read in reader.reads)]
                if keys and reader is not writer:
                    yield writer, reader, [name for _, name in keys], any(writes[key] for key in keys)

    def _runs_before(self, reader: Node, writer: Node) -> bool:
        """Whether, on the reader's event, the writer comes only later: itself, or in an engine that is run there."""
        neighbours = [node for node in self.nodes if (node.engine, node.event) == (reader.engine, reader.event)]
        causes = [at for at, node in enumerate(neighbours) if node is writer or writer.engine in node.runs]
        keeps_its_own = any(key in writer.reads for key in writer.writes)
        return bool(causes) and neighbours.index(reader) < causes[0] and not keeps_its_own


def _overlap(a: Key, b: Key) -> bool:
    return a[0] == b[0] and (a[1] == b[1] or ("metrics" in (a[1], b[1]) and a[1].split(".")[0] == b[1].split(".")[0]))


def _label(*lines: str) -> Any:
    """Dot would read a backslash as an escape, `&amp;` as an entity and `<...>` as HTML."""
    escaped = (graphviz.escape(shorten(printable(line), 80).replace("&", "&amp;")) for line in lines)
    return graphviz.nohtml("\\n".join(escaped))


def graph_of(recording: Reader) -> Graph:
    """The graph of the first process. Handlers made anew in a loop, at one place, are one node."""
    reader = recording.each_process()[0]
    nodes: dict[tuple[Any, ...], Node] = {}
    by_id: dict[tuple[Any, ...], Node] = {}
    for row in reader.arrow("registrations", filters=[("action", "==", "attached")]).to_pylist():
        engine, event = row["target_engine_id"], row["event"]
        identity = row["location"] if row["parent_seq"] is not None else row["seq"]
        node = nodes.setdefault(
            (engine, event, row["handler"], identity), Node(engine, event, row["handler"], row["filter"], 0)
        )
        by_id.setdefault((engine, event, row["handler_id"]), node)
        if row["duplicate_of"] == row["handler_id"]:
            node.calls = None  # its calls are counted with the first
    for times in handler_times(reader).itertuples():
        if (found := by_id.get((times.engine_id, times.event, times.handler_id))) is not None:
            found.calls, found.seconds = (found.calls or 0) + times.calls, found.seconds + times.total_s

    steps: dict[str, list[Node]] = {}
    results: Any = {"calls": ("seq", "count"), "ns": ("duration_ns", "sum")}
    for step in totals(reader, "steps", ["engine_id", "function"], results).fillna({"ns": 0}).itertuples():
        node = nodes[step.engine_id, step.function] = Node(
            step.engine_id, STEP, step.function, None, step.calls, step.ns / 1e9
        )
        node.writes[step.engine_id, "output"] = "state" in reader.channels
        steps.setdefault(step.function, []).append(node)
    _add_state(reader, by_id, steps)
    names = engine_names(reader)
    order = dict.fromkeys([*reader.table("runs", ["engine_id"]).engine_id.tolist(), *names])
    return Graph({engine: names[engine] for engine in order}, list(nodes.values()))


def _add_state(reader: Reader, by_id: dict[tuple[Any, ...], Node], steps: dict[str, list[Node]]) -> None:
    def nodes_of(row: Any) -> list[Node]:
        own = [
            node for (engine, _, number), node in by_id.items() if (engine, number) == (row.engine_id, row.handler_id)
        ]
        return own or [node for node in steps.get(row.handler, []) if node.engine == row.engine_id]

    key = ["engine_id", "handler", "handler_id", "target_engine_id", "key"]
    first: Any = {"seq": ("seq", "min")}
    for row in totals(reader, "state_changes", key, first, pc.field("key") != "output").dropna().itertuples():
        for node in nodes_of(row):
            node.writes[row.target_engine_id, row.key] = True
    targeted = pc.field("target_engine_id").is_valid() & pc.field("engine_id").is_valid()
    for row in totals(reader, "accesses", [*key, "access"], first, targeted).itertuples():
        for node in nodes_of(row):
            node.infer(row.access, row.target_engine_id, row.key)
    runs = reader.table("runs", ["parent_seq", "engine_id"], pc.field("parent_seq").is_valid())
    callers = reader.table(
        "handlers", ["seq", "engine_id", "event", "handler_id"], pc.field("seq").isin(runs.parent_seq.tolist() or [-1])
    )
    for row in runs.merge(callers, left_on="parent_seq", right_on="seq", suffixes=("_run", "")).itertuples():
        if (node := by_id.get((row.engine_id, row.event, row.handler_id))) is not None:  # type: ignore[assignment]
            node.runs[row.engine_id_run] = True
