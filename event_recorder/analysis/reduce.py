"""Grouped totals of tables that need not fit in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.storage.read.query import Filters, schema_of
from event_recorder.storage.reader import Reader, to_pandas

#: A filter that spares the reading.
NOTHING = pc.scalar(False)
How = Literal["sum", "min", "max", "count"]
#: A column's name, or a function of some rows that makes one.
Operand = str | Callable[[pa.Table], Any]


def totals(
    reader: Reader,
    table: str,
    by: Sequence[str],
    results: Mapping[str, tuple[Operand, How]],
    filters: Filters = None,
    using: Sequence[str] = (),
) -> pd.DataFrame:
    """One row for each group, sorted. `using` names the columns that the functions in `results` read."""
    operands = {key: key for key in by} | {name: operand for name, (operand, _) in results.items()}
    stored = [operand for operand in operands.values() if isinstance(operand, str)]
    columns = list(dict.fromkeys([*stored, *using]))
    hows = {name: how for name, (_, how) in results.items()}
    schema = schema_of(table)

    def subtotals(rows: pa.Table) -> pa.Table:
        values = {name: rows[each] if isinstance(each, str) else each(rows) for name, each in operands.items()}
        groups = _aggregate(pa.table(values), by, hows)
        # Each piece encodes its text in its own way, so the keys become plain text again.
        return groups.cast(
            pa.schema(schema.field(field.name) if field.name in by else field for field in groups.schema)
        )

    pieces = [] if filters is NOTHING else list(reader.chunks(table, columns, filters, coded=by, then=subtotals))
    combining = {name: "sum" if how == "count" else how for name, how in hows.items()}
    whole = _aggregate(pa.concat_tables(pieces or [subtotals(schema.empty_table())]), by, combining)
    return to_pandas(whole.sort_by([(key, "ascending") for key in by]) if by else whole)


def _aggregate(rows: pa.Table, by: Sequence[str], hows: Mapping[str, str]) -> pa.Table:
    groups = rows.group_by(list(by), use_threads=False).aggregate(list(hows.items()))
    return groups.select([*by, *(f"{name}_{how}" for name, how in hows.items())]).rename_columns([*by, *hows])


def nanoseconds(rows: pa.Table) -> Any:
    return rows["timestamp"].cast(pa.int64())


def ends(rows: pa.Table) -> Any:
    return pc.add(nanoseconds(rows), rows["duration_ns"].fill_null(0))


def floats(column: pd.Series) -> Any:
    """A numpy array with NaN for nulls."""
    return column.to_numpy(float, na_value=float("nan"))
