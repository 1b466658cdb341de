"""The gradients: their total norm at each step, and each parameter's over the whole recording."""

import numpy as np
import pyarrow.compute as pc

from event_recorder.views.curves import Curve, Floats, joined
from event_recorder.views.optimizers import parameters
from event_recorder.views.runs import EngineRun, runs_by_key
from event_recorder.views.tables import RUN, Row, Tables, view

#: A model and a name in it.
ParameterKey = tuple[str | None, str]

_NORM = pc.field("norm")


@view
def gradient_norms(tables: Tables) -> dict[tuple[int, EngineRun | None], Curve]:
    """The total gradient norm at each step, by `optimizer_id` and run."""
    by = ["call_seq", "optimizer_id", *RUN, "iteration"]
    steps = tables.arrow_totals("grad_stats", by, using=["norm"], squares=(_NORM * _NORM, "sum")).sort_by("call_seq")
    seq, *owner, iteration = (steps[name].fill_null(-1).to_numpy() for name in by)
    whole = Curve(seq, np.maximum(iteration, 0), np.sqrt(steps["squares"].to_numpy()))
    order = np.lexsort(owner[::-1])
    keys, starts = np.unique(np.column_stack(owner)[order], axis=0, return_index=True)
    return {
        (optimizer_id, runs_by_key(tables).get((engine_id, engine_run))): whole[chosen]
        for (optimizer_id, engine_id, engine_run), chosen in zip(
            keys.tolist(), np.split(order, starts)[1:], strict=True
        )
    }


@view
def _norms_by_run(tables: Tables) -> dict[EngineRun | None, list[Curve]]:
    found: dict[EngineRun | None, list[Curve]] = {}
    for (_, run), curve in gradient_norms(tables).items():
        found.setdefault(run, []).append(curve)
    return found


def gradient_norm(tables: Tables, run: EngineRun) -> Curve:
    """The total norm in each iteration, over all the optimizers that stepped in it."""
    norms = joined(_norms_by_run(tables).get(run, []))
    squares = norms.with_values(norms.values**2).per_iteration()
    return squares.with_values(np.sqrt(squares.values))


@view
def clipped_norms(tables: Tables) -> Floats:
    """The total norm before clipping, of each step that was clipped. All other norms are taken after it."""
    was_clipped = (pc.field("group") == 0) & (pc.field("norm_before_clip") > pc.field("max_norm"))
    norms: Floats = tables.arrays("optimizer_steps", ["norm_before_clip"], was_clipped).norm_before_clip
    return norms


@view
def gradient_totals(tables: Tables) -> list[Row]:
    """A row for each parameter of each optimizer, in order, with the `epoch` and `iteration` of its first step.

    Of its `steps`, it counts those in which it was `trainable`, `received` a gradient, and that gradient `flowed`: was
    finite and not zero. `peak` is its largest norm, `nonfinite` counts values, and `last_nonzero` is a `seq`.
    """
    rows = tables.totals(
        "grad_stats",
        ["optimizer_id", "model", "parameter"],
        using=["norm"],
        seq=("seq", "min"),
        epoch=("epoch", "min"),
        iteration=("iteration", "min"),
        steps=("seq", "count"),
        trainable=("requires_grad", "sum"),
        received=("has_grad", "sum"),
        flowed=(pc.is_finite(_NORM) & (_NORM > 0), "sum"),
        nonfinite=("nonfinite", "sum"),
        peak=("norm", "max"),
        numel=("numel", "max"),
        engine=("engine", "min"),
        last_nonzero=(pc.if_else(_NORM != 0, pc.field("seq"), pc.scalar(-1)), "max"),
    )
    for row in rows:
        row.key = (row.model, row.parameter)
    return sorted(rows, key=lambda row: row.seq)


@view
def frozen_parameters(tables: Tables) -> set[ParameterKey]:
    """The parameters that were never seen to be trainable."""
    looks = [(row.key, row.requires_grad) for row in parameters(tables)]
    looks += [(row.key, row.trainable) for row in gradient_totals(tables)]
    return {key for key, _ in looks} - {key for key, trainable in looks if trainable}
