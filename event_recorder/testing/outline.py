"""A run as indented text for snapshots: loops are folded, and nothing in it varies from run to run."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from event_recorder.schema import ITERATION_EVENTS
from event_recorder.storage.reader import Reader
from event_recorder.text import printable

_LONGEST_PATTERN = 8


class _Item(NamedTuple):
    label: str
    inner: tuple["_Item", ...] = ()
    times: int = 1


class _Row(NamedTuple):
    seq: int
    label: str
    run: Any = None
    engine: str | None = None
    epoch: int | None = None
    iteration: int | None = None


def outline(recording: Reader) -> str:
    processes = recording.each_process()
    items = [_Item(f"rank {reader.manifests[0].global_rank}", _Tree(reader).items(None, None)) for reader in processes]
    return "".join(f"{line}\n" for line in _lines(items[0].inner if len(items) == 1 else tuple(items), 0))


class _Tree:
    def __init__(self, reader: Reader) -> None:
        self._inside: dict[int | None, list[_Row]] = defaultdict(list)
        place = ["seq", "parent_seq", "engine_id", "engine_run", "engine", "epoch", "iteration"]
        for table, columns in (("events", ["event"]), ("handlers", ["handler", "status"]), ("steps", ["status"])):
            rows = reader.arrow(table, place + columns, [("status", "!=", "filtered")] if table == "handlers" else None)
            for seq, parent, engine_id, run, engine, epoch, iteration, *rest in zip(
                *rows.to_pydict().values(), strict=True
            ):
                label = rest[0] if table != "steps" else "step"
                label += f" [{rest[-1]}]" if table != "events" and rest[-1] != "ran" else ""
                if label == "DATALOADER_STOP_ITERATION" and iteration is not None:
                    iteration += 1  # it lies inside the next one's fetch
                in_loop = table == "steps" or label in ITERATION_EVENTS
                in_epoch = label not in ("STARTED", "COMPLETED", "TERMINATE")
                row = _Row(
                    seq, label, (engine_id, run), engine, epoch if in_epoch else None, iteration if in_loop else None
                )
                self._inside[parent].append(row)

    def items(self, parent: int | None, outer_run: Any) -> tuple[_Item, ...]:
        # Unless a handler is on it, this event would only set each epoch's first iteration apart.
        rows = sorted(
            r for r in self._inside.get(parent, ()) if r.label != "DATALOADER_STOP_ITERATION" or r.seq in self._inside
        )
        items: list[_Item] = []
        for (run, engine), own in groupby(rows, lambda row: (row.run, row.engine)):
            if run == outer_run or engine is None:
                items += map(self._item, own)
            else:
                items.append(_Item(engine, self._loop(list(own), "epoch")))
        return _fold(items)

    def _item(self, row: _Row) -> _Item:
        return _Item(row.label, self.items(row.seq, row.run) if row.seq in self._inside else ())

    def _loop(self, rows: list[_Row], counter: str) -> tuple[_Item, ...]:
        items: list[_Item] = []
        for number, group in groupby(rows, lambda row: getattr(row, counter)):
            if not number:
                items += map(self._item, group)
            elif counter == "epoch":
                items.append(_Item("epoch", self._loop(list(group), "iteration")))
            else:
                items.append(_Item("iteration", _fold([self._item(row) for row in group])))
        return _fold(items)


def _fold(items: list[_Item]) -> tuple[_Item, ...]:
    """Fold equal neighbours, then patterns of them such as nine plain iterations and one that logs."""
    items = [item._replace(times=item.times * len(list(same))) for item, same in groupby(items)]
    for length in range(2, min(_LONGEST_PATTERN, len(items) // 2) + 1):
        folded, at = [], 0
        while at < len(items):
            pattern, times = items[at : at + length], 1
            while items[at + times * length : at + (times + 1) * length] == pattern:
                times += 1
            folded.append(_Item("repeat", tuple(pattern), times) if times > 1 else items[at])
            at += times * length if times > 1 else 1
        items = folded
    return tuple(items)


def _lines(items: tuple[_Item, ...], depth: int) -> Iterator[str]:
    for item in items:
        yield "  " * depth + printable(item.label) + (f" x {item.times}" if item.times > 1 else "")
        yield from _lines(item.inner, depth + 1)
