"""Finding a selector's rows, and refusing one that could only ever match nothing."""

import math
import os
import re
import socket
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from event_recorder import identity
from event_recorder.masking import MASK
from event_recorder.schema import BUILTIN_EVENTS, ENGINE_KEYS, TABLES, Channel, channel_names
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.testing.explain import attachments, failure
from event_recorder.testing.selectors import Numbers, Selector, Value, event
from event_recorder.text import listing, nearest, plural
from event_recorder.views.runs import engine_names
from event_recorder.views.tables import Tables

__tracebackhide__ = True

#: For each selector with a subject: its column, what numbers its objects, and the table that lists even idle ones.
_SUBJECTS = {
    "handler": ("handler", identity.handler_ids, "registrations"),
    "optimizer_step": ("optimizer", identity.optimizer_ids, "parameters"),
    "scheduler_step": ("scheduler", identity.scheduler_ids, "schedulers"),
}
_REQUESTS = ("should_terminate", "should_terminate_single_epoch", "should_interrupt")
#: A summary of text that was shortened, or that is a sample and so has only its length.
_NOT_WHOLE = re.compile(r"""['"].*\.\.\.|str\[\d+\]""")
#: Relative. It lets `to=0.01` match a float32, and `0.1 * 0.1`.
_TOLERANCE = 1e-6
_LARGEST = int(np.iinfo(np.int64).max)


def as_selector(value: object) -> Selector:
    return value if isinstance(value, Selector) else event(value)


class Matcher:
    def __init__(self, recording: Reader) -> None:
        self.reader = recording.pinned()
        self.processes = self.reader.each_process()

    @cached_property
    def _made_here(self) -> bool:
        """Ids stand for objects only in the process that gave them out."""
        here = (os.getpid(), socket.gethostname())
        return any((manifest.pid, manifest.host) == here for manifest in self.reader.manifests)

    def process(self, name: str) -> Reader:
        return self.reader.pinned(lambda manifest: manifest.process == name)

    def require(self, channel: Channel, what: str) -> None:
        for name in set(channel_names(channel)) - self.reader.channels:
            have = ", ".join(sorted(self.reader.channels))
            raise AssertionError(f"{what} needs the {name!r} channel, which was not recorded (only {have}).")

    def engine_filter(self, engine: object, column: str = "engine") -> pc.Expression:
        if engine is None:
            return pc.scalar(True)
        known = [pair for process in self.processes for pair in engine_names(Tables(process, keeps=False)).items()]
        names = {name for _, name in known}
        if isinstance(engine, str):
            _require_known("engine", engine, names)
            return pc.field(column) == engine
        engine_id = identity.engine_ids.find(engine) if self._made_here else None
        if engine_id not in dict(known):
            kind = type(engine).__name__
            raise AssertionError(f"That {kind} object is not an engine of this recording. {nearest('', names)}")
        return pc.field(f"{column}_id") == engine_id

    def filter(self, selector: Selector) -> pc.Expression:
        self.require(TABLES[selector.table].channel, repr(selector))
        if selector.function == "state_change":
            return self._state_filter(selector)
        chosen = self.engine_filter(selector.engine)
        for name, value in selector.columns:
            if name == "event":
                self._require_event(str(value))
            if not isinstance(value, Numbers):
                chosen &= pc.field(name) == value
            elif name == "epoch" and (selector.function == "handler" or selector.engine is not None):
                chosen &= self._epoch_filter(value)
            else:
                chosen &= is_among(name, value)
        if selector.function == "event":
            if isinstance(selector.subject, str):
                self._require_event(selector.subject)
            return chosen & (pc.field("event") == selector.name)
        return chosen if selector.subject is None else chosen & self._subject_filter(selector)

    def background(self, reader: Reader, selectors: Iterable[Selector]) -> list[str]:
        """The end of a failure's text: near misses, where the handlers were attached, and gaps in the recording."""
        lines = []
        handlers = pc.scalar(False)
        for selector in selectors:
            if selector.function == "handler":
                own = self._subject_filter(selector) | (pc.field("handler") == selector.name)  # with its namesakes
                handlers |= own
                statuses = reader.table("handlers", ["status"], own & (pc.field("status") != "ran")).status
                for status, times in statuses.value_counts().items():
                    lines.append(f"{selector.name} has the status {status!r} in {plural(times, 'call')}.")
            elif selector.to is not None and (values := self._values_of(reader, selector)):
                lines.append(f"{selector.name} changed to {listing(values, 8)}.")
        return [*lines, *attachments(reader, handlers), *reader.gaps()]

    @staticmethod
    def rows(reader: Reader, selector: Selector, chosen: pc.Expression) -> pd.DataFrame:
        """`process` and `seq` of each call, and where it was made."""
        columns = ["process", "seq", "engine", "engine_id", "epoch", "iteration"]
        if TABLES[selector.table].grouped:
            return reader.table(selector.table, [*columns, "call_seq"], chosen).drop_duplicates(["process", "call_seq"])
        return reader.table(selector.table, columns, chosen)

    def _distinct(self, table: str, *columns: str) -> pd.DataFrame:
        return to_pandas(Tables(self.reader, keeps=False).arrow_totals(table, columns)).dropna()

    def _epoch_filter(self, epochs: Numbers) -> pc.Expression:
        """An evaluator is always in its own epoch 1, so the epoch that is meant is its trainer's."""
        engines = Tables(self.reader, keeps=False).totals("runs", ["engine_id"], epochs=("epoch", "max"))
        has_one = pc.field("engine_id").isin(pa.array([row.engine_id for row in engines if row.epochs == 1], "int64"))
        return (has_one & is_among("root_epoch", epochs)) | (~has_one & is_among("epoch", epochs))

    def _require_event(self, name: str) -> None:
        if name not in BUILTIN_EVENTS:
            fired = self._distinct("events", "event")
            attached = self._distinct("registrations", "event")
            _require_known("event", name, {*BUILTIN_EVENTS, *fired.event, *attached.event})

    def _subject_filter(self, selector: Selector) -> pc.Expression:
        column, numbering, register = _SUBJECTS[selector.function]
        known = pd.concat([self._distinct(table, column, f"{column}_id") for table in (register, selector.table)])
        names = set(known[column])
        name = selector.name or ""
        if isinstance(selector.subject, type):
            # By name, as the instances may be gone, or in another process.
            family = _family_of(selector.subject)
            members = sorted(other for other in names if other.partition(".")[0] in family)
            if members:
                return pc.field(column).isin(members)
        subject_is_object = not isinstance(selector.subject, str)
        # Such as `Accuracy.completed`, for an `Accuracy`.
        methods = sorted(other for other in names if subject_is_object and other.startswith(f"{name}."))
        if subject_is_object and self._made_here:
            ids = set(known[f"{column}_id"])
            own = ids & {numbering.find(selector.subject)} or ids & numbering.belonging_to(selector.subject)
            if own:
                return pc.field(f"{column}_id").isin(sorted(own))
            if name in names or methods:
                raise AssertionError(f"This {name} is not in the recording, though another {column} of that name is.")
        if name not in names and methods:
            return pc.field(column).isin(methods)
        _require_known(column, name, names)
        return pc.field(column) == name

    def _state_filter(self, selector: Selector) -> pc.Expression:
        if plain := Tables(self.reader, keeps=False).first("steps", [], detailed=False):
            raise failure(
                f"{selector!r} cannot be told: state changes were not recorded in plain steps, the first of which is "
                f"iteration {plain.iteration} of {plain.engine}. Record with every=1, or IGNITE_DEV_DEBUG_EVERY=1."
            )
        keys = {*ENGINE_KEYS, *_REQUESTS, *self._distinct("state_changes", "key").key}
        keys |= set(self.reader.table("accesses", ["key"], [("access", "in", ["read", "write"])]).key.dropna())
        # These change all the time or inside, which is not recorded: `assert_never` would pass by accident.
        if selector.name in ("metrics", "times"):
            raise AssertionError(f"A change inside {selector.name} has a key of its own, such as metrics.accuracy.")
        _require_known("state key", selector.name or "", keys)
        chosen = self.engine_filter(selector.engine, "target_engine") & (pc.field("key") == selector.name)
        own = pc.coalesce(pc.field("engine_id") == pc.field("target_engine_id"), pc.scalar(True))
        for counter, numbers in selector.columns:
            assert isinstance(numbers, Numbers)
            chosen &= (own & is_among(counter, numbers)) | (~own & is_among(f"root_{counter}", numbers))
        if selector.to is None:
            return chosen
        for text in self._values_of(self.reader, selector):
            if MASK in text or _NOT_WHOLE.fullmatch(text):
                raise failure(f"{selector!r} cannot be told: a value of {selector.name} was recorded only as {text}.")
        return chosen & _has_value(selector.to)

    def _values_of(self, reader: Reader, selector: Selector) -> list[str]:
        chosen = self._state_filter(replace(selector, to=None))
        return list(reader.table("state_changes", ["after_text"], chosen).after_text.dropna().unique())


def _family_of(kind: type) -> set[str]:
    """The names of a class and of its subclasses."""
    return {kind.__name__}.union(*map(_family_of, type.__subclasses__(kind)))


def _has_value(value: Value) -> pc.Expression:
    """The text is recorded for every value, and the number also for a tensor or a NumPy scalar."""
    has_text = pc.field("after_text") == value.text
    number = pc.field("after_number")
    if value.number is None:
        return has_text
    if math.isnan(value.number):
        return number.is_nan()
    if isinstance(value.number, float) and math.isfinite(value.number):
        return pc.abs(number - value.number) <= _TOLERANCE * abs(value.number)
    return has_text | (number == float(value.number))


def is_among(column: str, numbers: Numbers) -> pc.Expression:
    value = pc.field(column)
    singles = [one[0] for one in numbers.ranges if one[0] == one[-1] and abs(one[0]) <= _LARGEST]
    chosen = value.isin(singles) if singles else pc.scalar(False)
    for one in numbers.ranges:
        if one[0] != one[-1]:
            offset = value - one[0]
            on_step = offset / one.step * one.step == offset  # Arrow divides whole numbers without remainder
            chosen |= (value >= one[0]) & (value <= min(one[-1], _LARGEST)) & on_step
    return chosen


def _require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise AssertionError(f"The recording knows no {kind} called {name!r}. {nearest(name, known)}")
