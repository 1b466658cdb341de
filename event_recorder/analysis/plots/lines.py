"""Losses, metrics and learning rates, of one recording or of several overlaid."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from event_recorder.analysis.plots.common import RED, Axes, Recordings, labelled, plain, prepare, say_missing
from event_recorder.errors import SettingError, optional
from event_recorder.text import nearest, plural
from event_recorder.views.curves import Curve, Floats, Ints, joined
from event_recorder.views.metrics import without_class
from event_recorder.views.series import (
    SEARCH,
    Series,
    incident_series,
    loss_series,
    metric_series,
    norm_series,
    rate_series,
)
from event_recorder.views.tables import Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The curves of each recording, by its label.
Overlay = dict[str, list[Series]]

_BINS = 1000
_COLORS = 10
_STYLES = ("-", "--", ":", "-.")
_MOST_PANELS = 12
_NO_METRICS = "No metrics were recorded."


def plot_loss(recording: Recordings, ax: Axes | None = None) -> Axes:
    """Each loss of each run, with its incidents marked. A noisy one is drawn with its running mean."""
    return _draw_with_incidents(prepare(ax, "Loss"), recording, loss_series, "No loss was recorded.")


def plot_gradient_norm(recording: Recordings, ax: Axes | None = None) -> Axes:
    """The total norm of the gradients that each step was taken with, with the incidents marked."""
    return _draw_with_incidents(prepare(ax, "Gradient norm"), recording, norm_series, "No gradient was recorded.")


def _draw_with_incidents(
    ax: Axes, recording: Recordings, series_of: Callable[[Tables], list[Series]], missing: str
) -> Axes:
    processes = labelled(recording)
    overlay = {label: series_of(tables) for label, tables in processes.items()}
    marks = joined(series.curve for tables in processes.values() for series in incident_series(tables))
    if len(marks) and any(overlay.values()):
        heights = np.full(len(marks), 0.99)
        ax.plot(marks.iteration, heights, "v", color=RED, transform=ax.get_xaxis_transform(), label="incident", ms=5)
    return _draw(ax, overlay, missing, smooth=True)


def plot_learning_rate(recording: Recordings, ax: Axes | None = None) -> Axes:
    """The rate that each parameter group stepped with."""
    overlay = {label: rate_series(tables) for label, tables in labelled(recording).items()}
    return _draw(prepare(ax, "Learning rate"), overlay, "No optimizer stepped.")


def plot_metrics(recording: Recordings, names: str | Iterable[str] | None = None, *, ax: Axes | None = None) -> Axes:
    """Each metric, or those named, on axes of its own; it returns the first. Given `ax`, it draws them all there."""
    overlay = {label: metric_series(tables) for label, tables in labelled(recording).items()}
    known = metric_names(overlay)
    if isinstance(names, str):
        names = [names]
    chosen = known if names is None else list(names)
    for name in chosen:
        if not any(_only(overlay, [name]).values()):
            raise SettingError(f"no metric is called {name!r}. {nearest(name, known)}")
    if ax is not None or len(chosen) < 2:
        return _draw(prepare(ax, chosen[0] if len(chosen) == 1 else "Metrics"), _only(overlay, chosen), _NO_METRICS)
    return draw_panels(optional("matplotlib.pyplot").figure(layout="constrained"), overlay, chosen)


def metric_names(overlay: Overlay) -> list[str]:
    """The classes of one metric count as one."""
    return list(dict.fromkeys(without_class(series.name) for own in overlay.values() for series in own))


def draw_panels(figure: "Figure", overlay: Overlay, names: list[str]) -> Axes:
    shown = names[:_MOST_PANELS]
    columns = min(len(shown), 2)
    rows = -(-len(shown) // columns)
    figure.set_size_inches(10, 2.6 * rows)
    for position, name in enumerate(shown, 1):
        panel = {label: [_in_panel(series, name) for series in own] for label, own in _only(overlay, [name]).items()}
        _draw(prepare(figure.add_subplot(rows, columns, position), name), panel, _NO_METRICS)
    if len({tuple(ax.get_legend_handles_labels()[1]) for ax in figure.axes}) == 1:  # one legend serves them all
        for ax in figure.axes:
            if ax is not figure.axes[:columns][-1]:
                ax.legend().remove()
    if left_out := len(names) - len(shown):
        figure.supxlabel(f"and {plural(left_out, 'more metric')}: choose with plot_metrics(names=...)", size="small")
    return figure.axes[0]


def _in_panel(series: Series, title: str) -> Series:
    """With a label that leaves out what the title says, as a panel has little room."""
    return replace(series, name=series.name.removeprefix(title))


def _only(overlay: Overlay, names: list[str]) -> Overlay:
    return {
        label: [series for series in own if series.name in names or without_class(series.name) in names]
        for label, own in overlay.items()
    }


def thin(x: Ints, y: Floats, bins: int = _BINS) -> tuple[Ints, Floats]:
    """At most two points for each bin, its lowest and its highest, so that a spike survives."""
    if len(y) <= 2 * bins:
        return x, y
    width = -(-len(y) // bins)
    finite = np.where(np.isfinite(y), y, np.nan)
    binned = np.pad(finite, (0, -len(y) % width), constant_values=np.nan).reshape(-1, width)
    extremes = [np.nan_to_num(binned, nan=np.inf).argmin(1), np.nan_to_num(binned, nan=-np.inf).argmax(1)]
    kept = np.unique(np.arange(len(binned)) * width + np.array(extremes))
    return x[kept], y[kept]


def _draw(ax: Axes, overlay: Overlay, missing: str, smooth: bool = False) -> Axes:
    """One recording's curves differ in colour. Of several, each has a colour, and its curves differ in style."""
    every_series = [series for own in overlay.values() for series in own]
    kinds = list(dict.fromkeys(series.label for series in every_series))
    if not kinds:
        return say_missing(ax, missing)
    grey_label = "others"
    for index, (recording, own) in enumerate(overlay.items()):
        for series in own:
            kind = kinds.index(series.label)
            color, style = (index, _STYLES[kind % len(_STYLES)]) if len(overlay) > 1 else (kind, "-")
            label = ", ".join(filter(None, [recording, "" if recording and len(kinds) == 1 else series.label]))
            if color < _COLORS:
                _draw_curve(ax, series.curve, plain(label), f"C{color}", style, smooth)
            else:
                points = thin(series.curve.iteration, series.curve.values)
                ax.plot(*points, color="#c4c8ce", linewidth=0.7, zorder=1, label=grey_label)
                grey_label = "_nolegend_"
    whole = joined(series.curve for series in every_series)
    _mark_non_finite(ax, whole)
    _choose_scale(ax, whole, has_search=any(series.run == SEARCH for series in every_series))
    _add_legend(ax)
    ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.25)
    return ax


def _draw_curve(ax: Axes, curve: Curve, label: str, color: str, style: str, smooth: bool) -> None:
    x = curve.iteration
    y = curve.values
    marker = "o" if len(y) <= 40 else None
    (line,) = ax.plot(*thin(x, y), label=label, color=color, linestyle=style, linewidth=1, marker=marker, markersize=3)
    if smooth and _is_noisy(y):
        line.set(alpha=0.25)
        ax.plot(*thin(x, _running_mean(y)), color=color, linestyle=style, linewidth=1.6)


def _running_mean(values: Floats) -> Floats:
    """It takes in only earlier values, so it never rises before a spike. Early on, where the loss changes fastest, it
    reaches back less far."""
    is_finite = np.isfinite(values)
    finite = pd.Series(values[is_finite])
    means = np.full(len(values), np.nan)
    short = finite.ewm(span=9).mean()
    span = max(9, len(finite) // 30)
    means[is_finite] = short + (finite.ewm(span=span).mean() - short) * np.minimum(finite.index / (4 * span), 1)
    return means


def _add_legend(ax: Axes) -> None:
    """Beside the axes if it is long enough to hide curves."""
    is_long = len(ax.get_legend_handles_labels()[1]) > 4
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_long else {}
    for line in ax.legend(fontsize="small", framealpha=0.7, edgecolor="none", **place).get_lines():
        line.set(alpha=1, linewidth=1.5)


def _is_noisy(values: Floats) -> bool:
    """It changes direction at one step in three or more."""
    directions = np.sign(np.diff(values[np.isfinite(values)]))
    return len(directions) >= 60 and bool((directions[1:] != directions[:-1]).mean() > 1 / 3)


def _mark_non_finite(ax: Axes, curve: Curve) -> None:
    broken = np.unique(curve.iteration[~np.isfinite(curve.values)])
    if len(broken):
        marks = broken[:: max(1, len(broken) // _BINS)]
        heights = np.full(len(marks), 0.94)
        ax.plot(marks, heights, "x", color=RED, transform=ax.get_xaxis_transform(), label="non-finite")


def _choose_scale(ax: Axes, curve: Curve, has_search: bool) -> None:
    values = curve.values[np.isfinite(curve.values)]
    if len(values) and values.min() > 0 and values.max() > (10 if has_search else 100) * values.min():
        ax.set_yscale("log")
