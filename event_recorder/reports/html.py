"""One self-contained page about a run."""

import base64
import io
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import TYPE_CHECKING

from event_recorder.analysis import plots
from event_recorder.analysis.frames import layers
from event_recorder.analysis.plots.common import height_for_rows
from event_recorder.analysis.plots.layers import default_engine
from event_recorder.analysis.plots.lines import draw_panels, metric_names
from event_recorder.errors import RecorderError, optional
from event_recorder.reports.dot import graph_of
from event_recorder.reports.learning import learning_rows
from event_recorder.reports.overview import (
    Summary,
    checkpoint_cells,
    command_text,
    device_lines,
    error_text,
    gradient_lines,
    incident_cells,
    records,
    summarise,
    traceback_lines,
    warning_place,
)
from event_recorder.reports.trace import trace
from event_recorder.storage.reader import Reader
from event_recorder.text import duration, plural, short_location
from event_recorder.trace.layers import layer_table
from event_recorder.trace.wording import cell, handler_name
from event_recorder.views.series import metric_series
from event_recorder.views.tables import Tables, each_process, main_process

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TRACE_LINES = 400
_TRACE_ITERATIONS = 20_000


def _data_url(kind: str, content: bytes) -> str:
    """As an image, even an SVG can run nothing and load nothing."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _new_figure(height: float) -> "Figure":
    figure: Figure = optional("matplotlib.figure").Figure(figsize=(10, height), layout="constrained")
    return figure


def _png(figure: "Figure") -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=150)
    return _data_url("png", picture.getvalue())


def _picture(plot: Callable[..., object], tables: Tables, height: float = 2.8) -> str:
    figure = _new_figure(height)
    plot(tables, ax=figure.subplots())
    return _png(figure)


def _pictures(tables: Tables, summary: Summary) -> dict[str, str]:
    """Only those that have something to show."""
    pictures = {"time": _picture(plots.plot_time_breakdown, tables), "loss": _picture(plots.plot_loss, tables)}
    if summary["metrics"]:
        figure = _new_figure(2.8)
        overlay = {"": metric_series(tables)}
        draw_panels(figure, overlay, metric_names(overlay))
        pictures["metrics"] = _png(figure)
    if summary["learning_rates"]:
        pictures["rate"] = _picture(plots.plot_learning_rate, tables, 2.2)
    if summary["gradients"]:
        pictures["norm"] = _picture(plots.plot_gradient_norm, tables, 2.4)
    height = height_for_rows(summary["gradients"]["trainable"] if summary["gradients"] else 0)
    pictures["gradients"] = _picture(plots.plot_gradient_flow, tables, height)
    if summary["rows"]["update_stats"]:
        pictures["updates"] = _picture(plots.plot_update_ratios, tables, height)
    return pictures


def _layers(tables: Tables) -> dict[str, object] | None:
    """The plot, and the table of one step: the first with a value that is not finite, else the latest."""
    rows = layers(tables.reader)
    if rows.empty:
        return None
    broken = rows[rows.nonfinite.fillna(0) > 0]
    engine = broken.engine.iloc[0] if len(broken) else default_engine(rows)
    rows = rows[rows.engine == engine]
    step = broken.iloc[0] if len(broken) else rows.iloc[-1]
    key = ["engine_id", "engine_run", "iteration"]
    count = len(rows[rows.is_leaf].drop_duplicates(["model", "layer"]))
    return {
        "picture": _picture(partial(plots.plot_layers, engine=engine), tables, height_for_rows(count)),
        "step": f"{engine}, iteration {step.iteration}",
        "table": layer_table(records(rows.merge(rows.loc[[step.name], key])), whole=False),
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
    summary, findings = summarise(reader, always_check=True)
    main = main_process(each_process(reader))
    lines = list(islice(trace(main.reader, most_steps=_TRACE_ITERATIONS), _TRACE_LINES + 1))

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(duration=duration, plural=plural, short_location=short_location)
    environment.filters.update(handler_name=handler_name, cell=cell, error_text=error_text)
    environment.filters.update(checkpoint_cells=checkpoint_cells, warning_place=warning_place)
    environment.filters.update(incident_cells=incident_cells)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    page: str = template.render(
        run=summary,
        name=reader.folder.path.name,
        command=command_text(summary["command"]),
        findings=findings,
        traceback=traceback_lines(summary["errors"]),
        learning=learning_rows(summary),
        gradients=list(gradient_lines(summary["gradients"])),
        device=device_lines(summary["device"]),
        pictures=_pictures(main, summary),
        layers=_layers(main),
        workflow=_workflow(main.reader),
        trace=lines[:_TRACE_LINES],
        trace_is_cut=len(lines) > _TRACE_LINES or summary["rows"]["steps"] > _TRACE_ITERATIONS,
    )
    return page
