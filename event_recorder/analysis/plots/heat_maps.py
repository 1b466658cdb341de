"""Gradients and updates, by parameter and iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.analysis.frames import gradient_rms, update_ratio
from event_recorder.analysis.plots.common import (
    RED,
    Axes,
    first_process,
    height_for_rows,
    label_rows,
    prepare,
    say_missing,
)
from event_recorder.errors import optional
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.text import plural
from event_recorder.trace.wording import parameter_labels
from event_recorder.views.curves import Floats
from event_recorder.views.gradients import frozen_parameters
from event_recorder.views.runs import engine_runs
from event_recorder.views.series import course
from event_recorder.views.tables import IN_ENGINE, RUN, Tables, floats

_KEY = ["model", "parameter"]
_MOST_COLUMNS = 300
#: A bias before a normalisation gets only rounding noise, which would use up half of the colours.
_WIDEST_RANGE = 1e7


@dataclass(frozen=True)
class _Quantity:
    title: str
    table: str
    #: The columns that `of` reads. The first is null where nothing was measured.
    columns: list[str]
    of: Callable[[pd.DataFrame], pd.Series]
    unit: str
    missing: str


_GRADIENTS = _Quantity(
    "Gradients", "grad_stats", ["norm", "numel"], gradient_rms, "root mean square", "No gradients were recorded."
)
_UPDATES = _Quantity(
    "Updates",
    "update_stats",
    ["update_norm", "weight_norm"],
    update_ratio,
    "update / weight",
    "Updates were not recorded: use IGNITE_DEV_DEBUG_LEVEL=all.",
)


def plot_gradient_flow(recording: Reader, ax: Axes | None = None) -> Axes:
    """A heat map of each trainable parameter's gradient, with non-finite ones in red and missing ones in grey."""
    return _heat_map(first_process(recording), ax, _GRADIENTS)


def plot_update_ratios(recording: Reader, ax: Axes | None = None) -> Axes:
    """A heat map of each trainable parameter's update relative to its weights."""
    return _heat_map(first_process(recording), ax, _UPDATES)


def _heat_map(tables: Tables, ax: Axes | None, quantity: _Quantity) -> Axes:
    """A cell that covers several iterations shows the largest value among them. Runs follow one another."""
    frozen = frozen_parameters(tables)
    counts = tables.totals(quantity.table, _KEY, IN_ENGINE, seq=("seq", "min"), steps=("seq", "count"))
    counts = sorted((row for row in counts if (row.model, row.parameter) not in frozen), key=lambda row: row.seq)
    title = quantity.title + (f" (without {plural(len(frozen), 'frozen parameter')})" if frozen else "")
    ax = prepare(ax, title, height=height_for_rows(len(counts)))
    whole = course(tables, end_to_end=True)
    if not counts or not whole.runs:
        return say_missing(ax, quantity.missing)

    names = [(row.model or "", row.parameter) for row in counts]
    offsets = pd.Series({run.key: whole.offsets.get(run.outermost, 0) for run in engine_runs(tables)})
    first = whole.runs[0].first_iteration
    last = max(first, whole.runs[-1].last_iteration + whole.offsets[whole.runs[-1]])
    # Under accumulation or sampling most iterations have no row, and a column is as wide as the gaps.
    width = -(-(last - first + 1) // min(_MOST_COLUMNS, int(np.median([row.steps for row in counts]))))
    cells = np.full((len(names), (last - first) // width + 1), np.nan)
    broken = np.zeros(cells.shape, bool)
    measured = quantity.columns[0]
    chosen = pc.field("root_iteration").is_valid() & pc.field(measured).is_valid()
    for part in tables.parts(quantity.table, [*_KEY, *RUN, "root_iteration", *quantity.columns], chosen):
        rows = to_pandas(part).fillna({"model": ""})
        rows["line"] = pd.MultiIndex.from_tuples(names).get_indexer(pd.MultiIndex.from_frame(rows[_KEY]))
        rows = rows[rows.line >= 0]
        offset = offsets.reindex(pd.MultiIndex.from_frame(rows[list(RUN)]), fill_value=0).to_numpy(int)
        position = (rows.root_iteration.to_numpy(int) + offset).clip(first, last)
        cell = rows.line.to_numpy(), (position - first) // width
        np.fmax.at(cells, cell, floats(quantity.of(rows)))
        np.logical_or.at(broken, cell, ~np.isfinite(floats(rows[measured])))

    paint(ax, cells, broken, first - 0.5, width, quantity.unit)
    label_rows(ax, parameter_labels(names, with_model=len({model for model, _ in names}) > 1))
    if offsets.any():
        ax.set_xlabel("iteration, counting through all runs")
    return ax


def paint(
    ax: Axes, cells: Floats, broken: NDArray[np.bool_], left: float, width: int, unit: str, is_share: bool = False
) -> None:
    """Columns of `width` from `left` on. Shares get a linear scale, and sizes a logarithmic one."""
    colors = optional("matplotlib.colors")
    palette = optional("matplotlib").colormaps["viridis"].with_extremes(bad="#eceef1", under="black")
    shown, scale = np.where(broken, np.nan, cells), colors.Normalize(0, 1)
    if not is_share:
        positive = shown[np.isfinite(shown) & (shown > 0)]
        low, high = (np.quantile(positive, 0.01), positive.max()) if len(positive) else (1e-8, 1)
        low = max(low, high / _WIDEST_RANGE)
        shown = np.where(shown == 0, low / 1e3, np.maximum(shown, low))
        scale, unit = colors.LogNorm(low, max(high, low * 1.01)), f"{unit} (black: 0)"
    extent = left, left + width * cells.shape[1], len(cells) - 0.5, -0.5
    look: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "extent": extent}
    ax.figure.colorbar(ax.imshow(shown, cmap=palette, norm=scale, **look), ax=ax, label=unit, pad=0.01)
    if broken.any():
        ax.imshow(np.where(broken, 1.0, np.nan), cmap=colors.ListedColormap([RED]), **look)
        # Markers too, as a cell may be smaller than a pixel.
        lines, columns = np.nonzero(broken)
        ax.plot(left + (columns + 0.5) * width, lines, "s", color=RED, markersize=2.5, label="non-finite")
        ax.legend(
            fontsize="small", loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0, markerscale=3
        )
