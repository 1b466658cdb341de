"""The first point where two runs part."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow.compute as pc

from event_recorder.compare.aspects import Aspect, aspects, clock_readings
from event_recorder.compare.causes import Cause, find_causes
from event_recorder.compare.mismatch import Pair, first_mismatch
from event_recorder.compare.pairing import by_rank, first_iteration, shared_grid, their_times
from event_recorder.compare.tolerances import Tolerance
from event_recorder.errors import SettingError
from event_recorder.schema import BUILTIN_EVENTS, Row
from event_recorder.storage.reader import Reader
from event_recorder.text import duration, listing, nearest, printable
from event_recorder.views.tables import Tables, each_process
from event_recorder.views.times import Call, call_times

#: A change in time is shown if a call's changed by this factor, and if that adds up to a noticeable part of the run.
_LEAST_FACTOR, _LEAST_SHARE, _LEAST_SECONDS = 1.25, 0.03, 0.05
_MOST_TIMES = 5
#: What follows from a rank's own batch. Gradients do not: the ranks average them.
_FOLLOW_THE_BATCH = ("output", "state")


@dataclass(repr=False)
class Difference:
    identical: bool = True
    rank: int | None = None
    engine: str | None = None
    iteration: int | None = None
    #: An aspect, such as `batch` or `gradient`; or `ranks`.
    what: str | None = None
    subject: str | None = None
    a: str | None = None
    b: str | None = None
    #: What was not compared.
    notes: list[str] = field(default_factory=list)
    #: The steps, fetches and handlers whose time per call changed enough to matter, the largest change in all first.
    times: list[dict[str, Any]] = field(default_factory=list)
    #: What already differed where the runs part, without what merely follows from it.
    causes: list[Cause] = field(default_factory=list)
    #: The outermost engine's, which tells in which evaluation they part.
    root_iteration: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = ["The runs are identical."]
        if not self.identical:
            place = f" at {self.engine}, iteration {self.iteration}" if self.engine else ""
            if self.engine and self.root_iteration != self.iteration:
                place += f" (iteration {self.root_iteration} of the outermost engine)"
            rank = f" on rank {self.rank}" if self.rank else ""
            lines = [f"The runs part{place}{rank}, in the {self.what}: {self.subject}"]
            lines += [f"  A: {self.a}", f"  B: {self.b}"]
        if self.causes:
            lines += ["What already differed:", *(f"  {cause}" for cause in self.causes)]
        lines += [f"Note: {note}" for note in self.notes]
        if self.times:
            lines += ["", "Time per call changed most in:"]
        for row in self.times:
            call = Call(*(row[name] for name in Call._fields))
            lines.append(f"  {call}: {duration(row['a_s'])} -> {duration(row['b_s'])}")
        return "\n".join(map(printable, lines))


def diff(
    recording: Reader,
    other: Reader,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ranks: tuple[int, int] | None = None,
    ignore: Collection[str] = (),
) -> Difference:
    """The first point where this run and `other` part, rank by rank. `ranks=(0, 1)` compares one rank of each."""
    ignored = _parse_ignore(ignore)
    if not (rtol >= 0 and atol >= 0):
        raise SettingError(f"tolerances cannot be negative, as in rtol={rtol}, atol={atol}")
    left = _chosen_ranks(recording, ranks and ranks[0])
    right = _chosen_ranks(other, ranks and ranks[1])
    pairs = [(left[key], right[key]) for key in left if key in right]
    found = [_Comparison(*pair, Tolerance(rtol, atol), ignored).run() for pair in pairs]
    result = min(found, key=lambda each: (each.identical, each.root_iteration or 0), default=Difference())
    if left.keys() != right.keys():
        in_a, in_b = _describe_ranks(left), _describe_ranks(right)
        if result.identical:
            result = Difference(False, what="ranks", subject="number of processes", a=in_a, b=in_b, notes=result.notes)
        else:
            result.notes.append(f"only the ranks in both were compared: A has {in_a}, and B {in_b}")
    result.notes += [f"{name}: {gap}" for name, side in (("A", recording), ("B", other)) for gap in side.gaps()]
    if pairs:
        result.times = _changed_times(*pairs[0])
    return result


def _parse_ignore(ignore: Collection[str]) -> set[str]:
    texts = [ignore] if isinstance(ignore, str) else ignore
    names = {name.strip().lower().replace("-", " ").replace("_", " ") for text in texts for name in text.split(",")}
    known = [aspect.what for aspect in aspects()]
    for name in names.difference(known):
        raise SettingError(f"cannot ignore {name!r}. {nearest(name, known)}")
    return names


def _chosen_ranks(reader: Reader, only: int | None) -> dict[tuple[int, int], Tables]:
    """With `only`, that rank is called 0."""
    found = by_rank(each_process(reader, keeps=False))
    if only is not None:
        found = {(0, turn): tables for (rank, turn), tables in found.items() if rank == only}
    if not found:
        raise SettingError(f"{reader.folder.path} has no rank {only}")
    return found


def _describe_ranks(processes: dict[tuple[int, int], Tables]) -> str:
    ranks = [str(tables.manifest.global_rank) for tables in processes.values()]
    return f"{len(ranks)} (rank {listing(ranks, 8)})"


class _Mismatch(NamedTuple):
    aspect: Aspect
    rows: Pair


class _Comparison:
    """Of one process with another."""

    def __init__(self, a: Tables, b: Tables, tolerance: Tolerance, ignored: set[str]) -> None:
        self._a = a.reader
        self._b = b.reader
        self._both = a, b
        self._tolerance = tolerance
        self._ignored = ignored
        self._across_ranks = a.manifest.global_rank != b.manifest.global_rank
        self._notes: list[str] = []

    def run(self) -> Difference:
        common = self._common_iterations()
        if self._across_ranks:  # rank 0 often validates alone
            common &= self._on_both_ranks("events", "engine")
        detailed = common
        if (grid := shared_grid(*self._both)) is not None:
            detailed = common & grid
            self._notes.append(
                "batch, output and state were compared only in the steps that both runs recorded in detail"
            )
        found = []
        for aspect in self._comparable_aspects():
            steps = detailed if aspect.table.is_detail else common
            chosen = steps & aspect.rows & self._shared_by_ranks(aspect) & self._without_clocks(aspect, steps)
            if rows := first_mismatch(self._a, self._b, aspect.table.name, aspect.compared, chosen, self._tolerance):
                found.append(_Mismatch(aspect, rows))
        if not found:
            return Difference(notes=self._notes)
        aspect, rows = _earliest(found)
        if self._across_ranks and aspect.what == "batch":
            self._notes.append("ranks are meant to see different batches; ignore batch to compare what they share")
        rank = self._a.manifests[0].global_rank
        causes = find_causes(*self._both, rows)
        return Difference(False, rank, **_describe(aspect, rows), notes=self._notes, causes=causes)

    def _comparable_aspects(self) -> Iterator[Aspect]:
        sampled_alike = len({tables.manifest.settings.get("every") for tables in self._both}) == 1
        for aspect in aspects():
            table = aspect.table
            if aspect.what in self._ignored or (self._across_ranks and table.name == "checkpoints"):  # one rank saves
                continue
            if aspect.channel not in self._a.channels & self._b.channels:
                reason = f"the {aspect.channel} channel was not recorded in both runs"
            elif not all(tables.has(table.name) for tables in self._both):
                if not any(tables.count(table.name) for tables in self._both):
                    continue
                reason = "an older release made one of the recordings"
            elif table.sampled and not sampled_alike:
                reason = "the runs were sampled differently"
            elif self._across_ranks and "batch" in self._ignored and aspect.what in _FOLLOW_THE_BATCH:
                reason = "it follows from each rank's own batch"
            else:
                yield self._refined(aspect)
                continue
            self._notes.append(f"{aspect.what} not compared: {reason}")

    def _refined(self, aspect: Aspect) -> Aspect:
        """Without numbers that a recording is too old to have in full, or a hash where there is a tolerance."""
        known = [
            name
            for name in aspect.compared.numbers
            if all(tables.has(f"{aspect.table.name}.{name}") for tables in self._both)
        ]
        labels = [name for name in aspect.compared.labels if name != "weights" or self._tolerance.is_exact]
        return replace(aspect, compared=replace(aspect.compared, labels=tuple(labels), numbers=tuple(known)))

    def _common_iterations(self) -> pc.Expression:
        starts = [first_iteration(tables) for tables in self._both]
        if starts[0] == starts[1]:
            return pc.scalar(True)
        self._notes.append(f"A begins at iteration {starts[0]} and B at {starts[1]}; compared from {max(starts)}")
        return pc.field("root_iteration") >= max(starts)

    def _shared_by_ranks(self, aspect: Aspect) -> pc.Expression:
        """Rank 0 often logs and saves alone, and each rank has its own shard."""
        chosen = pc.scalar(True)
        if not self._across_ranks:
            return chosen
        columns = {column.name for column in aspect.table.columns}
        if aspect.table.name == "events":
            chosen &= pc.field("event").isin(BUILTIN_EVENTS) | self._on_both_ranks("events", "event")
        elif aspect.table.name == "handlers":
            # Within one run, the line tells lambdas apart. Another run's files may lie elsewhere.
            line = ["location"] if self._a.folder == self._b.folder else []
            chosen &= self._on_both_ranks("handlers", "handler", "event", "engine", *line)
        elif "handler" in columns:
            chosen &= self._on_both_ranks(aspect.table.name, "handler")
        if "sharded" in columns:
            chosen &= ~pc.coalesce(pc.field("sharded"), pc.scalar(False))
        return chosen

    def _on_both_ranks(self, table: str, *columns: str) -> pc.Expression:
        """A filter that leaves out what only one of the ranks has. The first column names it."""
        first, second = (_distinct(tables, table, columns) for tables in self._both)
        chosen = pc.scalar(True)
        alone = sorted(first ^ second)
        for values in alone:
            is_it = pc.scalar(True)
            for column, value in zip(columns, values, strict=True):
                is_it &= pc.field(column) == value
            chosen &= ~pc.coalesce(is_it, pc.scalar(False))
        if alone and table in ("events", "handlers"):
            names = listing((values[0] for values in alone), 5)
            self._notes.append(f"{columns[0]} not compared where only one of the ranks has it: {names}")
        return chosen

    def _without_clocks(self, aspect: Aspect, common: pc.Expression) -> pc.Expression:
        if aspect.clocks is None:
            return pc.scalar(True)
        first, second = (clock_readings(tables, aspect, common) for tables in self._both)
        if differing := sorted(name for name in first | second if first.get(name) != second.get(name)):
            self._notes.append(f"{aspect.what} not compared where it is named like a time: {listing(differing, 5)}")
        return ~aspect.clocks


def _earliest(found: list[_Mismatch]) -> _Mismatch:
    """`found` is in order of cause and effect. A row that only one run has shows late in the other."""
    candidates = [candidate for side in (0, 1) if (candidate := _earliest_on_side(found, side))]
    return min(candidates, key=lambda each: (each[0]["root_iteration"] or 0, each[1].aspect.compared.order))[1]


def _earliest_on_side(found: list[_Mismatch], side: int) -> tuple[Row, _Mismatch] | None:
    own = [(row, mismatch) for mismatch in found if (row := mismatch.rows[side]) is not None]
    if not own:
        return None
    row, mismatch = min(own, key=lambda each: each[0]["seq"])
    if mismatch.aspect.is_measured:
        # A step's batch and output are written after its gradients, though they come first.
        return next(each for each in own if each[1].aspect.is_measured and each[0]["parent_seq"] == row["parent_seq"])
    return row, mismatch


def _describe(aspect: Aspect, rows: Pair) -> dict[str, Any]:
    present = [row for row in rows if row is not None]
    row = min(present, key=lambda each: each["root_iteration"] or 0)
    labels, numbers = aspect.compared.labels, aspect.compared.numbers
    columns = ["engine", "iteration", *labels, *numbers]
    if len(present) == 2:
        columns = [name for name in columns if repr(present[0][name]) != repr(present[1][name])]
        if row.get("shape") == [] and "mean" in columns:  # all the statistics of a number are that number
            columns = ["mean"]
    if "after_number" in columns:
        columns.remove("after_text" if "after_text" in columns and row["after_number"] is not None else "after_number")
        columns = columns or ["after_number"]

    def text(side: Row | None) -> str:
        if side is None:
            return "nothing: this run has no more of them"
        return ", ".join(f"{'value' if name.startswith('after_') else name} {side[name]}" for name in columns)

    subject = f"{aspect.what}.{row['path']}".rstrip(".") if aspect.table.name == "tensors" else row[labels[0]]
    place = {name: row[name] for name in ("engine", "iteration", "root_iteration")}
    return {**place, "what": aspect.what, "subject": subject, "a": text(rows[0]), "b": text(rows[1])}


def _distinct(tables: Tables, table: str, columns: tuple[str, ...]) -> set[tuple[str, ...]]:
    groups = (tuple(vars(row).values()) for row in tables.totals(table, columns))
    return {values for values in groups if None not in values}


def _changed_times(a: Tables, b: Tables) -> list[dict[str, Any]]:
    before = call_times(a)
    after = their_times(a, b)
    whole = max(sum(times.total for times in side.values()) for side in (before, after))
    changes = {}
    for call in before.keys() & after.keys():
        if (before[call].calls == 1) != (after[call].calls == 1):  # only one of the means includes the warm-up
            continue
        quicker, slower = sorted([before[call].mean, after[call].mean])
        seconds = (slower - quicker) * min(before[call].calls, after[call].calls)
        if slower >= _LEAST_FACTOR * quicker and seconds >= max(_LEAST_SECONDS, _LEAST_SHARE * whole):
            changes[call] = seconds
    largest = sorted(changes, key=changes.__getitem__, reverse=True)[:_MOST_TIMES]
    return [{**call._asdict(), "a_s": before[call].mean, "b_s": after[call].mean} for call in largest]
