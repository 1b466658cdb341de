"""The data: what each engine was given, and the batches that it got."""

import pyarrow.compute as pc

from event_recorder.views.curves import Curve
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import Row, Tables, view


@view
def data_given(tables: Tables, engine_id: int) -> list[Row]:
    """Each time that an engine was given data, with its `length`: -1 if it has none."""
    rows = tables.rows("dataloader_calls", origin=["run", "set_data"], engine_id=engine_id)
    return [Row(**vars(row), length=row.lengths[0]) for row in rows]


def data_of(tables: Tables, run: EngineRun) -> Row:
    """The data that a run ended with: its `length`, and the sampler that it is `shuffled_by`."""
    given = [row for row in data_given(tables, run.engine_id) if (row.engine_run or 0) <= run.engine_run]
    return next(reversed(given), Row(length=-1, shuffled_by=None))


@view
def first_batches(tables: Tables, run: EngineRun, count: int = 8) -> list[Row]:
    """The leaves of a run's first batches."""
    return tables.rows(
        "tensors", None, run.where & (pc.field("iteration") < run.first_iteration + count), source="batch"
    )


@view
def batch_signatures(tables: Tables, run: EngineRun) -> Curve:
    """A number for each batch that was recorded, which is equal for equal batches. A long run has gaps."""
    if tables.manifest.settings.get("fake_data"):
        return Curve()
    chosen = run.where & (pc.field("source") == "batch") & (pc.field("std") > 0) & pc.field("fingerprint").is_valid()
    signature = pc.field("fingerprint") + pc.field("std")
    rows = tables.arrow_totals(
        "tensors", ["iteration"], chosen, ["fingerprint", "std"], seq=("seq", "min"), sum=(signature, "sum")
    ).sort_by("seq")
    return Curve(*(rows[name].to_numpy() for name in ("seq", "iteration", "sum")))
