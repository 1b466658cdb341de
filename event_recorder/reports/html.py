"""One self-contained page about a run."""

import base64
import io
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import Any

from event_recorder import analysis, text
from event_recorder.analysis.plots.common import height_for_rows
from event_recorder.analysis.plots.layers import default_engine
from event_recorder.analysis.plots.lines import draw_panels, metric_names
from event_recorder.errors import RecorderError, optional
from event_recorder.reports import learning, overview
from event_recorder.reports.dot import graph_of
from event_recorder.reports.trace import ProcessTrace, trace_end
from event_recorder.storage.reader import Reader
from event_recorder.trace import wording
from event_recorder.trace.layers import layer_table
from event_recorder.views.series import metric_series
from event_recorder.views.tables import Tables, each_process, main_process

_TRACE_LINES = 400
_TRACE_ITERATIONS = 20_000


def _data_url(kind: str, content: bytes) -> str:
    """As an image, even an SVG can run nothing and load nothing."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(tables: Tables, plot: Callable[..., object], height: float = 2.8, **options: object) -> str:
    figure = optional("matplotlib.figure").Figure(figsize=(10, height), layout="constrained")
    plot(tables, ax=figure.subplots(), **options)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=150)
    return _data_url("png", picture.getvalue())


def _plot_metric_panels(tables: Tables, ax: Any) -> None:
    figure = ax.figure
    figure.clear()
    overlay = {"": metric_series(tables)}
    draw_panels(figure, overlay, metric_names(overlay))


def _layers(tables: Tables) -> dict[str, object] | None:
    """The plot, and the table of one step: the first with a value that is not finite, else the latest."""
    rows = analysis.layers(tables.reader)
    if rows.empty:
        return None
    broken = rows[rows.nonfinite.fillna(0) > 0]
    engine = broken.engine.iloc[0] if len(broken) else default_engine(rows)
    rows = rows[rows.engine == engine]
    step = broken.iloc[0] if len(broken) else rows.iloc[-1]
    key = ["engine_id", "engine_run", "iteration"]
    count = len(rows[rows.is_leaf].drop_duplicates(["model", "layer"]))
    return {
        "picture": _picture(tables, analysis.plot_layers, height_for_rows(count), engine=engine),
        "step": f"{engine}, iteration {step.iteration}",
        "table": layer_table(overview.records(rows.merge(rows.loc[[step.name], key])), whole=False),
    }


def _workflow(reader: Reader) -> dict[str, str]:
    graph = graph_of(reader)
    try:
        return {"picture": _data_url("svg+xml", graph.render("svg"))}
    except RecorderError as error:
        return {"problem": str(error), "dot": graph.to_dot()}


def render_report(recording: Reader) -> str:
    jinja2 = optional("jinja2")
    optional("matplotlib")
    reader = recording.pinned()
    summary, findings = overview.summarise(reader, always_check=True)
    main = main_process(each_process(reader))
    lines = list(
        islice(ProcessTrace(main.reader).new_lines(main.reader, most_steps=_TRACE_ITERATIONS), _TRACE_LINES + 1)
    )

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # The page takes its words from the functions that `show` uses, and draws only the plots that it has a place for.
    environment.filters.update(duration=text.duration, plural=text.plural, short_location=text.short_location)
    environment.globals.update(overview=overview, learning=learning, wording=wording, analysis=analysis)
    environment.globals.update(picture=partial(_picture, main), panels=_plot_metric_panels, height_for=height_for_rows)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    page: str = template.render(
        run=summary,
        name=reader.folder.path.name,
        findings=findings,
        layers=_layers(main),
        workflow=_workflow(main.reader),
        trace=lines[:_TRACE_LINES],
        trace_is_cut=len(lines) > _TRACE_LINES or summary["rows"]["steps"] > _TRACE_ITERATIONS,
        trace_end=trace_end(reader)[-_TRACE_LINES:],
    )
    return page
