"""Where the time went: by epoch, and call by call."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from event_recorder.analysis.plots.common import (
    Axes,
    Recordings,
    first_process,
    height_for_rows,
    labelled,
    plain,
    prepare,
    say_missing,
)
from event_recorder.selection import Ranges
from event_recorder.storage.reader import Reader
from event_recorder.trace.wording import handler_label
from event_recorder.views.tables import floats, within
from event_recorder.views.times import PARTS, epoch_times

_COLORS = {"data": "#e69f00", "step": "#2166ac", "handlers": "#009e73", "other": "#b8bcc4", "backward": "#7fb2dd"}
_COLUMNS = [*PARTS, "other_s"]
_MOST_BARS = 60
_MOST_LANES = 16


def plot_time_breakdown(recording: Recordings, ax: Axes | None = None) -> Axes:
    """Each epoch's time as stacked bars; many epochs share a bar. Of several recordings, each one's mean epoch."""
    epochs = {label: epoch_times(tables) for label, tables in labelled(recording).items()}
    if len(epochs) > 1:
        return _bars_by_recording(prepare(ax, "Time per epoch", "seconds", height_for_rows(len(epochs))), epochs)
    return _bars_by_epoch(prepare(ax, "Time per epoch", "epoch"), *epochs.values())


def _bars_by_epoch(ax: Axes, epochs: pd.DataFrame) -> Axes:
    if epochs.empty:
        return say_missing(ax, "No engine ran.")
    position = floats(epochs.epoch)
    if not epochs.epoch.is_unique:
        position = np.arange(1, len(epochs) + 1)
        ax.set_xlabel("epoch, counting through all runs")
    width = -(-len(epochs) // _MOST_BARS)
    bars = epochs[_COLUMNS].assign(x=position).groupby(np.arange(len(epochs)) // width).mean()
    bottom = np.zeros(len(bars))
    for column in _COLUMNS:
        part = column.removesuffix("_s")
        ax.bar(bars.x, bars[column], 0.85 * width, bottom, label=part, color=_COLORS[part])
        bottom += bars[column].to_numpy()
    ax.set(ylabel="seconds", ylim=(0, bottom.max() * 1.2 or 1))
    ax.locator_params(axis="x", integer=True)
    ax.legend(frameon=False, fontsize="small", ncols=4, loc="upper right")
    return ax


def _bars_by_recording(ax: Axes, epochs: dict[str, pd.DataFrame]) -> Axes:
    means = [own[_COLUMNS].astype(float).mean() for own in epochs.values()]
    bars = pd.DataFrame(means, list(map(plain, epochs))).rename(columns=lambda column: column.removesuffix("_s"))
    bars.plot.barh(ax=ax, stacked=True, width=0.8, color=_COLORS, fontsize="small").invert_yaxis()
    ax.legend(frameon=False, fontsize="small", ncols=4, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    return ax


def plot_timeline(recording: Reader, iterations: str = "1-5", ax: Axes | None = None) -> Axes:
    """The fetches, steps and handlers of some iterations, such as `"20-25"`, a lane each."""
    calls = _calls(first_process(recording).reader, Ranges.parse(str(iterations)))
    ax = prepare(ax, f"Iterations {iterations}", "milliseconds")
    if calls.empty:
        return say_missing(ax, "Nothing was recorded in those iterations.")
    calls["start"] = (calls.timestamp - calls.timestamp.min()).dt.total_seconds() * 1e3
    longest = calls.groupby("lane").duration_ns.sum().nlargest(_MOST_LANES).index
    lanes = list(calls[calls.lane.isin(longest)].groupby("lane", sort=False))
    for index, (_, rows) in enumerate(lanes):
        color = _COLORS[rows.kind.iloc[0]]
        spans = list(zip(rows.start, floats(rows.duration_ns) / 1e6, strict=True))
        shades = [color, f"{color}a0"]  # so that calls that touch can be told apart
        ax.broken_barh(spans, (index - 0.4, 0.8), facecolor=shades, edgecolor=color, linewidth=0.5)
    ax.set_yticks(range(len(lanes)), [plain(lane) for lane, _ in lanes], fontsize="small")
    ax.set_ylim(len(lanes) - 0.5, -0.5)
    return ax


def _calls(reader: Reader, iterations: Ranges) -> pd.DataFrame:
    columns, chosen = ["engine", "timestamp", "duration_ns"], within(iterations) & (pc.field("duration_ns") > 0)
    handlers = reader.table("handlers", [*columns, "handler", "location"], chosen).fillna({"location": ""})
    parts = [handlers.assign(kind="handlers", what=list(map(handler_label, handlers.handler, handlers.location)))]
    for table, kind in {"dataloader_calls": "data", "steps": "step", "backward_calls": "backward"}.items():
        parts.append(reader.table(table, columns, chosen).assign(kind=kind, what=kind))
    calls = pd.concat([part for part in parts if len(part)] or parts[:1]).sort_values("timestamp")
    return calls.assign(lane=[f"{engine}: {what}" for engine, what in zip(calls.engine, calls.what, strict=True)])
