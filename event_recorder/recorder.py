"""`EventRecorder`: add rows of your own to the active recordings, and look at them."""

import functools
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from event_recorder.introspect.torch.compiler import is_compiling
from event_recorder.masking import mask_text
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Row, event_name


class _Switchable(Protocol):
    @property
    def enabled(self) -> bool: ...


P = ParamSpec("P")
T = TypeVar("T")
Self = TypeVar("Self", bound=_Switchable)
Rows = list[Row]


def enabled_only(method: Callable[Concatenate[Self, P], T]) -> Callable[Concatenate[Self, P], T | None]:
    """Make a method do nothing, and return None, unless `self.enabled`."""

    @functools.wraps(method)
    def gated(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        return method(self, *args, **kwargs) if self.enabled else None

    return gated


class EventRecorder:
    """Writes to every active recording, and reads from the innermost.

    It has no store of its own: each list is read from the recording when asked for, so changing one changes nothing.
    """

    @property
    def enabled(self) -> bool:
        """Whether anything is being recorded. Nothing is inside a compiled function, whose graph that would split."""
        return len(active.sessions) > 0 and not is_compiling()  # torch 2.10 cannot trace `bool` of a list

    @enabled_only
    @contained
    def track_event(
        self,
        evt_type: object,
        evt_value: object = None,
        global_rank: int | None = None,
        local_rank: int | None = None,
        comment: str = "",
    ) -> None:
        """Add a row to the `events` table. The ranks default to this process's."""
        from event_recorder.introspect.python.values import as_json  # it loads torch

        ranks = {"global_rank": global_rank, "local_rank": local_rank}
        row = {
            "event": event_name(evt_type),
            "value": None if evt_value is None else as_json(evt_value),
            "comment": "" if comment is None else mask_text(str(comment)),
            **{name: operator.index(rank) for name, rank in ranks.items() if rank is not None},
        }
        active.start_writing()
        write_row("events", row)

    @enabled_only
    @contained
    def track_load_dataloader_call(self, name: str, dataloaders: Iterable[object]) -> None:
        """Add a `load` row to the `dataloader_calls` table, for a list of loaders or a single one."""
        from event_recorder.introspect.python.lengths import length_of

        if isinstance(dataloaders, dict):
            dataloaders = list(dataloaders.values())
        elif not isinstance(dataloaders, list | tuple):
            dataloaders = [dataloaders]
        lengths = [length_of(loader) for loader in dataloaders]
        active.start_writing()
        engine = local.lane.scope.engine
        done = 0 if engine is None else int(engine.state.iteration)
        row = {"call": "load", "origin": "tracked", "name": str(name), "num_loaders": len(lengths), "lengths": lengths}
        write_row("dataloader_calls", {**row, "global_step": done})

    def count_events(self, name: object) -> int:
        """How many events, fired or tracked, have exactly this name."""
        return len(self._read("events", ["seq"], [("event", "==", event_name(name))]))

    @property
    def events(self) -> Rows:
        """Fired and tracked events. `timestamp` is in seconds, as from `time.time`."""
        rows = self._read("events", ["timestamp", "event", "value", "global_rank", "local_rank", "comment"])
        for row in rows:
            row["timestamp"] = row["timestamp"].timestamp()
            row["value"] = row["value"] and json.loads(row["value"])
            row["comment"] = row["comment"] or ""
        return rows

    @property
    def dataloader_sequence_calls(self) -> Rows:
        """Every time data was given to an engine or tracked."""
        return [call for call, _ in self._loads()]

    @property
    def train_dataloader_calls(self) -> Rows:
        return [call for call, split in self._loads() if split == "train"]

    @property
    def val_dataloader_calls(self) -> Rows:
        return [call for call, split in self._loads() if split == "val"]

    @property
    def test_dataloader_calls(self) -> Rows:
        return [call for call, split in self._loads() if split == "test"]

    def _loads(self) -> list[tuple[Row, str | None]]:
        columns = ["global_step", "epoch", "num_loaders", "lengths", "name", "origin"]
        loads = []
        for row in self._read("dataloader_calls", columns, [("call", "==", "load")]):
            # Every "evaluator" contains "val", so in an engine's name "test" says more.
            splits = ("train", "val", "test") if row.pop("origin") == "tracked" else ("test", "train", "val")
            loads.append((row, next((split for split in splits if split in row["name"].lower()), None)))
        return loads

    def _read(self, table: str, columns: list[str], filters: Any = None) -> Rows:
        if not self.enabled or active.sessions[-1].path is None:
            return []
        from event_recorder.storage.reader import Reader

        rows: Rows = Reader(active.sessions[-1].path).arrow(table, columns, filters).to_pylist()
        return rows
