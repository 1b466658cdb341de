"""Reading chosen rows and columns from pieces, several pieces at a time."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from event_recorder.errors import SettingError
from event_recorder.schema import STORED, TABLES
from event_recorder.storage.journal.arrays import arrow_schema
from event_recorder.storage.read.derived import derivable, with_derived
from event_recorder.storage.read.pieces import Piece, narrowed
from event_recorder.text import nearest

#: As in `pandas.read_parquet`: `[("iteration", "<", 100)]`, a list of such lists for "or", or a pyarrow expression.
Filters = Any
T = TypeVar("T")
U = TypeVar("U")

_THREADS = min(4, os.cpu_count() or 1)
_CODED = pa.dictionary(pa.int32(), pa.string())


@cache
def schema_of(name: str) -> pa.Schema:
    if name not in STORED:
        raise SettingError(f"there is no table {name!r}. {nearest(name, TABLES)}")
    return arrow_schema(STORED[name])


class Query:
    """Text columns named in `coded` stay dictionary-encoded, which makes reading and grouping by them twice as fast."""

    def __init__(self, name: str, columns: Sequence[str] | None, filters: Filters, coded: Collection[str] = ()) -> None:
        self._name = name
        self._schema = self._plain_schema = schema_of(name)
        for column in set(columns or ()).difference(self._schema.names):
            raise SettingError(f"the table {name} has no column {column!r}. {nearest(column, self._schema.names)}")
        self._coded = tuple(
            column.name for column in STORED[name].columns if column.name in coded and column.kind == "text"
        )
        if self._coded:
            self._schema = pa.schema(f.with_type(_CODED) if f.name in self._coded else f for f in self._plain_schema)
        self._columns = list(columns) if columns else None
        self._where = self._checked(filters)
        # pyarrow does not tell which columns an expression reads, other than by its text.
        self._derivable = [
            column
            for column in derivable(name, self._schema)
            if not columns or column in columns or column in str(self._where)
        ]

    def _checked(self, filters: Filters) -> ds.Expression | None:
        if filters is None or (type(filters) is list and not filters):
            return None
        try:
            where = pq.filters_to_expression(filters) if type(filters) is list else filters
            ds.InMemoryDataset([], self._schema).scanner(filter=where)
        except (pa.ArrowException, TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise SettingError(f"these filters do not fit the table {self._name}: {cause}") from None
        return where

    def __call__(self, piece: Piece) -> pa.Table:
        if missing := [column for column in self._derivable if not piece.manifest.knows(self._name, column)]:
            whole = with_derived(self._name, piece.read(self._plain_schema, (), None, None), missing)
            rows = narrowed(whole.cast(self._schema), self._columns, self._where)
        else:
            rows = piece.read(self._schema, self._coded, self._columns, self._where)
        return rows.unify_dictionaries() if self._coded else rows


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """As `map`. Only a few items are worked on in advance, which bounds the memory."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
