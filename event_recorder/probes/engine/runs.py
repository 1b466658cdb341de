"""The `runs` table."""

import sys
import threading

from ignite.engine.engine import Engine

from event_recorder.introspect.python.frames import user_location
from event_recorder.probes import emit
from event_recorder.probes.engine import dataloader, dispatch, exceptions, registrations
from event_recorder.probes.engine.loop import Loop, current_loop, leave_adopted
from event_recorder.probes.engine.step import introduce_step
from event_recorder.probes.engines import names_of_run
from event_recorder.probes.moments import announce
from event_recorder.probes.process.cpu_times import core_times, core_times_since
from event_recorder.probes.run import current_run
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row


class _Arguments(threading.local):
    """What `run` was given, for the inner method that it calls once the counters are set."""

    data = epoch_length = False


_given = _Arguments()


def install(patches: Patches) -> None:
    patches.on_undo(leave_adopted)
    patches.wrap(Engine, "_fire_event", dispatch.fire_event, packed=True)
    patches.wrap(Engine, "run", _run)
    patches.wrap(Engine, "_internal_run", _internal_run)
    patches.wrap(Engine, "_internal_run_legacy", _internal_run)
    patches.wrap(Engine, "_handle_exception", _handle_exception)


def _run(original: Original, engine: Engine, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    given = dict(zip(original.__code__.co_varnames[1:], args, strict=False)) | kwargs
    _given.data, _given.epoch_length = given.get("data") is not None, given.get("epoch_length") is not None
    if (outer := current_run()) is not None and outer.watch is not None:
        outer.watch.flush()
    return original(engine, *args, **kwargs)


def _internal_run(original: Original, engine: Engine) -> object:
    __tracebackhide__ = True
    outer = current_run()
    if outer is None:
        active.start_writing()
    elif outer.watch is not None:
        outer.watch.rebase()  # `run` has reset the counters, which is not the calling handler's doing
    is_resumed = getattr(engine._internal_run_generator, "gi_frame", None) is not None
    loop = Loop(engine, running=True, starting=not is_resumed)
    resume, loop.history.resumes_with = loop.history.resumes_with, None
    lane, scope, place = loop.lane, loop.lane.scope, loop.lane.place
    outcome = "raised"
    try:  # as `loop.once`, without its frames in the stack of every step
        loop.enter()
        _begin(loop)
        if is_resumed and resume is not None:
            resume(loop)
        state = original(engine)
        outcome = _outcome(engine)
        return state
    finally:
        try:
            _end(loop, outcome)
        finally:
            lane.scope, lane.place = scope, place
            loop.leave()


def _outcome(engine: Engine) -> str:
    if engine._internal_run_generator is not None:
        return "interrupted"
    limit = getattr(engine.state, "max_iters", None)
    has_reached_limit = limit is not None and engine.state.iteration >= limit  # Ignite then terminates itself
    return "terminated" if engine.should_terminate and not has_reached_limit else "completed"


@contained
def _begin(loop: Loop) -> None:
    engine = loop.engine
    has_data, has_length = _given.data, _given.epoch_length
    exceptions.note_outcome(swallowed=False)
    for event, entries in list(engine._event_handlers.items()):
        for entry in entries:
            registrations.introduce(engine, event, entry)
    _note_run(engine, "start", location=user_location(), epoch_length_given=has_length, **names_of_run(engine))
    if has_data:
        dataloader.note_load(loop, engine.state.dataloader, "run")
    introduce_step(loop)
    if loop.outermost is None:
        loop.core_times = core_times()
    announce(loop.moments.run_started)


@contained
def _end(loop: Loop, outcome: str) -> None:
    is_outermost = loop.outermost is None
    dispatch.end_call(loop, sys.exc_info()[1])
    loop.move(loop.engine.state.epoch, loop.engine.state.iteration)
    for observer in loop.observers:
        observer.run_ended(loop)
    announce(loop.moments.run_ended, outcome)
    emit.transfer(wait=is_outermost)
    if is_outermost or outcome != "raised":
        exceptions.note_outcome(swallowed=False)
    _note_run(loop.engine, outcome, **core_times_since(loop.core_times))


def _note_run(engine: Engine, action: str, **columns: object) -> None:
    plan = {name: getattr(engine.state, name, None) for name in ("epoch_length", "max_epochs", "max_iters")}
    plan = {name: value for name, value in plan.items() if isinstance(value, int) and abs(value) < 2**63}
    write_row("runs", {"action": action, **plan, **columns})


def _handle_exception(original: Original, engine: Engine, error: BaseException) -> None:
    __tracebackhide__ = True
    loop = current_loop(engine)
    if loop is not None:
        dispatch.end_call(loop, error)
    exceptions.note_error(error)
    try:
        original(engine, error)
        exceptions.note_outcome(swallowed=True)
    finally:
        is_last = engine._dataloader_iter is None  # Ignite asks once for the epoch, and then for the run
        if is_last and (loop is None or loop.is_adopted):  # no `_end` follows
            exceptions.note_outcome(swallowed=False)
            if loop is not None:
                loop.leave()
