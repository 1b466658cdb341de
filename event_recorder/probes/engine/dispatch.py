"""The `events` and `handlers` tables: a replacement for `Engine._fire_event`. This is the hot path.

It behaves as Ignite's own loop does, over the live list of handlers. Wrapping the handlers instead would break those
that remove themselves, and Ignite's profilers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from logging import DEBUG, Logger
from sys import _getframe
from time import perf_counter

from ignite.engine.engine import Engine
from ignite.engine.events import Events

from event_recorder.introspect.ignite.handlers import Entry, Filtered, split_arguments, split_filter
from event_recorder.probes.engine.dataloader import begin_fetch, end_fetch
from event_recorder.probes.engine.loop import Loop
from event_recorder.probes.engine.registrations import Attachment, introduce
from event_recorder.probes.engine.state_changes import Actor
from event_recorder.probes.engine.step import abandon_step, begin_step, end_step
from event_recorder.probes.moments import announce
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.patching import Original
from event_recorder.runtime.stream import Site, stream
from event_recorder.schema import ITERATION_EVENTS, event_name
from event_recorder.storage.journal.records import CLOSE, DEPTH, EXHAUSTED, FILTERED, HEAD, POINT, RAISED, SKIPPED

_pack_head = HEAD.pack
_MOST_CACHED = 1024
_EPOCH_BEGINS = Events.EPOCH_STARTED
_BATCH_CAME, _STEP_RETURNED = Events.GET_BATCH_COMPLETED, Events.ITERATION_COMPLETED
#: The moment that comes after an event's handlers.
_MOMENTS = {"EPOCH_STARTED": "epoch_started", "EPOCH_COMPLETED": "epoch_ended", "COMPLETED": "run_completed"}
_BEGINNINGS = {"GET_BATCH_STARTED": begin_fetch, "ITERATION_STARTED": begin_step}
_LAST_EVENTS = ("COMPLETED", "TERMINATE", "INTERRUPT")
#: The program fires its own events through this, and Ignite's loop does not.
_FIRE_BY_HAND = Engine.fire_event.__code__

Arguments = tuple[object, ...]
Keywords = dict[str, object]


class _Event:
    __slots__ = ("begins", "event", "is_builtin", "is_fetch", "is_followed", "moment", "name", "site", "site_id")

    def __init__(self, event: object) -> None:
        self.event = event  # held, so that its id stays its own
        self.name = name = event_name(event)
        self.site = Site("events", {"event": name})
        self.site_id = self.site.id
        self.is_builtin = type(event) is Events
        #: It carries the iteration that it feeds, which Ignite counts only once the batch has come.
        self.is_fetch = name in ("GET_BATCH_STARTED", "GET_BATCH_COMPLETED")
        #: Begins what Ignite does after it.
        self.begins = _BEGINNINGS.get(name) if self.is_builtin else None
        #: The engine's loop goes straight on to something that is recorded, and that ends this event.
        self.is_followed = name in ITERATION_EVENTS
        self.moment = _MOMENTS.get(name)
        if len(_events) > _MOST_CACHED:
            _events.clear()
        _events[id(event)] = self


_events: dict[int, _Event] = {}


class _Call:
    """An entry of a handler list, resolved once for a run."""

    def __init__(self, loop: Loop, event: _Event, entry: Entry) -> None:
        loop.lane.close()  # neither the time that this takes nor its rows belong to the handler before
        self.entry = entry  # held, so that its id stays its own
        function, args, self.keywords = entry
        self.first, self.others = split_arguments(loop.engine, args)
        self.arguments = self.first + self.others
        self.filtered = split_filter(function)
        if self.filtered is not None and event.is_builtin:  # Ignite's copy of the event takes far longer to look up
            self.filtered = self.filtered._replace(event=event.event)
        self.function = function if self.filtered is None else self.filtered.handler
        attachment = _introduce(loop, event, entry)
        self.site_id = attachment.site.id if attachment else 0
        self.actor = attachment.actor if attachment else Actor({"handler": ""})
        if len(loop.calls) > _MOST_CACHED:
            loop.calls.clear()
        if not self.first or self.first[0] is loop.engine:  # anything else is referred to weakly, and may go
            loop.calls[id(entry)] = self


@contained
def _introduce(loop: Loop, event: _Event, entry: Entry) -> Attachment:
    attachment = introduce(loop.engine, event.event, entry)
    for reference in attachment.targets:
        if loop.watch is not None and (target := reference()) is not None:
            loop.watch.add_engine(target)
    return attachment


def fire_event(_: Original, engine: Engine, event_name: object, event_args: Arguments, event_kwargs: Keywords) -> None:
    __tracebackhide__ = True
    lane = local.lane
    loop: Loop = lane.scope  # type: ignore[assignment]
    if loop.engine is not engine:
        _fire_from_outside(engine, event_name, event_args, event_kwargs)
        return
    event = _events.get(id(event_name)) or _Event(event_name)
    if loop.doing is not None and event.is_builtin and _getframe(2).f_code is not _FIRE_BY_HAND:
        if event_name is _BATCH_CAME and loop.doing == "fetch":  # this event's record ends the fetch
            loop.doing, lane.place = None, loop.place
            loop.fetched_id = id(engine.state.batch)
        elif event_name is _STEP_RETURNED and loop.doing == "step":
            end_step(loop)
        elif lane.place == loop.place + DEPTH:
            end_call(loop, None)
    state, logger = engine.state, engine.logger
    if type(logger) is not Logger or logger.isEnabledFor(DEBUG):
        logger.debug(f"{state.epoch} | {state.iteration}, Firing handlers for event {event_name}")
    engine.last_event_name = event_name  # type: ignore[assignment]
    iteration = state.iteration + 1 if event.is_fetch else state.iteration
    if iteration != loop.iteration or state.epoch != loop.epoch:
        loop.advance(state.epoch, iteration)
    place = lane.place
    is_from_loop = place == loop.place and loop.running
    begins = event.begins if is_from_loop else None
    if begins is not None and iteration != loop.planned:
        loop.plan_step()
    elif event_name is _EPOCH_BEGINS:
        loop.plan_epoch()

    handlers = engine._event_handlers[event_name]
    if handlers or event.moment or loop.observers:
        arguments = loop, event, handlers, event_args, event_kwargs
        closes = not (is_from_loop and event.is_followed)
        if loop.watch is None or (not loop.schedule.is_detailed and (event.is_followed or loop.doing is not None)):
            lane.call(event.site_id, _dispatch, arguments, closes)
        else:
            lane.call(event.site_id, loop.watch.during, (_dispatch, arguments), closes)
    else:
        record = _pack_head(perf_counter(), event.site_id, place + POINT)  # `lane.point`, without the calls
        try:
            stream.write(record)
        except ValueError as error:
            stream.overflow(record, error)
    if begins is not None:
        if not (engine.should_terminate or engine.should_terminate_single_epoch or engine.should_interrupt):
            begins(loop)
        elif engine.should_interrupt:
            loop.history.resumes_with = begins
    elif loop.is_adopted and is_from_loop and event.name in _LAST_EVENTS:
        loop.leave()


def end_call(loop: Loop, error: BaseException | None) -> None:
    """End a fetch or a step that the usual event did not follow."""
    if loop.doing == "step":
        abandon_step(loop, error)
    elif loop.doing == "fetch":
        if error is not None:
            announce(loop.moments.fetch_failed)
        end_fetch(loop, EXHAUSTED if error is None else RAISED)


def _dispatch(loop: Loop, event: _Event, handlers: list[Entry], extra: Arguments, keywords: Keywords) -> None:
    __tracebackhide__ = True
    lane, calls, watch, observers = loop.lane, loop.calls, loop.watch, loop.observers
    is_looking = watch is not None and watch.is_looking
    for observer in observers:
        observer.before_event(loop, event.name)
    for entry in handlers:
        call = calls.get(id(entry)) or _Call(loop, event, entry)
        function, arguments = call.function, call.arguments
        if extra or keywords or call.keywords:
            call.keywords.update(keywords)
            function, arguments = partial(function, **call.keywords), (*call.first, *extra, *call.others)
        if call.filtered is not None and not _passes_filter(loop, call.site_id, call.filtered):
            continue
        if observers:
            name = call.actor.labels["handler"]
            if [observer for observer in observers if observer.skips(loop, name, event.name)]:
                lane.point(call.site_id, SKIPPED)
                continue
            function, arguments = _under_observers, (loop, name, event.name, function, arguments)
        if watch is not None:
            if is_looking:
                function, arguments = watch.call, (call.actor, function, arguments)
            elif call.actor.may_write and call.actor.is_watched_in_plain_steps(loop.schedule.steps):
                function, arguments = watch.during, (watch.call, (call.actor, function, arguments))
        lane.call(call.site_id, function, arguments, False)  # the next handler's record, or the event's end, ends it
    if event.moment or observers:
        lane.close()
        if event.moment:
            announce(getattr(loop.moments, event.moment))
        for observer in observers:
            observer.after_event(loop, event.name)


def _passes_filter(loop: Loop, site_id: int, filtered: Filtered) -> bool:
    """What Ignite's filter wrapper does, out here where its answer can be seen."""
    __tracebackhide__ = True
    _, event, accepts, engine = filtered
    place = loop.lane.place
    stream.mark(0, place + CLOSE)
    try:
        if accepts(engine, engine.state.get_event_attrib_value(event)):
            return True
    except BaseException:
        loop.lane.point(site_id, RAISED)
        raise
    stream.mark(site_id, place + POINT + FILTERED)
    return False


def _under_observers(loop: Loop, name: str, event: str, function: Callable[..., object], arguments: Arguments) -> None:
    __tracebackhide__ = True
    with ExitStack() as stack:
        for observer in loop.observers:
            stack.enter_context(observer.around_handler(loop, name, event))
        function(*arguments)


def _fire_from_outside(engine: Engine, event: object, args: Arguments, keywords: Keywords) -> None:
    """An event of an engine that is idle, is not the innermost, or began its run before the recording did."""
    __tracebackhide__ = True
    active.start_writing()
    fire = partial(fire_event, Engine._fire_event, engine, event, args, keywords)
    loop = Loop(engine, running=_is_running(engine))
    is_from_its_loop = type(event) is Events and _getframe(3).f_code is not _FIRE_BY_HAND
    is_unseen = loop.running and loop.history.lane is None and is_from_its_loop
    loop.running = loop.is_adopted = is_unseen
    if is_unseen:
        loop.enter()
        fire()
    else:
        loop.once(fire)


def _is_running(engine: Engine) -> bool:
    generator = getattr(engine, "_internal_run_generator", None)
    return bool(generator.gi_running) if generator is not None else engine._dataloader_iter is not None
