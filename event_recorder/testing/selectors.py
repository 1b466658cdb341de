"""Selectors: values that say which rows an assertion is about. Names match exactly, and an object only itself."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, SupportsIndex, TypeAlias

from event_recorder.errors import SettingError
from event_recorder.identity import callable_name
from event_recorder.schema import event_name
from event_recorder.selection import Ranges
from event_recorder.storage.journal.records import STATUSES

#: Epochs or iterations: `3`, `[1, 5]`, `range(2, 9)`, `"1,50-52"`, or None for all.
Counts: TypeAlias = int | str | Collection[int | range] | None
_DEFAULTS = {"status": "ran", "skipped": False}


@dataclass(frozen=True)
class Numbers:
    """Whole numbers, kept as ranges so that a long one costs nothing."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, name: str, given: object) -> "Numbers":
        refusal = SettingError(f"{name} must be a whole number, a list or range of them, or text such as '1,50-52'")
        if isinstance(given, str):
            try:
                return cls(tuple(range(first, last + 1) for first, last in Ranges.parse(given).spans))
            except SettingError:
                raise SettingError(f"{refusal}, not {given!r}") from None
        is_single = isinstance(given, range) or getattr(given, "ndim", None) == 0
        ranges = []
        for item in given if isinstance(given, Collection) and not is_single else [given]:
            if isinstance(item, range):
                ranges.append(item if item.step > 0 else item[::-1])
            elif isinstance(item, SupportsIndex):
                ranges.append(range(operator.index(item), operator.index(item) + 1))
            else:
                raise SettingError(f"{refusal}, not {item!r}")
        if not any(ranges):
            raise SettingError(f"{name}={given!r} is empty, so it could match nothing")
        return cls(tuple(filter(None, ranges)))

    def __contains__(self, number: int) -> bool:
        return any(number in one for one in self.ranges)

    def __str__(self) -> str:
        def text(one: range) -> str:
            if one[0] == one[-1]:
                return str(one[0])
            return f"{one[0]}-{one[-1]}" + (f" by {one.step}" if one.step > 1 else "")

        return ",".join(map(text, self.ranges))


@dataclass(frozen=True)
class Value:
    """A value of a state key, in the two forms that a recording has."""

    text: str
    number: float | None = None

    @classmethod
    def parse(cls, given: Any) -> "Value":
        if isinstance(given, Enum):
            if not isinstance(given, str):
                return cls(given.name)
            given = given.value
        if getattr(given, "ndim", None) == 0:
            given = given.item()
        if isinstance(given, int | float):
            return cls(repr(given), given)
        if given is None or isinstance(given, str):
            return cls(repr(given))
        raise SettingError(
            f"to must be a number, a boolean, text, an enum member or None, not a {type(given).__name__}"
        )


@dataclass(frozen=True, eq=False)
class Selector:
    function: str
    table: str
    #: An event, handler, optimizer, scheduler or state key, or its name.
    subject: object = None
    engine: object = None
    #: Columns and the values that they must have.
    columns: tuple[tuple[str, object], ...] = ()
    #: The new value of a state key, if that matters.
    to: Value | None = None

    @property
    def name(self) -> str | None:
        if self.subject is None or isinstance(self.subject, str):
            return self.subject
        return event_name(self.subject) if self.function == "event" else callable_name(self.subject)

    def __repr__(self) -> str:
        terms = [self.name] if self.name else []
        if self.to is not None:
            terms.append(f"to={self.to.text}")
        if isinstance(self.engine, str):
            terms.append(f"engine={self.engine}")
        elif self.engine is not None:
            terms.append(f"engine=<{type(self.engine).__name__}>")
        terms += [f"{name}={value}" for name, value in self.columns if _DEFAULTS.get(name) != value]
        return f"{self.function}({', '.join(terms)})"


def _select(function: str, table: str, subject: object, engine: object, **given: object) -> Selector:
    columns = {name: value for name, value in given.items() if value is not None}
    for name in columns.keys() & {"epoch", "iteration"}:
        columns[name] = Numbers.parse(name, columns[name])
    if "status" in columns:
        columns["status"] = _keyword("status", columns["status"], STATUSES)
    return Selector(function, table, subject, engine, tuple(columns.items()))


def _keyword(name: str, text: object, accepted: tuple[str, ...]) -> str:
    if (word := str(text).strip().lower()) not in accepted:
        raise SettingError(f"{name} must be one of {', '.join(accepted)}, not {text!r}")
    return word


def event(name: object, *, engine: object = None, epoch: Counts = None, iteration: Counts = None) -> Selector:
    """A fired or tracked event. A bare `Events.X` or string does as well wherever a selector is wanted."""
    if not isinstance(name, str) and not isinstance(getattr(name, "name", None), str):
        raise SettingError(f"{name!r} is neither a selector nor an event; for a handler, write handler(...)")
    if getattr(name, "filter", None) is not None:
        raise SettingError(f"a filter is for attaching handlers; select {event_name(name)} with epoch= or iteration=")
    return _select("event", "events", name, engine, epoch=epoch, iteration=iteration)


def handler(
    function: object,
    *,
    engine: object = None,
    epoch: Counts = None,
    iteration: Counts = None,
    event: object = None,
    status: str | None = "ran",
) -> Selector:
    """Calls of a function, of a callable object, of what an object's `attach` added, or of all that have this name.

    A class stands for its instances and their methods, with those of its subclasses. `status=None` matches any status.
    """
    if isinstance(function, type) and hasattr(function, "attach_output_handler"):
        raise SettingError(f"a {function.__name__} works through handlers of other classes; give the object itself")
    if not (isinstance(function, str) or callable(function) or hasattr(type(function), "attach")):
        raise SettingError(f"{function!r} is not a handler, the name of one, or an object with an attach method")
    on = None if event is None else event_name(event)
    return _select("handler", "handlers", function, engine, epoch=epoch, iteration=iteration, event=on, status=status)


def step(
    *, engine: object = None, epoch: Counts = None, iteration: Counts = None, status: str | None = None
) -> Selector:
    """Calls of the process function."""
    return _select("step", "steps", None, engine, epoch=epoch, iteration=iteration, status=status)


def dataloader(
    call: str, *, engine: object = None, epoch: Counts = None, iteration: Counts = None, status: str | None = None
) -> Selector:
    """`load`, `iter` or `next`. The `next` that ends the data is among them, with the status `exhausted`."""
    call = _keyword("call", call, ("load", "iter", "next"))
    return _select(
        "dataloader", "dataloader_calls", None, engine, call=call, epoch=epoch, iteration=iteration, status=status
    )


def backward(*, engine: object = None, epoch: Counts = None, iteration: Counts = None) -> Selector:
    """Calls of backward."""
    return _select("backward", "backward_calls", None, engine, epoch=epoch, iteration=iteration)


def optimizer_step(
    optimizer: object = None,
    *,
    engine: object = None,
    epoch: Counts = None,
    iteration: Counts = None,
    skipped: bool | None = False,
) -> Selector:
    """Steps of any optimizer, of one, or of a class; each counts once, however many groups it has."""
    return _select(
        "optimizer_step", "optimizer_steps", optimizer, engine, epoch=epoch, iteration=iteration, skipped=skipped
    )


def scheduler_step(
    scheduler: object = None, *, engine: object = None, epoch: Counts = None, iteration: Counts = None
) -> Selector:
    """Calls of any scheduler, of one, or of a class."""
    return _select("scheduler_step", "scheduler_steps", scheduler, engine, epoch=epoch, iteration=iteration)


def state_change(
    key: str, *, to: object = ..., engine: object = None, epoch: Counts = None, iteration: Counts = None
) -> Selector:
    """A handler or step gave a new value to a key, such as `best`, `metrics.accuracy` or `should_terminate`.

    `to` is the new value; a float matches to one part in a million. `engine` is the one whose state it is. Where
    another engine's handler made the change, `epoch` and `iteration` are the outermost engine's.
    """
    if not isinstance(key, str) or not key.strip():
        raise SettingError(f"{key!r} is not a state key, such as metrics.accuracy")
    key = key.strip().removeprefix("state.")
    selector = _select("state_change", "state_changes", key, engine, epoch=epoch, iteration=iteration)
    return selector if to is ... else replace(selector, to=Value.parse(to))
