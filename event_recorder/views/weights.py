"""The weights: which ones each engine ran, which were saved and loaded, and whether they were trained in between."""

import numpy as np

from event_recorder.views.optimizers import optimizer_classes, optimizer_steps
from event_recorder.views.runs import trainers
from event_recorder.views.tables import Row, Tables, grouped, view


@view
def checkpoints(tables: Tables, action: str | None = None) -> list[Row]:
    return [row for row in tables.rows("checkpoints") if action in (None, row.action)]


@view
def loads(tables: Tables, role: str) -> list[Row]:
    """The calls of `load_state_dict` on a `model`, an `engine` or the like."""
    return tables.rows("loads", role=role)


def layout(fingerprint: str) -> str:
    """The part of a fingerprint that is equal for models of one architecture."""
    return fingerprint.partition("-")[0]


@view
def weights_seen(tables: Tables) -> list[Row]:
    """The snapshots of models, each with whether its engine `trains`."""
    rows = [row for row in tables.rows("snapshots", kind="weights") if row.fingerprint]
    for row in rows:
        row.trains = row.engine_id in trainers(tables)
    return rows


def trained_between(tables: Tables, earlier: Row, later: Row) -> bool:
    """Whether an optimizer stepped between two rows. Where none is known, a backward pass has to do."""
    return bool(np.diff(np.searchsorted(_updates(tables), [earlier.seq, later.seq]))[0] > 0)


@view
def _updates(tables: Tables) -> np.ndarray:
    steps = [optimizer_steps(tables, optimizer_id).seq for optimizer_id in optimizer_classes(tables)]
    return np.sort(np.concatenate(steps or [tables.arrays("backward_calls", ["seq"]).seq]))


def may_share_a_model(tables: Tables, engine_id: int, other_id: int) -> bool:
    """False only if both engines' models are known, and they have none in common."""
    ours = _models(tables).get(engine_id)
    theirs = _models(tables).get(other_id)
    return not ours or not theirs or not ours.isdisjoint(theirs)


@view
def _models(tables: Tables) -> dict[int, set[int]]:
    rows = tables.totals("modes", ["engine_id", "model_id"])
    return {engine_id: {row.model_id for row in own} for engine_id, own in grouped(rows, "engine_id").items()}
