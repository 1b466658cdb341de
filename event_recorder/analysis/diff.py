"""The first point where two runs part."""

import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder.analysis.reduce import floats
from event_recorder.analysis.timing import handler_times
from event_recorder.errors import SettingError
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.text import duration, nearest, printable

_PLACE = ["seq", "parent_seq", "engine", "iteration", "root_iteration"]
#: Names under which scripts keep clock readings, which differ between any two runs.
_TIMES = (
    r"(?i)(^|[^a-z])(times?|timer|timestamp|elapsed|duration|seconds|secs?|ms|eta|speed|throughput|[fw]ps)([^a-z]|$)"
)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)(?!\w)")


@dataclass(frozen=True)
class _Aspect:
    what: str
    table: str
    channel: str
    #: The first names the subject.
    labels: tuple[str, ...]
    numbers: tuple[str, ...] = ()
    rows: Any = None


def _untimed(column: str) -> Any:
    return ~pc.match_substring_regex(pc.field(column), _TIMES)


_TENSOR = ("path", "shape", "dtype"), ("mean", "std", "min", "max", "fingerprint")
_IS_RATE = pc.starts_with(pc.field("key"), "lr.")
#: Within one step, in the order of cause and effect.
_ASPECTS = (
    _Aspect("event", "events", "events", ("event",)),
    _Aspect("handler", "handlers", "events", ("handler", "event", "status")),
    _Aspect("batch", "tensors", "data", *_TENSOR, (pc.field("source") == "batch") & _untimed("path")),
    _Aspect("output", "tensors", "output", *_TENSOR, (pc.field("source") == "output") & _untimed("path")),
    _Aspect("learning rate", "optimizer_steps", "optim", ("optimizer", "group", "skipped"), ("lr",)),
    _Aspect("gradient", "grad_stats", "grads", ("parameter", "has_grad"), ("norm", "max_abs", "mean", "std")),
    _Aspect(
        "state",
        "state_changes",
        "state",
        ("key", "handler", "after_text"),
        (),
        _untimed("key") & ~_IS_RATE & ~pc.field("key").isin(["output", "batch"]),
    ),
)
ASPECTS = tuple(aspect.what for aspect in _ASPECTS)


@dataclass
class Difference:
    identical: bool = True
    rank: int | None = None
    engine: str | None = None
    iteration: int | None = None
    #: One of `ASPECTS`, or `ranks`.
    what: str | None = None
    subject: str | None = None
    a: str | None = None
    b: str | None = None
    #: What was not compared.
    notes: list[str] = field(default_factory=list)
    #: The handlers whose time per call changed most.
    handler_times: list[dict[str, Any]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = ["The runs are identical."]
        if not self.identical:
            place = f" at {self.engine}, iteration {self.iteration}" if self.engine else ""
            rank = f" on rank {self.rank}" if self.rank else ""
            lines = [
                f"The runs part{place}{rank}, in the {self.what}: {self.subject}",
                f"  A: {self.a}",
                f"  B: {self.b}",
            ]
        lines += [f"Note: {note}" for note in self.notes]
        lines += ["", "Time per call changed most in:"] if self.handler_times else []
        for row in self.handler_times:
            lines.append(
                f"  {row['handler']} ({row['engine']}, {row['event']}): {duration(row['a_s'])} -> "
                f"{duration(row['b_s'])}"
            )
        return "\n".join(map(printable, lines))


def diff(
    a: Reader,
    b: Reader,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ranks: tuple[int, int] | None = None,
    ignore: Collection[str] = (),
) -> Difference:
    """Compare rank with rank, or `a`'s `ranks[0]` with `b`'s `ranks[1]`, from the first iteration that both have."""
    ignored = {
        name.strip().lower().replace("-", " ").replace("_", " ")
        for name in ([ignore] if isinstance(ignore, str) else ignore)
    }
    for name in ignored - set(ASPECTS):
        raise SettingError(f"cannot ignore {name!r}. {nearest(name, ASPECTS)}")
    if not (rtol >= 0 and atol >= 0):
        raise SettingError(f"tolerances cannot be negative, as in rtol={rtol}, atol={atol}")
    sides = [a.each_process(), b.each_process()] if ranks is None else [_rank(a, ranks[0]), _rank(b, ranks[1])]
    found = [_Comparison(x, y, rtol, atol).run(ignored) for x, y in zip(*sides, strict=False)]
    result = min(found, key=lambda each: (each.identical, each.iteration or 0))
    if result.identical and len(sides[0]) != len(sides[1]):
        result = Difference(
            False, what="ranks", subject="number of processes", a=str(len(sides[0])), b=str(len(sides[1]))
        )
    result.notes += [f"{name}: {gap}" for name, side in (("A", a), ("B", b)) for gap in side.gaps()]
    result.handler_times = _changed_times(sides[0][0], sides[1][0])
    return result


def _rank(reader: Reader, rank: int) -> list[Reader]:
    found = [process for process in reader.each_process() if process.manifests[0].global_rank == rank]
    if not found:
        raise SettingError(f"{reader.folder.path} has no rank {rank}")
    return found


Pair = tuple[dict[str, Any] | None, dict[str, Any] | None]


@dataclass
class _Comparison:
    a: Reader
    b: Reader
    rtol: float
    atol: float

    def run(self, ignored: set[str]) -> Difference:
        result = Difference()
        starts = [_first_iteration(reader) for reader in (self.a, self.b)]
        common = pc.scalar(True)
        if starts[0] != starts[1]:
            common = pc.field("root_iteration") >= max(starts)
            result.notes.append(f"A begins at iteration {starts[0]} and B at {starts[1]}; compared from {max(starts)}")
        intervals = {reader.manifests[0].settings.get("every") for reader in (self.a, self.b)}
        found: list[tuple[_Aspect, Pair]] = []
        for aspect in (aspect for aspect in _ASPECTS if aspect.what not in ignored):
            if aspect.channel not in self.a.channels & self.b.channels:
                result.notes.append(f"{aspect.what} not compared: the {aspect.channel} channel is not in both")
            elif len(intervals) > 1 and aspect.table in ("tensors", "grad_stats"):
                result.notes.append(f"{aspect.what} not compared: the runs were sampled differently")
            elif (pair := self._first_mismatch(aspect, common)) is not None:
                found.append((aspect, pair))
        if found:
            self._describe(result, *self._earliest(found))
        return result

    @staticmethod
    def _earliest(found: list[tuple[_Aspect, Pair]]) -> tuple[_Aspect, Pair, dict[str, Any]]:
        """A row that only one run has shows late in the other, so each run names its own earliest."""
        candidates = []
        for side in (0, 1):
            rows = [(aspect, pair, row) for aspect, pair in found if (row := pair[side]) is not None]
            if rows:
                first = min(rows, key=lambda each: each[2]["seq"])
                same_step = [
                    each for each in rows if each[0].numbers and each[2]["parent_seq"] == first[2]["parent_seq"]
                ]
                candidates.append(same_step[0] if same_step and first[0].numbers else first)
        return min(candidates, key=lambda each: (each[2]["root_iteration"] or 0, _ASPECTS.index(each[0])))

    def _describe(self, result: Difference, aspect: _Aspect, pair: Pair, row: dict[str, Any]) -> None:
        columns = ["engine", "iteration", *aspect.labels, *aspect.numbers]
        if pair[0] is not None and pair[1] is not None:
            columns = [name for name in columns if repr(pair[0][name]) != repr(pair[1][name])]
            if row.get("shape") == [] and "mean" in columns:  # all the statistics of a number are that number
                columns = ["mean"]
        result.a, result.b = (
            "nothing more" if side is None else ", ".join(f"{name} {side[name]}" for name in columns) for side in pair
        )
        subject = row[aspect.labels[0]]
        result.subject = f"{aspect.what}.{subject}".rstrip(".") if aspect.table == "tensors" else subject
        result.identical, result.what, result.rank = False, aspect.what, self.a.manifests[0].global_rank
        result.engine, result.iteration = row["engine"], row["iteration"]

    def _first_mismatch(self, aspect: _Aspect, common: Any) -> Pair | None:
        columns = [*_PLACE, *aspect.labels, *aspect.numbers]
        chosen = common if aspect.rows is None else common & aspect.rows
        for x, y in _abreast(*(reader.in_order(aspect.table, columns, chosen) for reader in (self.a, self.b))):
            differs = np.zeros(1, int) if x is None or y is None else np.flatnonzero(self._differs(aspect, x, y))
            if len(differs):
                first, second = (None if side is None else side.slice(differs[0], 1).to_pylist()[0] for side in (x, y))
                return first, second
        return None

    def _differs(self, aspect: _Aspect, x: pa.Table, y: pa.Table) -> Any:
        differs = np.zeros(len(x), bool)
        for name in ("iteration", *aspect.labels):
            if not x[name].equals(y[name]):
                same = self._same_text if name == "after_text" else operator.eq
                differs |= [not same(p, q) for p, q in zip(x[name].to_pylist(), y[name].to_pylist(), strict=True)]
        left, right = (to_pandas(side.select(aspect.numbers)) for side in (x, y))
        for name in aspect.numbers:
            # A mean or a fingerprint can be near zero by cancellation, so its tolerance goes by the values' spread.
            scale = np.nan_to_num(floats(left["std"])) if name in ("mean", "fingerprint") else 0
            terms = 1024 if name == "fingerprint" else 1  # a fingerprint is a sum, whose terms' errors add up
            slack = terms * (self.atol + self.rtol * scale)
            p, q = floats(left[name]), floats(right[name])
            with np.errstate(invalid="ignore"):  # NumPy 1's `isclose` takes no array of tolerances
                differs |= ~(np.isclose(p, q, 0, 0, equal_nan=True) | (abs(p - q) - self.rtol * abs(q) <= slack))
        return differs

    def _same_text(self, p: str | None, q: str | None) -> bool:
        if p == q or p is None or q is None or _NUMBER.sub("", p) != _NUMBER.sub("", q):
            return p == q
        numbers = [[float(number) for number in _NUMBER.findall(text)] for text in (p, q)]
        return len(numbers[0]) == len(numbers[1]) and bool(
            np.allclose(numbers[0], numbers[1], self.rtol, self.atol, True)
        )


def _abreast(a: Iterator[pa.Table], b: Iterator[pa.Table]) -> Iterator[tuple[pa.Table | None, pa.Table | None]]:
    """Stretches of equal length; at last, what one side has left beside None."""
    x, y = next(a, None), next(b, None)
    while x is not None and y is not None:
        count = min(len(x), len(y))
        yield x.slice(0, count), y.slice(0, count)
        x = x.slice(count) if len(x) > count else next(a, None)
        y = y.slice(count) if len(y) > count else next(b, None)
    if x is not None or y is not None:
        yield x, y


def _first_iteration(reader: Reader) -> int:
    outermost = pc.field("parent_seq").is_null() & pc.field("iteration").is_valid()
    part = next((part for part in reader.chunks("steps", ["iteration"], outermost) if len(part)), None)
    return 1 if part is None else int(part["iteration"][0].as_py())


def _changed_times(a: Reader, b: Reader) -> list[dict[str, Any]]:
    key = ["engine", "event", "handler"]
    x, y = (handler_times(reader).groupby(key)[["total_s", "calls"]].sum() for reader in (a, b))
    both = pd.DataFrame({"a_s": x.total_s / x.calls, "b_s": y.total_s / y.calls, "calls": y.calls}).dropna()
    change = ((both.b_s - both.a_s).abs() * both.calls).nlargest(5)
    rows: list[dict[str, Any]] = both.loc[change.index, ["a_s", "b_s"]].reset_index().to_dict("records")
    return rows
