"""Leaving out iterations that show nothing new, while holding back as few lines as possible."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

#: How often in an epoch an iteration is shown if it differs from the one before, as under `every=10`.
MOST_SHOWN = 3
_MOST_SHAPES = 64

#: For each engine from the outermost in: its run, and its iteration or None between iterations.
Place = tuple[tuple[Hashable, int | None], ...]


class Line(NamedTuple):
    place: Place
    indent: int
    shape: str
    details: str = ""


class _Loop:
    """The iterations of one run of an engine, from one epoch boundary to the next."""

    def __init__(self, emit: Callable[[Line], None], level: int) -> None:
        self._emit, self._level = emit, level
        self._iteration: int | None = None
        self._shape: list[tuple[int, str]] = []
        self._previous: list[tuple[int, str]] = []
        self._shown: Counter[tuple[tuple[int, str], ...]] = Counter()
        self._candidates: list[list[tuple[int, str]]] = []
        self._held: list[Line] = []
        self._folded: tuple[Line, int, int, bool] | None = None

    def feed(self, line: Line, iteration: int) -> None:
        if iteration != self._iteration:
            self._end_iteration()
            self._iteration = iteration
            self._candidates = [self._previous, *(list(s) for s, count in self._shown.items() if count >= MOST_SHOWN)]
        at, step = len(self._shape), (line.indent, line.shape)
        self._shape.append(step)
        self._held.append(line)
        self._candidates = [shape for shape in self._candidates if shape[at : at + 1] == [step]]
        if not self._candidates:
            self._release()

    def _end_iteration(self) -> None:
        if self._iteration is None:
            return
        if self._shape in self._candidates:
            line, first, _, same = self._folded or (self._held[0], self._iteration, 0, True)
            self._folded = line, first, self._iteration, same and self._shape == self._previous
            self._held = []
        else:
            self._release()
            if len(self._shown) < _MOST_SHAPES or tuple(self._shape) in self._shown:
                self._shown[tuple(self._shape)] += 1
        self._previous, self._shape, self._iteration = self._shape, [], None

    def _release(self) -> None:
        if self._folded is not None:
            (line, first, last, same), self._folded = self._folded, None
            which = f"iteration {first}" if first == last else f"iterations {first}-{last} (x {last - first + 1})"
            like = "the one before" if same else "earlier ones"
            self._emit(Line(line.place[: self._level], line.indent, "...", f" {which} like {like}"))
        held, self._held = self._held, []
        for line in held:
            self._emit(line)

    def flush(self) -> None:
        self._end_iteration()
        self._release()


class Folder:
    """Folds each engine's iterations, the innermost first."""

    def __init__(self, write: Callable[[Line], None]) -> None:
        self._write = write
        self._loops: dict[tuple[int, Hashable], _Loop] = {}

    def feed(self, line: Line, level: int | None = None) -> None:
        level = len(line.place) - 1 if level is None else level
        if level < 0:
            self._write(line)
            return
        run, iteration = line.place[level]
        if iteration is None:
            self.end(level, run)
            self.feed(line, level - 1)
            return
        if (level, run) not in self._loops:
            self._loops[level, run] = _Loop(lambda passed: self.feed(passed, level - 1), level)
        self._loops[level, run].feed(line, iteration)

    def end(self, level: int, run: Hashable) -> None:
        if (loop := self._loops.pop((level, run), None)) is not None:
            loop.flush()

    def flush(self) -> None:
        while self._loops:
            self.end(*max(self._loops, key=lambda key: key[0]))
