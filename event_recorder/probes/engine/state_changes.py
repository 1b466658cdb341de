"""The `state_changes` table: what each handler and step rebound."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple, TypeVar

from ignite.engine.engine import Engine
from ignite.engine.events import State
from torch.optim import Optimizer

from event_recorder.introspect.python.objects import ABSENT
from event_recorder.introspect.python.values import state_summary
from event_recorder.introspect.torch.optimizers import groups_of, innermost
from event_recorder.introspect.torch.tensors import host_number, is_tensor, scalar
from event_recorder.masking import MASK
from event_recorder.probes.emit import can_measure, emit_row
from event_recorder.probes.engines import as_target, history_of
from event_recorder.runtime.faults import contained, report
from event_recorder.runtime.lanes import local
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Row

T = TypeVar("T")

_REQUESTS = ("should_terminate", "should_terminate_single_epoch", "should_interrupt")
_SCALARS = (int, float, str, bool, type(None))
_MOST_WATCHED = 8

#: An engine, its state, copies of the state's attributes and of its metrics, and its `_REQUESTS`.
_Snapshot = tuple[Engine, State, dict[str, object], dict[object, object] | None, object, object, object]


@dataclass
class Actor:
    """A handler or a step."""

    #: `handler` and `handler_id`.
    labels: Row
    #: The attributes of a state that its source assigns or deletes.
    rebinds: frozenset[str] = frozenset()
    #: Its source changes a state, or runs an engine.
    may_write: bool = False
    #: In how many calls it was seen to change something.
    changes: int = 0

    def is_watched_in_plain_steps(self, steps: int) -> bool:
        """One that sets a metric or stops the run now and then is. One that writes in most steps no longer is."""
        if 2 * self.changes > steps:
            self.may_write = False
        return self.may_write


class _Described(NamedTuple):
    """What is needed of a value, without the value."""

    id: int
    text: str | None
    number: float | None


_NOBODY = Actor({})


class Watch:
    """Compares, by identity alone, the values that a handler could rebind before and after it runs.

    This is done around every handler, so it is written for speed. Old values are held only while an event lasts.
    """

    def __init__(self, engines: list[Engine]) -> None:
        self._engines = [weakref.ref(engine) for engine in engines]
        self._running = len(engines)
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._snapshots: list[_Snapshot] = []
        self._rates: list[tuple[str, list[Row], list[object]]] = []
        #: What is running; None between events.
        self._actor: Actor | None = None

    @property
    def is_looking(self) -> bool:
        return self._actor is not None

    def add_engine(self, engine: Engine) -> None:
        self._add(self._engines, engine, self._running)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._add(self._optimizers, innermost(optimizer), 0)

    @contained
    def _add(self, watched: list[Any], thing: object, permanent: int) -> None:
        if all(known() is not thing for known in watched):
            self.flush()
            alive = [known for known in watched[permanent:] if known() is not None]
            watched[permanent:] = [*alive[-_MOST_WATCHED:], weakref.ref(thing)]
            self.rebase()

    def during(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """Watch while `function` dispatches an event."""
        __tracebackhide__ = True
        outer = self._actor
        try:
            if outer is None:
                self._actor = _NOBODY
                self._look()
            else:
                self.flush()
            return function(*arguments)
        finally:
            self._actor = outer
            if outer is None:
                self._snapshots, self._rates = [], []

    def begin(self, actor: Actor) -> None:
        """Watch a step, until `end`."""
        self._actor = actor
        self._look()
        if actor.rebinds:
            self._let_go(actor.rebinds)

    def end(self) -> None:
        try:
            for engine, state, values, *_ in self._snapshots[:1]:  # this changes in every step, so it has a short cut
                before, values["output"] = values.get("output"), state.__dict__.get("output")
                if values["output"] is not before:
                    self.note(engine, "output", before, values["output"])
            self.flush()
        finally:
            self._actor, self._snapshots, self._rates = None, [], []

    def call(self, actor: Actor, function: Callable[..., T], arguments: tuple[object, ...]) -> T:
        """Call a handler, and put what changes down to it."""
        __tracebackhide__ = True
        self._actor = actor
        if actor.rebinds:
            self._let_go(actor.rebinds)
        try:
            return function(*arguments)
        finally:
            self.flush()

    @contained
    def _let_go(self, keys: frozenset[str]) -> None:
        """A handler that drops a large value, to free its memory, must not find that we still hold it."""
        for _, _, values, *_ in self._snapshots:
            for key in keys & values.keys():
                if type(values[key]) not in _SCALARS and key != "metrics":
                    values[key] = _described(key, values[key])

    def rebase(self) -> None:
        """Forget what has changed since the last look: a nested run has accounted for it."""
        if self._actor is not None:
            self._look()

    def _look(self) -> None:
        snapshots = self._snapshots = []
        try:
            for reference in self._engines:
                if (engine := reference()) is not None:
                    state = engine.state
                    values = state.__dict__.copy()
                    metrics: Any = values.get("metrics")
                    metrics = dict.copy(metrics) if issubclass(type(metrics), dict) else None
                    requests = engine.should_terminate, engine.should_terminate_single_epoch, engine.should_interrupt
                    snapshots.append((engine, state, values, metrics, *requests))
            if self._optimizers:
                rates = self._rates = []
                for optimizer in (reference() for reference in self._optimizers):
                    if groups := groups_of(optimizer):
                        rates.append((type(optimizer).__name__, groups, [group.get("lr") for group in groups]))
        except Exception as error:
            report("watching the state", error)

    def flush(self) -> None:
        """Put what has changed down to whatever is running."""
        for engine, state, values, metrics, terminate, terminate_epoch, interrupt in self._snapshots:
            now = state.__dict__
            if not (
                len(now) == len(values)
                and all(map(is_, now.values(), values.values()))
                and engine.should_terminate is terminate
                and engine.should_terminate_single_epoch is terminate_epoch
                and engine.should_interrupt is interrupt
                and engine.state is state
                and (metrics is None or dict.__len__(state.metrics) == len(metrics))
                and (not metrics or all(map(is_, dict.values(state.metrics), metrics.values())))
            ):
                self._write_changes()
                return
        for _, groups, rates in self._rates:
            if len(groups) != len(rates) or not all(map(is_, [group.get("lr") for group in groups], rates)):
                self._write_changes()
                return

    @contained
    def _write_changes(self) -> None:
        (self._actor or _NOBODY).changes += 1
        old = {(id(engine), key): (engine, value) for engine, key, value in self._entries()}
        self._look()
        new = {(id(engine), key): (engine, value) for engine, key, value in self._entries()}
        for place, (engine, _) in (old | new).items():
            before = old[place][1] if place in old else ABSENT
            after = new[place][1] if place in new else ABSENT
            if before is not after:
                self.note(engine, place[1], before, after)

    def _entries(self) -> Iterator[tuple[Engine, str, object]]:
        for engine, _, values, metrics, *requests in self._snapshots:
            yield from ((engine, key, value) for key, value in values.items() if key != "metrics" or metrics is None)
            yield from ((engine, f"metrics.{key}", value) for key, value in (metrics or {}).items())
            yield from ((engine, key, value) for key, value in zip(_REQUESTS, requests, strict=True))
        seen: Counter[str] = Counter()
        for kind, _, rates in self._rates if self._snapshots else ():
            seen[kind] += 1
            name = kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"
            yield from ((self._snapshots[0][0], f"lr.{name}.{group}", rate) for group, rate in enumerate(rates))

    @contained
    def note(self, engine: Engine, key: str, before: object, after: object) -> None:
        if history_of(engine).lane not in (None, local.lane.number):
            return  # another thread is running it
        if type(before) is type(after) and type(after) in _SCALARS and before == after:
            return
        old, new = _described(key, before), _described(key, after)
        if (old.id, old.text) == (new.id, new.text):  # it was let go of, and has not been rebound after all
            return
        row = {**(self._actor or _NOBODY).labels, **as_target(engine), "key": key}
        row |= {
            "before_text": old.text,
            "after_text": new.text,
            "before_number": old.number,
            "after_number": new.number,
        }
        # The numbers of a batch or an output are in `tensors`.
        on_device = scalar(after) if new.number is None and key not in ("batch", "output") else None
        if is_tensor(on_device) and can_measure():
            emit_row("state_changes", row, "after_number", on_device)
        else:
            write_row("state_changes", row)


def _described(key: str, value: object) -> _Described:
    if type(value) is _Described:
        return value
    if type(value) is float:
        return _Described(id(value), repr(value), value)
    if value is ABSENT or value is None:
        return _Described(id(value), "None" if value is None else None, None)
    text = state_summary(key, value)
    return _Described(id(value), text, None if text is MASK or type(value) is bool else host_number(value))
