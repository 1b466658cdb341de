"""Leaving out iterations that show nothing new, while holding back as few lines as possible."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from event_recorder.text import listing
from event_recorder.trace.context import remember

_MOST_PATTERNS = 64
_MOST_LISTED = 3

#: An engine's id, and which of its runs.
RunKey = tuple[int | None, int | None]
#: For each engine from the outermost in: its run, and its iteration or None between iterations.
Place = tuple[tuple[RunKey, int | None], ...]
#: The indent and key of each line of an iteration.
Pattern = tuple[tuple[int, Hashable], ...]
Shape = tuple[int, ...]
#: A plain step is like a detailed one if they differ only in the lines that are details.
Role = Literal["detail", "plain step", "other"]


class Text(NamedTuple):
    text: str
    #: What iterations are compared by: the text without its numbers. None for a line that is given only once,
    #: which has its iteration shown, and does not keep later ones from being like that.
    key: Hashable
    #: The names and shapes of the tensors in it. Iterations that differ only in their lengths are alike.
    shapes: tuple[tuple[str, Shape], ...] = ()


class Line(NamedTuple):
    place: Place
    indent: int
    content: Text
    role: Role = "other"


class _Lengths:
    """The range of each axis of each tensor."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], tuple[Shape, Shape]] = {}

    def add(self, shapes: tuple[tuple[str, Shape], ...]) -> None:
        for name, shape in shapes:
            low, high = self._ranges.setdefault((name, len(shape)), (shape, shape))
            if shape != low or shape != high:
                self._ranges[name, len(shape)] = tuple(map(min, low, shape)), tuple(map(max, high, shape))

    def extremes(self) -> tuple[tuple[str, Shape], ...]:
        return tuple((name, shape) for (name, _), bounds in self._ranges.items() for shape in bounds)

    def varying(self) -> Iterator[str]:
        """Such as `batch.input_ids and 2 more [4, 5..40]`."""
        names: dict[str, list[str]] = {}
        for (name, _), (low, high) in self._ranges.items():
            if low != high:
                axes = ", ".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True))
                names.setdefault(axes, []).append(name)
        return (f"{listing(alike, 1)} [{axes}]" for axes, alike in names.items())


class _Shown(NamedTuple):
    """An iteration that was printed, and that later ones may be like."""

    iteration: int
    shapes: tuple[tuple[str, Shape], ...]


@dataclass
class _Repeats:
    """The folded iterations that are like one shown iteration."""

    count: int = 0
    earliest: list[int] = field(default_factory=list)
    latest: int = 0
    evenly_spaced: bool = True

    @property
    def period(self) -> int:
        return self.earliest[1] - self.earliest[0]

    def add(self, iteration: int) -> None:
        if self.count >= 2 and iteration - self.latest != self.period:
            self.evenly_spaced = False
        if self.count < _MOST_LISTED:
            self.earliest.append(iteration)
        self.count += 1
        self.latest = iteration

    def describe(self) -> str:
        if self.count == 1:
            return f"iteration {self.latest} is"
        if self.count <= _MOST_LISTED:
            return f"iterations {', '.join(map(str, self.earliest))} are"
        if not self.evenly_spaced:
            return f"{self.count:,} of them are"
        if self.period == 1:
            return f"iterations {self.earliest[0]}-{self.latest} are"
        return f"iterations {self.earliest[0]}, {self.earliest[1]}, ..., {self.latest} are"


class _Fold:
    """Consecutive iterations that were left out."""

    def __init__(self, line: Line, first: int) -> None:
        self._line = line
        self._first = self._last = first
        self._repeats: dict[int, _Repeats] = {}
        self._lengths = _Lengths()

    def add(self, iteration: int, lines: list[Line], like: _Shown) -> None:
        if like.iteration not in self._repeats:
            self._repeats[like.iteration] = _Repeats()
            self._lengths.add(like.shapes)
        self._repeats[like.iteration].add(iteration)
        self._last = iteration
        for line in lines:
            self._lengths.add(line.content.shapes)

    def summary(self, level: int) -> Line:
        count = self._last - self._first + 1
        which = f"iteration {self._first}" if count == 1 else f"iterations {self._first}-{self._last} (x {count})"
        text = f"... {which} {self._likeness()}"
        if lengths := listing(self._lengths.varying()):
            text += f"; shapes vary: {lengths}"
        return Line(self._line.place[:level], self._line.indent, Text(text, "...", self._lengths.extremes()))

    def _likeness(self) -> str:
        every_other = [
            shown for shown, own in self._repeats.items() if own.count > 1 and own.evenly_spaced and own.period == 2
        ]
        if len(every_other) == len(self._repeats) == 2:
            return f"alternating like iterations {every_other[0]} and {every_other[1]}"
        usual, *others = sorted(self._repeats, key=lambda shown: -self._repeats[shown].count)
        text = "like the one before" if usual == self._first - 1 else f"like iteration {usual}"
        if exceptions := [f"{self._repeats[shown].describe()} like iteration {shown}" for shown in others]:
            text += f", except that {' and '.join(exceptions)}"
        return text


class _Iterations:
    """The iterations of one run of an engine. It shows the first of each epoch, and any that is like none before."""

    def __init__(self, emit: Callable[[Line], None], level: int) -> None:
        self._emit = emit
        self._level = level
        self._shown: dict[Pattern, _Shown] = {}
        #: The same iterations, by their patterns without details.
        self._shown_plain: dict[Pattern, _Shown] = {}
        self._fold: _Fold | None = None
        self._epoch_begins = True
        self._iteration: int | None = None
        self._pattern: list[tuple[int, Hashable]] = []
        self._roles: list[Role] = []
        self._shapes: list[tuple[str, Shape]] = []
        #: The patterns that this iteration may yet turn out to have, and its lines for as long as there are any.
        self._candidates: list[Pattern] = []
        self._held: list[Line] = []

    def feed(self, line: Line, iteration: int) -> None:
        if iteration != self._iteration:
            self._end_iteration()
            self._iteration = iteration
            self._candidates = [] if self._epoch_begins else [*self._shown, *self._shown_plain]
            self._epoch_begins = False
        if line.content.key is None:
            self._candidates = []
            self._held.append(line)
            self._release()
            return
        position, step = len(self._pattern), (line.indent, line.content.key)
        self._pattern.append(step)
        self._roles.append(line.role)
        self._shapes += line.content.shapes
        self._held.append(line)
        self._candidates = [each for each in self._candidates if position < len(each) and each[position] == step]
        if not self._candidates:
            self._release()

    def end_epoch(self) -> None:
        self._end_iteration()
        self._release()
        self._epoch_begins = True

    def catch_up(self) -> None:
        """Show what is held back. The iteration under way can then no longer be folded."""
        self._candidates = []
        self._release()

    def _end_iteration(self) -> None:
        if self._iteration is None:
            return
        pattern = tuple(self._pattern)
        like = self._shown.get(pattern)
        if like is None and "plain step" in self._roles:
            like = self._shown_plain.get(pattern)
        if like is not None and pattern in self._candidates:
            self._fold = self._fold or _Fold(self._held[0], self._iteration)
            self._fold.add(self._iteration, self._held, like)
            self._held = []
        else:
            self._release()
            shown = _Shown(self._iteration, tuple(self._shapes))
            plain = tuple(step for step, role in zip(pattern, self._roles, strict=True) if role != "detail")
            remember(self._shown, pattern, shown, _MOST_PATTERNS)
            remember(self._shown_plain, plain, shown, _MOST_PATTERNS)
        self._iteration = None
        for noted in (self._pattern, self._roles, self._shapes):
            noted.clear()

    def _release(self) -> None:
        if self._fold is not None:
            self._emit(self._fold.summary(self._level))
        for line in self._held:
            self._emit(line)
        self._fold = None
        self._held = []


class Folding:
    """Folds each engine's iterations, the innermost engine's first. Level 0 is the outermost engine."""

    def __init__(self, write: Callable[[Line], None], first_level: int = 0) -> None:
        self._write = write
        self._first_level = first_level
        self._loops: dict[tuple[int, RunKey], _Iterations] = {}
        self._previous: Line | None = None
        self._repeats = 0

    def feed(self, line: Line, *, may_repeat: bool = False) -> None:
        """Repeats are counted, such as the backward passes of L-BFGS, whose number differs in each iteration."""
        if may_repeat and line == self._previous:
            self._repeats += 1
            return
        self._end_repeats()
        self._previous = line
        self._route(line, len(line.place) - 1)

    def _end_repeats(self) -> None:
        line = self._previous
        count = self._repeats
        self._repeats = 0
        if line is not None and count:
            text = line.content.text if count == 1 else f"{line.content.text} (x {count} more)"
            self._route(line._replace(content=line.content._replace(text=text)), len(line.place) - 1)

    def _route(self, line: Line, level: int) -> None:
        if level < self._first_level:
            self._write(line)
            return
        run, iteration = line.place[level]
        if iteration is None:
            if (level, run) in self._loops:
                self._loops[level, run].end_epoch()
            self._route(line, level - 1)
            return
        if (level, run) not in self._loops:
            self._loops[level, run] = _Iterations(lambda passed: self._route(passed, level - 1), level)
        self._loops[level, run].feed(line, iteration)

    def end_run(self, level: int, run: RunKey) -> None:
        self._end_repeats()
        if (loop := self._loops.pop((level, run), None)) is not None:
            loop.end_epoch()

    def catch_up(self) -> None:
        self._end_repeats()
        for key in sorted(self._loops, key=lambda key: -key[0]):
            self._loops[key].catch_up()

    def flush(self) -> None:
        self._end_repeats()
        while self._loops:
            self.end_run(*max(self._loops, key=lambda key: key[0]))
