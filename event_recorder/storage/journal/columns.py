"""Arrow tables from a decoded journal."""

from typing import Any

import numpy as np
import pyarrow as pa

from event_recorder.schema import STORED, Table
from event_recorder.storage.journal import records
from event_recorder.storage.journal.arrays import Values
from event_recorder.storage.journal.decode import NONE, Journal
from event_recorder.storage.journal.scan import DamagedJournal, Ints, expand

_ENGINE_COLUMNS = ("engine", "engine_id", "engine_run")


def tables_of(journal: Journal, *, last: bool) -> dict[str, pa.Table]:
    """The tables that have rows. Calls in flight belong to a process's `last` journal, to which they are carried."""
    left_out = journal.count == 0
    if not last:
        left_out |= journal.unfinished
    numbers = np.where(left_out, np.int8(NONE), journal.table)
    found = [(table, np.flatnonzero(numbers == number)) for number, table in enumerate(STORED.values())]
    return {table.name: _build(journal, table, at) for table, at in found if len(at)}


def _build(journal: Journal, table: Table, at: Ints) -> pa.Table:
    counts, seq, label = journal.count.take(at), journal.seq.take(at), journal.label.take(at)
    columns = _measured(journal, table, at, counts)
    if table.grouped:
        columns["call_seq"] = Values(np.repeat(seq, counts))
    if counts.max() > 1:
        seq, label, at = expand(seq, counts), expand(label, counts), np.repeat(at, counts)
    context, parent = journal.context.take(at), journal.parent_seq.take(at)
    labels, label = _in_use(journal.labels, label)
    engines, engine = _in_use(journal.engines, journal.engine.take(context))
    columns |= _counters(journal, context)
    columns |= {
        "seq": Values(seq),
        "parent_seq": Values.masked(parent, parent != NONE),
        "timestamp": Values(journal.clock.take(at) + journal.header["clock_offset"]),
        "status": Values(journal.status.take(at), None, records.STATUSES),
        "duration_ns": Values.masked(journal.duration.take(at), ~journal.unfinished.take(at)),
    }
    if table.name == "dataloader_calls":  # a fetch carries the iteration that it feeds, so one fewer is done
        columns["global_step"] = Values(columns["iteration"].numbers - 1, columns["iteration"].valid)

    labelled = set().union(*labels)
    arrays = []
    for name, kind in ((column.name, column.kind) for column in table.columns):
        values = columns.get(name)
        if name in _ENGINE_COLUMNS:
            values = Values.of(kind, [row.get(name) for row in engines]).take(engine)
        elif values is None:
            values = Values.of(kind, [journal.constants.get(name)]).take(at)
        if name in labelled:
            own = Values.of(kind, [row.get(name) for row in labels]).take(label)
            values = own.otherwise(values) if kind in ("int", "float") else own
        arrays.append(values.to_arrow(kind))
    return pa.Table.from_arrays(arrays, names=[column.name for column in table.columns])


def _counters(journal: Journal, context: Ints) -> dict[str, Values]:
    """An outermost engine's counters are its root's too, and its epoch seldom changes: neither is worked out twice."""
    rows = journal.counters if context.min() == NONE else journal.counters[:-1]
    known: dict[bytes, Values] = {}
    columns = {}
    for name, numbers in zip(records.COUNTERS, rows.T, strict=True):
        key = numbers.tobytes()
        if key not in known:
            known[key] = _nullable(numbers[:1] if numbers.min() == numbers.max() else numbers, "int").take(context)
        columns[name] = known[key]
    return columns


def _in_use(items: list[Any], positions: Ints) -> tuple[list[Any], Ints]:
    """The items that `positions` refers to, and the positions among those."""
    if positions.min() == positions.max():
        return [items[positions[0]]], positions
    positions = positions % len(items) if positions.min() < 0 else positions
    used = np.bincount(positions) > 0
    return [items[i] for i in np.flatnonzero(used).tolist()], (np.cumsum(used) - 1).take(positions)


def _measured(journal: Journal, table: Table, at: Ints, counts: Ints) -> dict[str, Values]:
    names = journal.header["measured"].get(table.name)
    if not names:
        return {}
    source = journal.matrix[at]
    present = source != NONE
    if (journal.scan.size[source[present]] != counts[present] * len(names) * 8).any():
        raise DamagedJournal(f"its {table.name} rows do not fit their declaration")
    matrix = journal.scan.numbers(source[present]).reshape(-1, len(names))
    if not present.all():
        matrix, known = np.full((int(counts.sum()), len(names)), records.NULL), matrix
        matrix[np.repeat(present, counts)] = known
    kinds = {column.name: column.kind for column in table.columns}
    return {name: _nullable(matrix[:, i], kinds[name]) for i, name in enumerate(names) if name in kinds}


def _nullable(numbers: Any, kind: str) -> Values:
    numbers = np.ascontiguousarray(numbers)
    if kind == "float":
        return Values.masked(numbers, numbers.view(np.uint64) != records.NULL_BITS)
    valid = np.abs(numbers) < 2.0**63
    return Values.masked(np.where(valid, numbers, 0).astype(np.int64), valid)
