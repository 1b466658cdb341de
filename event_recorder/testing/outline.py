"""A run as indented text for snapshots: loops are folded, and nothing in it varies from run to run."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from event_recorder.schema import ITERATION_EVENTS, Row
from event_recorder.storage.reader import Reader
from event_recorder.text import printable

_LONGEST_PATTERN = 8
_DATA_ENDED = "DATALOADER_STOP_ITERATION"
_PLACE = ["seq", "parent_seq", "engine_id", "engine_run", "engine", "epoch", "iteration"]
_COLUMNS = {"events": ["event"], "handlers": ["handler", "status"], "steps": ["status"]}


class _Item(NamedTuple):
    label: str
    inner: tuple["_Item", ...] = ()
    times: int = 1


#: An `engine_id` and an `engine_run`.
_Run = tuple[int | None, int | None]


class _Row(NamedTuple):
    seq: int
    label: str
    run: _Run
    engine: str | None
    #: None for a row outside that loop.
    epoch: int | None
    iteration: int | None


def outline(recording: Reader) -> str:
    """The run as indented text with loops folded, and no times, addresses or paths."""
    ranks = [
        _Item(f"rank {reader.manifests[0].global_rank}", _Tree(reader).items(None, None))
        for reader in recording.each_process()
    ]
    items = ranks[0].inner if len(ranks) == 1 else tuple(ranks)
    return "".join(f"{line}\n" for line in _lines(items, 0))


def _read(table: str, row: Row) -> _Row:
    if table == "events":
        label = row["event"]
    else:
        label = row["handler"] if table == "handlers" else "step"
        if row["status"] != "ran":
            label += f" [{row['status']}]"
    epoch = None if label in ("STARTED", "COMPLETED", "TERMINATE") else row["epoch"]
    iteration = row["iteration"] if table == "steps" or label in ITERATION_EVENTS else None
    if label == _DATA_ENDED and iteration is not None:
        iteration += 1  # it lies inside the next one's fetch
    return _Row(row["seq"], label, (row["engine_id"], row["engine_run"]), row["engine"], epoch, iteration)


class _Tree:
    def __init__(self, reader: Reader) -> None:
        self._inside: dict[int | None, list[_Row]] = defaultdict(list)
        for table, columns in _COLUMNS.items():
            filters = [("status", "!=", "filtered")] if table == "handlers" else None
            for batch in reader.arrow(table, [*_PLACE, *columns], filters).to_batches(4096):
                for row in batch.to_pylist():
                    self._inside[row["parent_seq"]].append(_read(table, row))

    def items(self, parent: int | None, outer_run: _Run | None) -> tuple[_Item, ...]:
        # Unless a handler is on it, the end of the data would only set each epoch's first iteration apart.
        rows = [row for row in self._inside.get(parent, ()) if row.label != _DATA_ENDED or row.seq in self._inside]
        items: list[_Item] = []
        for (run, engine), own in groupby(sorted(rows), lambda row: (row.run, row.engine)):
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
        at = 0
        while at < len(items):
            pattern = items[at : at + length]
            end = at + length
            while items[end : end + length] == pattern:
                end += length
            if end > at + length:
                items[at:end] = [_Item("repeat", tuple(pattern), (end - at) // length)]
            at += 1
    return tuple(items)


def _lines(items: tuple[_Item, ...], depth: int) -> Iterator[str]:
    for item in items:
        yield "  " * depth + printable(item.label) + (f" x {item.times}" if item.times > 1 else "")
        yield from _lines(item.inner, depth + 1)
