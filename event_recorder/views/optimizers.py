"""The optimizers: their steps, their rates and their parameters."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from event_recorder.views import runs
from event_recorder.views.curves import Curve, joined
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import IN_ENGINE, RUN, Row, Tables, view

_FIRST_GROUP = pc.field("group") == 0
_STEP_COLUMNS = ["seq", "optimizer_id", *RUN, "epoch", "iteration", "lr", "skipped", "scale"]


@view
def optimizer_classes(tables: Tables) -> dict[int, str]:
    """The classes of the optimizers that stepped, by `optimizer_id`."""
    return {row.optimizer_id: row.optimizer for row in tables.totals("optimizer_steps", ["optimizer_id", "optimizer"])}


@view
def optimizer_labels(tables: Tables) -> dict[int, str]:
    """By `optimizer_id`: the class. Where there are several optimizers, `Adam (G)`, or failing that `Adam 2`."""
    labels = dict(optimizer_classes(tables))
    if len(labels) > 1 and has_several_models(tables):
        for optimizer_id in labels:
            if models := {row.model for row in parameters(tables) if row.optimizer_id == optimizer_id and row.model}:
                labels[optimizer_id] += f" ({', '.join(sorted(models))})"
    uses = Counter(labels.values())
    seen: Counter[str] = Counter()
    for optimizer_id, label in labels.items():
        seen[label] += 1
        if uses[label] > 1:
            labels[optimizer_id] = f"{label} {seen[label]}"
    return labels


@view
def optimizer_steps(tables: Tables, optimizer_id: int) -> Row:
    """Arrays with an entry for each step, skipped ones and those outside any engine included.

    They are `seq`, `engine_id`, `engine_run`, `epoch`, `iteration`, `lr` (of the first group), `skipped`, `scale`.
    """
    return tables.arrays("optimizer_steps", _STEP_COLUMNS, _FIRST_GROUP, optimizer_id=optimizer_id)


@view
def steps_in(tables: Tables, optimizer_id: int, run: EngineRun) -> Row:
    """As `optimizer_steps`, for those of one run that were not skipped."""
    steps = optimizer_steps(tables, optimizer_id)
    own = (steps.engine_id == run.engine_id) & (steps.engine_run == run.engine_run) & ~steps.skipped
    return Row(**{name: values[own] for name, values in vars(steps).items()})


@view
def updates(tables: Tables) -> dict[tuple[int, int], Row]:
    """As `optimizer_steps`, for all optimizers of a run together, by the key of that run."""
    columns = [name for name in _STEP_COLUMNS if name not in RUN]
    return tables.groups("optimizer_steps", RUN, columns, IN_ENGINE & _FIRST_GROUP)


@view
def group_rates(tables: Tables) -> dict[tuple[int, int], dict[EngineRun, Curve]]:
    """The rate of each step, by `optimizer_id` and parameter group, and then by run."""
    chosen = IN_ENGINE & pc.field("lr").is_valid()
    groups = tables.groups("optimizer_steps", ["optimizer_id", "group", *RUN], ["seq", "iteration", "lr"], chosen)
    found: dict[tuple[int, int], dict[EngineRun, Curve]] = {}
    for key, rows in groups.items():
        found.setdefault(key[:2], {})[runs.runs_by_key(tables)[key[2:]]] = Curve(rows.seq, rows.iteration, rows.lr)
    return found


def rate(tables: Tables, run: EngineRun) -> Curve:
    """The rate in each iteration, of the first group of the first optimizer to step.

    In an iteration without a step, as under accumulation, it is what the next step or scheduler call found.
    """
    stepped = updates(tables).get(run.key)
    steps = runs.steps(tables).get(run)
    if stepped is None or steps is None:
        return Curve()
    optimizer_id = stepped.optimizer_id[0]
    used = Curve(stepped.seq, stepped.iteration, stepped.lr)[stepped.optimizer_id == optimizer_id]
    found = used
    final = used.values[-1]
    if calls := _scheduler_calls(tables).get((optimizer_id, *run.key)):
        found = joined([used, Curve(calls.seq, calls.iteration, calls.before)])
        if calls.seq[-1] > used.seq[-1]:
            final = calls.after[-1]
    in_force = np.append(found.values, final)[np.searchsorted(found.seq, steps.seq)]
    return steps.with_values(np.where(np.isin(steps.iteration, used.iteration), used.at(steps.iteration), in_force))


@view
def _scheduler_calls(tables: Tables) -> dict[tuple[int, int, int], Row]:
    chosen = IN_ENGINE & _FIRST_GROUP & (pc.field("setting") == "lr")
    return tables.groups("scheduler_steps", ["optimizer_id", *RUN], ["seq", "iteration", "before", "after"], chosen)


@view
def is_rate_search(tables: Tables, training: EngineRun | None) -> bool:
    """Whether the rate rose at every step, as in a learning-rate search, which is meant to end in divergence."""
    if training is None or training.key not in updates(tables):
        return False
    own = updates(tables)[training.key]
    rates = own.lr[1:]  # Ignite's finder takes its first step at the optimizer's own rate, whatever `start_lr` is
    if len(rates) < 4 or not 0 < 10 * rates[0] <= rates[-1] < np.inf:
        return False
    rises = np.diff(rates)
    keeps_rising = (rises >= 0).all() and (rises > 0).mean() > 0.9
    # A warm-up also only rises. But it does so by equal amounts, and what follows it goes on at its last rate.
    is_geometric = rates[len(rates) // 2] < rates[-1] / 5
    following = next((other for other in updates(tables).values() if other.seq[0] > own.seq[-1]), None)
    starts_again_lower = following is not None and following.lr[0] < rates[-1] / 2
    return bool(keeps_rising and (is_geometric or starts_again_lower))


@view
def parameters(tables: Tables) -> list[Row]:
    """The `parameters` table. `key` is a parameter's `(model, parameter)`."""
    columns = ["call_seq", "timestamp", "model", "parameter", "optimizer", "optimizer_id", "location"]
    columns += ["requires_grad", "in_graph", "rectified", "registered", "training", "sharded", "fingerprint"]
    rows = tables.rows("parameters", columns)
    for row in rows:
        row.key = (row.model, row.parameter)
    return rows


@view
def has_several_models(tables: Tables) -> bool:
    return len({row.model for row in parameters(tables)} - {None}) > 1
