"""Columns that the first release did not store, worked out from those that it did.

This is the one place that parses display text or matches timestamps, so that nothing above the reader has to.
"""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TENSOR = re.compile(r"tensor\((.*)\)")
_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf|nan)")
_FILTER = re.compile(r"(?P<kind>every|once|after|before)=(?P<period>\d{1,18}\b)?")


def _call_seq(rows: pa.Table) -> pa.Array:
    """The rows of one call lie together, and share their timestamp."""
    seq, clock = rows["seq"].to_numpy(), rows["timestamp"].cast(pa.int64()).to_numpy()
    begins_call = np.ones(len(seq), bool)
    begins_call[1:] = clock[1:] != clock[:-1]
    return pa.array(seq[begins_call][np.cumsum(begins_call) - 1])


def _number(text: str) -> float | None:
    inner = match[1] if (match := _TENSOR.fullmatch(text)) else text
    return float(inner) if _NUMBER.fullmatch(inner) else None


def _filter_kind(text: str) -> str:
    if match := _FILTER.match(text):
        return match["kind"]
    return "custom" if text else "after"  # `after=0` was shown as nothing


def _filter_period(text: str) -> int | None:
    match = _FILTER.match(text)
    return int(match["period"]) if match and match["period"] and match["kind"] != "before" else None


def _parsing(column: str, parse: Callable[[str], object], kind: pa.DataType) -> Callable[[pa.Table], pa.Array]:
    def derive(rows: pa.Table) -> pa.Array:
        texts = rows[column].combine_chunks().dictionary_encode()
        return pa.array(map(parse, texts.dictionary.to_pylist()), kind).take(texts.indices)

    return derive


#: By table and column. A table of None stands for every table that has the column.
_DERIVATIONS: dict[tuple[str | None, str], Callable[[pa.Table], pa.Array]] = {
    (None, "call_seq"): _call_seq,
    ("state_changes", "before_number"): _parsing("before_text", _number, pa.float64()),
    ("state_changes", "after_number"): _parsing("after_text", _number, pa.float64()),
    ("registrations", "filter_kind"): _parsing("filter", _filter_kind, pa.string()),
    ("registrations", "filter_period"): _parsing("filter", _filter_period, pa.int64()),
    ("backward_calls", "function"): lambda rows: pa.repeat("backward", rows.num_rows),
}


def derivable(table: str, schema: pa.Schema) -> list[str]:
    return [column for owner, column in _DERIVATIONS if owner in (None, table) and column in schema.names]


def with_derived(table: str, rows: pa.Table, columns: list[str]) -> pa.Table:
    """`rows` is a whole piece. A value that is there stays."""
    for column in columns:
        derive = _DERIVATIONS.get((table, column)) or _DERIVATIONS[None, column]
        rows = rows.set_column(rows.column_names.index(column), column, pc.coalesce(rows[column], derive(rows)))
    return rows
