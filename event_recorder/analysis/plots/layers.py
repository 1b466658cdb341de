"""What the layers returned, by layer and inspected step."""

import numpy as np
import pandas as pd

from event_recorder.analysis.frames import layers
from event_recorder.analysis.plots.common import Axes, first_process, height_for_rows, label_rows, prepare, say_missing
from event_recorder.analysis.plots.heat_maps import paint
from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader
from event_recorder.trace.wording import parameter_labels
from event_recorder.views.tables import floats

_UNITS = {"std": "standard deviation", "zeros": "share of zeros", "saturated": "share saturated"}
_MOST_TICKS = 16
#: These layers would only repeat the row above them.
_PASSES_VALUES_ON = r"^(?:Dropout.*|Identity|Flatten)$"


def plot_layers(
    recording: Reader, engine: str | None = None, statistic: str = "std", *, ax: Axes | None = None
) -> Axes:
    """A heat map of each innermost layer's output at the inspected steps of an engine, by default the first.

    `statistic` is `std`, `zeros` or `saturated`. A layer that a step calls several times shows its largest value.
    """
    chosen = str(statistic).strip().lower()
    if chosen not in _UNITS:
        raise SettingError(f"the statistic is std, zeros or saturated, not {statistic!r}")
    rows = layers(first_process(recording).reader, engine)
    if len(rows):
        engine = engine or default_engine(rows)
        rows = rows[(rows.engine == engine) & rows.is_leaf & (rows[chosen].notna() | (rows.nonfinite.fillna(0) > 0))]
        # A loss module returns a single number, which has no spread.
        rows = rows[np.array([len(shape) > 0 for shape in rows["shape"]], bool)]
        rows = rows[~rows.type.str.contains(_PASSES_VALUES_ON)]
    rows = rows.fillna({"model": "", "layer": ""})
    names = list(dict.fromkeys(zip(rows.model, rows.layer, strict=True)))
    ax = prepare(ax, f"Layers of {engine}" if engine else "Layers", "inspected iteration", height_for_rows(len(names)))
    if rows.empty:
        return say_missing(ax, "No such layer was inspected." if engine else "No layer was inspected.")

    by_step = rows.groupby(["engine_id", "engine_run", "iteration"], sort=False)
    cell = rows.groupby(["model", "layer"], sort=False).ngroup().to_numpy(), by_step.ngroup().to_numpy()
    values = np.full((len(names), by_step.ngroups), np.nan)
    broken = np.zeros(values.shape, bool)
    np.fmax.at(values, cell, floats(rows[chosen]))
    np.logical_or.at(broken, cell, floats(rows.nonfinite) > 0)
    paint(ax, values, broken, -0.5, 1, _UNITS[chosen], is_share=chosen != "std")

    has_several_models = rows.model[rows.model != ""].nunique() > 1
    labels = parameter_labels(names, with_model=has_several_models)
    types = rows.drop_duplicates(["model", "layer"]).type
    label_rows(ax, [f"{label} ({kind})".strip() for label, kind in zip(labels, types, strict=True)])
    steps = list(dict.fromkeys(zip(rows.engine_id, rows.engine_run, rows.iteration, strict=True)))
    has_several_runs = len({step[:2] for step in steps}) > 1
    ticks = [f"{iteration}\nrun {run}" if has_several_runs else str(iteration) for _, run, iteration in steps]
    every = -(-len(ticks) // _MOST_TICKS)
    ax.set_xticks(range(0, len(ticks), every), ticks[::every], fontsize="small")
    return ax


def default_engine(rows: pd.DataFrame) -> str:
    """The first that had a layer in train mode, else the first."""
    training = rows[rows.training.fillna(False)]
    return str((training if len(training) else rows).engine.iloc[0])
