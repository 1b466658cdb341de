"""Where each thread is: in which engine, at which iteration, and inside how many calls.

An interruption can land after any call and at the start of any function. So what must be undone is set inside a `try`
and put back by plain assignment, first thing in its `finally` or `except`.
"""

import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from event_recorder.identity import WeakValues
from event_recorder.runtime.schedule import falls_on
from event_recorder.runtime.stream import Intervals, Sink, Site, stream
from event_recorder.schema import Channel
from event_recorder.storage.journal import records
from event_recorder.storage.journal.records import (
    CLOSE,
    CONTEXT,
    DEPTH,
    NULL,
    OPEN,
    POINT,
    RAISED,
    with_payload,
)

T = TypeVar("T")

_pack_head = records.HEAD.pack
_pack_counters = struct.Struct(f"{len(records.COUNTERS)}d").pack


class Scope:
    """Where a thread is: outside any engine, or, as a `Run`, inside one."""

    engine: Any = None
    name: str | None = None
    engine_id: int | None = None

    def __init__(self, lane: "Lane", site: Site) -> None:
        self.lane, self.site = lane, site
        self.outer: Scope | None = None
        #: The outermost engine's scope, if that is another one. Referring to itself would keep an engine alive.
        self.outermost: Scope | None = None
        #: The engine's own counters, which users may set to anything.
        self.epoch: Any = None
        self.iteration: Any = None
        self.sinks: dict[Sink, Intervals] = {}
        #: What any of the sinks wants.
        self.channels: Intervals = {}
        self.refresh()

    @property
    def root(self) -> "Scope":
        return self.outermost or self

    def refresh(self) -> None:
        """Take up a change in what is being recorded."""
        sinks = {sink: wanted for sink in stream.sinks if (wanted := sink.channels_for(self.engine_id))}
        channels: dict[Channel, int] = {}
        for wanted in sinks.values():
            for channel, every in wanted.items():
                channels[channel] = math.gcd(channels.get(channel, 0), every)
        self.sinks, self.channels = sinks, channels

    def samples(self, channel: Channel) -> bool:
        """Whether the channel is on, and its sampled tables get rows in this iteration."""
        every = self.channels.get(channel)
        return every is not None and (every == 1 or falls_on(self.iteration, every))

    def records(self, site: Site, sink: Sink | None = None) -> bool:
        """Whether these rows are wanted now: by this sink, or by any."""
        every = (self.channels if sink is None else self.sinks.get(sink, {})).get(site.channel)
        return every is not None and (every == 1 or not site.sampled or falls_on(self.iteration, every))

    def move(self, epoch: Any, iteration: Any) -> None:
        self.epoch, self.iteration = epoch, iteration
        stream.send(self.context())

    def advance(self, epoch: Any, iteration: Any) -> None:
        """As `move`, and cheaper if this is simply the next iteration."""
        if epoch != self.epoch or type(self.iteration) is not int or iteration != self.iteration + 1:
            self.move(epoch, iteration)
            return
        self.iteration = iteration
        tick = self.lane.ticks[self.outermost is None]
        try:
            stream.write(tick)
        except ValueError as error:
            stream.overflow(tick, error)

    def context(self) -> bytes:
        root = self.outermost or self
        try:
            counters = _pack_counters(self.epoch, self.iteration, root.epoch, root.iteration)
        except struct.error:  # outside any engine, or in one whose counters are not numbers
            counters = _pack_counters(NULL, NULL, NULL, NULL)
        return with_payload(0, self.site.id, self.lane.place + CONTEXT, counters)


class Lane:
    """One thread's place in the stream."""

    __slots__ = ("__weakref__", "number", "place", "scope", "ticks")

    def __init__(self) -> None:
        with stream.lock:
            self.number = next(n for n in itertools.count() if _lanes.get(n) is None) % records.LANES
            #: The lane and the depth at which its next row lies, as bits of a record's word.
            self.place = self.number << records.LANE_SHIFT
            #: The records for an iteration of a nested engine, and of an outermost one.
            self.ticks = [_pack_head(0, root_step, self.place + records.TICK) for root_step in (0, 1)]
            self.scope = Scope(self, _OUTSIDE)
            _lanes.put(self.number, self)

    def call(self, site_id: int, function: Callable[..., T], arguments: tuple[object, ...], closes: bool = True) -> T:
        """Call `function` as one of the site's rows, with whatever it records inside that row.

        `closes=False` saves a record where the caller is sure that its next row follows at once.
        """
        __tracebackhide__ = True
        place = self.place
        try:
            self.place = place + DEPTH
            record = _pack_head(perf_counter(), site_id, place + OPEN)
            try:
                stream.write(record)
            except ValueError as error:
                stream.overflow(record, error)
            result = function(*arguments)
        except BaseException:
            self.place = place
            stream.mark(0, place + CLOSE + RAISED)
            raise
        self.place = place
        if closes:
            stream.mark(0, place + CLOSE)
        return result

    def open(self, site_id: int) -> None:
        """Begin a call that Ignite is about to make. It lasts until the caller has put `place` back."""
        record = _pack_head(perf_counter(), site_id, self.place + OPEN)
        self.place += DEPTH
        try:
            stream.write(record)
        except ValueError as error:
            stream.overflow(record, error)

    def close(self, status: int = records.RAN) -> None:
        """End the latest call at this depth, where no row follows at once or it has another status."""
        stream.mark(0, self.place + CLOSE + status)

    def point(self, site_id: int, status: int) -> None:
        """Write a call that took no time."""
        stream.mark(site_id, self.place + POINT + status)

    def lend(self, function: Callable[[], T]) -> T:
        """Let the calling thread write here, while the lane's own thread is waiting for it."""
        own = local.lane
        try:
            local.lane = self
            return function()
        finally:
            local.lane = own


class _Local(threading.local):
    lane: Lane

    def __init__(self) -> None:
        self.lane = Lane()


def all_lanes() -> list[Lane]:
    return _lanes.values()


def connect(sinks: Sequence[Sink]) -> None:
    """Send the stream to these sinks from now on, and tell the new ones where each thread is."""
    with stream.lock:
        newcomers = [sink for sink in sinks if sink not in stream.sinks]
        stream.connect(sinks)
        for lane in all_lanes():
            for sink in newcomers:
                sink.append(lane.scope.context())
            scope: Scope | None = lane.scope
            while scope is not None:
                scope.refresh()
                scope = scope.outer


_lanes: WeakValues[int, Lane] = WeakValues()
_OUTSIDE = Site(None, {})
local = _Local()
