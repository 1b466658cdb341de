"""Reading tables for views and rules.

A short table is read once and filtered in memory. A long one is read part by part, only the rows and columns that
are asked for. Rows are plain objects, since one pandas operation costs more than most rules do in all.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, wraps
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from event_recorder.selection import Ranges
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.read.processes import Process
from event_recorder.storage.read.query import schema_of
from event_recorder.storage.reader import Reader, to_pandas

#: A row with its columns as attributes: None for a null, and nanoseconds for a time.
Row = SimpleNamespace
#: Where a row happened. Every `Row` has these, so that it can be a finding's `at`.
PLACE = ("seq", "parent_seq", "engine", "engine_id", "engine_run", "epoch", "iteration", "root_iteration")
#: A column, or an expression over the columns named in `using`; and how to reduce it.
Total = tuple[str | pc.Expression, Literal["sum", "min", "max", "count"]]
P = ParamSpec("P")
T = TypeVar("T")
AnyTables = TypeVar("AnyTables", bound="Tables")

#: The columns that tell one run of one engine from the others of its process.
RUN = ("engine_id", "engine_run")
IN_ENGINE = pc.field("engine_run").is_valid()
OUTERMOST = pc.field("parent_seq").is_null()

_SHORT_ROWS = 100_000


def view(function: Callable[Concatenate[AnyTables, P], T]) -> Callable[Concatenate[AnyTables, P], T]:
    """Compute a function of a process's tables once for its arguments. Callers share the result: do not change it."""

    @wraps(function)
    def cached(tables: AnyTables, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, tuple(kwargs.items()))
        if key not in tables.views:
            tables.views[key] = function(tables, *args, **kwargs)
        found: T = tables.views[key]
        return found

    return cached


def each_process(recording: Reader, *, keeps: bool = True) -> list["Tables"]:
    """The tables of each process as they are now, in order of rank."""
    return [Tables(reader, keeps=keeps) for reader in recording.pinned().each_process()]


def main_process(processes: Sequence[AnyTables]) -> AnyTables:
    """The process that stands for a recording: the first that took a step."""
    return next((process for process in processes if process.count("steps")), processes[0])


def grouped(rows: Iterable[T], *names: str) -> dict[Any, list[T]]:
    """The rows by one attribute, or by a tuple of several, in order of first appearance."""
    key = attrgetter(*names)
    groups: dict[Any, list[T]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def within(iterations: Ranges | None) -> pc.Expression:
    """A filter for the rows in these iterations of the outermost engine."""
    if iterations is None:
        return pc.scalar(True)
    chosen = pc.scalar(False)
    for first, last in iterations.spans:
        chosen |= (pc.field("root_iteration") >= first) & (pc.field("root_iteration") <= last)
    return chosen


def as_rows(table: pa.Table) -> list[Row]:
    names = table.column_names
    columns = [(c.cast(pa.int64()) if pa.types.is_timestamp(c.type) else c).to_pylist() for c in table.columns]
    return [Row(**dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True)]


class Tables:
    """Each method chooses rows by `where`, a pyarrow expression, and by keywords.

    A keyword gives a column's value (`status="ran"`), several values (`handler_id={3, 4}`), or None for a null.
    """

    def __init__(self, reader: Reader, *, keeps: bool = True) -> None:
        """Without `keeps`, short tables are read like long ones: cheaper for one question to many files."""
        self.reader = reader
        self.views: dict[Hashable, Any] = {}
        self._keeps = keeps
        self._counts: dict[str, int] = {}
        self._short: dict[str, pa.Table] = {}

    @cached_property
    def process(self) -> Process:
        return self.reader.processes()[0]

    @property
    def manifest(self) -> Manifest:
        return self.process.manifest

    def has(self, name: str) -> bool:
        """Whether the release that made the recording knew this `table` or `table.column`."""
        table, _, column = name.partition(".")
        return self.manifest.knows(table, column or None)

    def count(self, table: str) -> int:
        """The number of rows, without reading any."""
        if table not in self._counts:
            schema_of(table)
            self._counts[table] = self.reader.row_count(table)
        return self._counts[table]

    def rows(self, table: str, columns: Sequence[str] | None = None, where: Any = None, **equal: Any) -> list[Row]:
        """For a few rows, in order of `seq`. Use `arrays` or `totals` where there is a row for each step."""
        return as_rows(self.arrow(table, _with_place(table, columns), where, **equal)) if self.count(table) else []

    def first(self, table: str, columns: Sequence[str] | None = None, where: Any = None, **equal: Any) -> Row | None:
        """The earliest such row."""
        for part in self.parts(table, _with_place(table, columns), where, **equal):
            return as_rows(part.slice(int(part["seq"].to_numpy().argmin()), 1))[0]
        return None

    def arrays(self, table: str, columns: Sequence[str], where: Any = None, **equal: Any) -> SimpleNamespace:
        """A NumPy array for each column, in order of `seq`. A null is NaN among numbers, and False among booleans."""
        rows = self.arrow(table, columns, where, **equal)
        return SimpleNamespace(**{name: _as_array(rows[name]) for name in rows.column_names})

    def groups(self, table: str, by: Sequence[str], columns: Sequence[str], where: Any = None) -> dict[Any, Row]:
        """As `arrays`, for each tuple of values in `by`. With `seq` among the columns, both are in its order."""
        pieces: dict[Any, list[list[Any]]] = {}
        for part in self.parts(table, [*by, *columns], where, coded=by):
            arrays = [_as_array(part[name]) for name in columns]
            numbered = part.select(list(by)).append_column("row", pa.array(np.arange(len(part))))
            members = numbered.group_by(list(by), use_threads=False).aggregate([("row", "list")])
            keys = zip(*(members[name].to_pylist() for name in by), strict=True)
            for key, rows in zip(keys, members["row_list"], strict=True):
                positions = rows.values.to_numpy()
                pieces.setdefault(key, []).append([array[positions] for array in arrays])
        found = {key: _concatenated(columns, pieces.pop(key)) for key in list(pieces)}
        return dict(sorted(found.items(), key=lambda group: group[1].seq[0])) if "seq" in columns else found

    def table(self, table: str, columns: Sequence[str] | None = None, where: Any = None, **equal: Any) -> pd.DataFrame:
        return to_pandas(self.arrow(table, columns, where, **equal))

    def totals(
        self, table: str, by: Sequence[str], where: Any = None, using: Sequence[str] = (), **results: Total
    ) -> list[Row]:
        """A row for each group, in bounded memory: `totals("steps", ["engine_id"], calls=("seq", "count"))`."""
        return as_rows(self.arrow_totals(table, by, where, using, **results)) if self.count(table) else []

    def arrow_totals(
        self, table: str, by: Sequence[str], where: Any = None, using: Sequence[str] = (), **results: Total
    ) -> pa.Table:
        sources = {name: source for name, (source, _) in results.items()}
        stored = [source for source in sources.values() if isinstance(source, str)]
        schema = schema_of(table)

        def reduce(rows: pa.Table, hows: Iterable[str]) -> pa.Table:
            pairs = list(zip(results, hows, strict=True))
            groups = rows.group_by(list(by), use_threads=False).aggregate(pairs)
            # Each piece encodes its text in its own way, so the keys become plain text again.
            keys = [groups[key].cast(schema.field(key).type) for key in by]
            return pa.table([*keys, *(groups[f"{name}_{how}"] for name, how in pairs)], names=[*by, *results])

        def reduce_part(part: pa.Table) -> pa.Table:
            return reduce(_project(part, {key: key for key in by} | sources), (how for _, how in results.values()))

        parts = [reduce_part(part) for part in self.parts(table, [*by, *using, *stored], where, coded=by)]
        parts = parts or [reduce_part(schema.empty_table())]
        if len(parts) == 1:
            return parts[0]
        return reduce(pa.concat_tables(parts), ("sum" if how == "count" else how for _, how in results.values()))

    def arrow(self, table: str, columns: Sequence[str] | None = None, where: Any = None, **equal: Any) -> pa.Table:
        chosen = _condition(where, equal)
        if not self._is_kept(table):
            return self.reader.arrow(table, columns, chosen)
        if table not in self._short:
            self._short[table] = self.reader.arrow(table) if self.count(table) else schema_of(table).empty_table()
        rows = self._short[table]
        if chosen is not None and rows.num_rows:
            rows = rows.filter(chosen)
        return rows if columns is None else rows.select(list(dict.fromkeys(columns)))

    def parts(
        self, table: str, columns: Sequence[str], where: Any = None, *, coded: Sequence[str] = (), **equal: Any
    ) -> Iterator[pa.Table]:
        """The chosen rows in pieces of bounded size, none of them empty. Text in `coded` may stay a dictionary."""
        chosen = _condition(where, equal)
        if self._is_kept(table):
            pieces = iter([self.arrow(table, columns, chosen)])
        else:
            pieces = _joined(self.reader.chunks(table, list(dict.fromkeys(columns)), chosen, coded))
        return (piece.unify_dictionaries() for piece in pieces if piece.num_rows)

    def _is_kept(self, table: str) -> bool:
        return self._keeps and self.count(table) <= _SHORT_ROWS


def _concatenated(columns: Sequence[str], pieces: list[list[Any]]) -> Row:
    arrays = dict(zip(columns, map(np.concatenate, zip(*pieces, strict=True)), strict=True))
    order = np.argsort(arrays["seq"], kind="stable") if "seq" in arrays else slice(None)
    return Row(**{name: array[order] for name, array in arrays.items()})


def _joined(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Each operation on a piece has a fixed cost, so small ones are put together."""
    pending: list[pa.Table] = []
    rows = 0
    for part in parts:
        pending.append(part)
        rows += part.num_rows
        if rows >= _SHORT_ROWS:
            yield pa.concat_tables(pending)
            pending, rows = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _with_place(table: str, columns: Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys(schema_of(table).names if columns is None else [*PLACE, *columns]))


def _condition(where: Any, equal: dict[str, Any]) -> Any:
    for name, value in equal.items():
        if value is None:
            test = pc.field(name).is_null()
        elif isinstance(value, str) or not isinstance(value, Iterable):
            test = pc.field(name) == value
        elif values := sorted(set(value) - {None}):
            # The bounds let whole parts be skipped.
            test = (pc.field(name) >= values[0]) & (pc.field(name) <= values[-1]) & pc.field(name).isin(values)
        else:
            test = pc.scalar(False)
        where = test if where is None else where & test
    return where


def _project(rows: pa.Table, sources: dict[str, Any]) -> pa.Table:
    if all(isinstance(source, str) for source in sources.values()):
        return pa.table([rows[source] for source in sources.values()], names=list(sources))
    expressions = {name: pc.field(source) if isinstance(source, str) else source for name, source in sources.items()}
    return ds.dataset(rows).to_table(columns=expressions, use_threads=False)


def _as_array(column: pa.ChunkedArray) -> Any:
    if pa.types.is_boolean(column.type):
        column = column.fill_null(False)
    elif pa.types.is_timestamp(column.type):
        column = column.cast(pa.int64())
    return column.to_numpy()


def floats(column: pd.Series) -> Any:
    """A column of a DataFrame as a NumPy array, with NaN for nulls."""
    return column.to_numpy(float, na_value=float("nan"))
