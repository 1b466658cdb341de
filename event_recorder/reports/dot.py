"""A workflow in Graphviz's dot language, and as a picture."""

import os
from itertools import pairwise
from pathlib import Path

import graphviz

from event_recorder.errors import RecorderError, SettingError
from event_recorder.schema import BUILTIN_EVENTS
from event_recorder.storage.reader import Reader
from event_recorder.text import duration, listing, plural, printable, shorten
from event_recorder.trace.wording import handler_label
from event_recorder.views.tables import each_process, main_process
from event_recorder.views.workflow import STEP, Flow, Node, Workflow, workflow_of

_AFTER_STEP = BUILTIN_EVENTS.index("ITERATION_COMPLETED")
#: Where custom events stand: most are fired from inside the step.
_CUSTOM = "(custom)"
_ORDER = [*BUILTIN_EVENTS[:_AFTER_STEP], STEP, _CUSTOM, *BUILTIN_EVENTS[_AFTER_STEP:]]
_ALWAYS_SHOWN = ("STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED")
_BLUE, _RED, _GREY = "#2166ac", "#c0392b", "#8a8f98"
_LEGEND = "solid: the write or run was observed    dashed: inferred from the code    red: out of order"


class WorkflowGraph(Workflow):
    """What `event_recorder.graph` returns."""

    def to_dot(self) -> str:
        """The graph in Graphviz's dot language. This needs no Graphviz program."""
        return str(_Drawing(self).dot.source)

    def render(self, kind: str) -> bytes:
        try:
            return bytes(_Drawing(self).dot.pipe(format=kind, quiet=True))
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


def graph_of(recording: Reader) -> WorkflowGraph:
    workflow = workflow_of(main_process(each_process(recording)))
    return WorkflowGraph(workflow.engines, workflow.nodes)


def event_order(event: str) -> int:
    """Where an event stands among those of a run."""
    return _ORDER.index(event if event in _ORDER else _CUSTOM)


class _Drawing:
    """A column for each engine, with edges for runs, stops and state between them."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow.with_metrics_merged()
        self._ids = {node: f"n{number}" for number, node in enumerate(self._workflow.nodes)}
        font = {"fontname": "Helvetica", "fontsize": "11"}
        layout = {"compound": "true", "newrank": "true", "ranksep": "0.12", "nodesep": "0.45", "pad": "0.2"}
        self.dot = graphviz.Digraph("workflow", graph_attr={**font, **layout, "label": _LEGEND, "fontcolor": "#555555"})
        self.dot.attr("node", **font, shape="box", height="0.28", margin="0.12,0.05")
        self.dot.attr("edge", **{**font, "fontsize": "10"}, arrowsize="0.7")
        for engine, name in workflow.engines.items():
            with self.dot.subgraph(name=f"cluster_{engine}") as cluster:
                cluster.attr(label=_label(name), style="rounded,filled", fillcolor="#f6f7f9", color="#c9ced6")
                cluster.attr(fontsize="14", fontcolor="black")
                self._draw_engine(cluster, engine)
        with self.dot.subgraph(graph_attr={"rank": "same"}) as top:
            for engine in workflow.engines:
                top.node(f"e{engine}_STARTED")
        for node in self._workflow.nodes:
            self._draw_runs_and_stops(node)
        self._draw_flows()

    def _draw_engine(self, cluster: graphviz.Digraph, engine: int) -> None:
        own = [node for node in self._workflow.nodes if node.engine == engine]
        events = dict.fromkeys([*(node.event for node in own), *_ALWAYS_SHOWN])
        column = []
        for number, event in enumerate(sorted(events, key=event_order)):
            if event != STEP:
                column.append(f"e{engine}_{event if event in _ALWAYS_SHOWN else number}")
                look = {"style": "filled", "fillcolor": "#39424e", "fontcolor": "white", "fontsize": "10"}
                cluster.node(column[-1], _label(event), group=str(engine), **look)
            for node in (node for node in own if node.event == event):
                column.append(self._ids[node])
                cluster.node(
                    column[-1], _label(*_lines(node), *self._unknown_reads(node)), group=str(engine), **_look(node)
                )
        for above, below in pairwise(column):
            stretches = below == f"e{engine}_COMPLETED"  # to below a handler that stops this engine
            cluster.edge(above, below, color=_GREY, weight="10" if stretches else "50", arrowsize="0.5")

    def _unknown_reads(self, node: Node) -> list[str]:
        """In place of an edge from each metric, most of which would be wrong."""
        return [
            "reads metrics" if engine == node.engine else f"reads metrics of {name}"
            for engine, name in self._workflow.engines.items()
            if node.reads_unknown_metrics(engine) and len(self._workflow.metric_writers(engine)) > 1
        ]

    def _draw_runs_and_stops(self, node: Node) -> None:
        source, engines = self._ids[node], self._workflow.engines
        for engine, observed in node.runs.items():
            if engine in engines:
                look = {"style": _style(observed), "lhead": f"cluster_{engine}", "labeldistance": "2.2"}
                self.dot.edge(source, f"e{engine}_STARTED", taillabel="  runs", constraint="false", **look)
        for (engine, key), observed in node.writes.items():
            if key == "should_terminate" and engine in engines:
                look = {"style": _style(observed), "color": _BLUE, "fontcolor": _BLUE}
                self.dot.edge(source, f"e{engine}_COMPLETED", " stops ", constraint=str(engine != node.engine), **look)

    def _draw_flows(self) -> None:
        for flow in self._workflow.flows():
            if not _is_worth_an_edge(flow):
                continue
            lines = [f" {listing(flow.keys)} "]
            color = _GREY if flow.keys == ["output"] else _BLUE
            if flow.stale:
                lines.append(" read before it is written ")
                color = _RED
            look = {"style": _style(flow.observed), "color": color, "fontcolor": color}
            ends = self._ids[flow.writer], self._ids[flow.reader]
            self.dot.edge(*ends, _label(*lines), constraint="false", penwidth="2" if flow.stale else "1", **look)


def _is_worth_an_edge(flow: Flow) -> bool:
    if flow.stale:
        return True
    if flow.keys == ["output"]:
        # Every metric reads the output, and a framework's handlers pass it from one to the next.
        return flow.writer.event == STEP and not flow.reader.is_metric
    return flow.certain


def _lines(node: Node) -> list[str]:
    if node.event == STEP:
        lines = [f"step: {node.name}"]
    elif node.is_metric:
        keys = listing(key.removeprefix("metrics.") for _, key in node.writes if key.startswith("metrics."))
        lines = [": ".join(filter(None, [node.name.removesuffix(".completed"), keys]))]
    else:
        lines = [handler_label(node.name, node.location)]
    if node.filter:
        lines.append(node.filter)
    if node.calls is not None:
        lines.append(f"{plural(node.calls, 'call')}, {duration(node.seconds)}" if node.calls else "never ran")
    return lines


def _look(node: Node) -> dict[str, str]:
    if node.calls == 0:
        return {"style": "rounded,dashed", "fontcolor": _GREY, "color": _GREY}
    fill = "white"
    if node.event == STEP:
        fill = "#dbe9f6"
    elif node.is_metric:
        fill = "#e3f4ec"
    return {"style": "rounded,filled", "fillcolor": fill}


def _style(observed: bool) -> str:
    return "solid" if observed else "dashed"


def _label(*lines: str) -> str:
    """Dot would read a backslash as an escape, `&amp;` as an entity and `<...>` as HTML."""
    escaped = (graphviz.escape(shorten(printable(line), 80).replace("&", "&amp;")) for line in lines)
    label: str = graphviz.nohtml("\\n".join(escaped))
    return label
