"""The `steps` table. A step lasts from the handlers of `ITERATION_STARTED` to `ITERATION_COMPLETED`, or to an error.

The process function is not wrapped, so the program and its debugger meet nothing of ours there.
"""

from contextlib import ExitStack
from time import perf_counter

from event_recorder.identity import callable_name, handler_ids
from event_recorder.introspect.ignite.handlers import step_function
from event_recorder.introspect.ignite.state_access import infer
from event_recorder.probes import emit
from event_recorder.probes.engine.loop import Loop
from event_recorder.probes.engine.registrations import note_accesses
from event_recorder.probes.engine.state_changes import Actor
from event_recorder.probes.moments import announce
from event_recorder.runtime.faults import contained
from event_recorder.runtime.stream import Site
from event_recorder.storage.journal.records import RAISED, SKIPPED


def begin_step(loop: Loop) -> None:
    engine, schedule = loop.engine, loop.schedule
    if engine.__dict__.get("_process_function", loop) is not loop.step_function:
        introduce_step(loop)
    key = schedule.is_detailed, schedule.stride if loop.thins else 1
    site = loop.step_sites.get(key) or _new_site(loop, *key)
    began = perf_counter() if schedule.is_detailed and loop.thins else None
    loop.doing, loop.has_trained = "step", False
    loop.lane.open(site.id)
    if loop.moments.before_step:
        announce(loop.moments.before_step, engine.state.batch)
    if loop.observers:
        loop.around_step = ExitStack()
        for observer in loop.observers:
            loop.around_step.enter_context(observer.around_step(loop))
    if loop.watch is not None and schedule.is_detailed:
        loop.watch.begin(loop.step_actor)
    loop.step_clocks = None if began is None else (began, perf_counter())


def _new_site(loop: Loop, is_detailed: bool, stride: int) -> Site:
    row = {"function": loop.step_actor.labels.get("handler"), "detailed": is_detailed, "stride": stride}
    site = loop.step_sites[is_detailed, stride] = Site("steps", row)
    return site


@contained
def introduce_step(loop: Loop) -> None:
    engine = loop.engine
    function = step_function(engine)
    labels = {"handler": callable_name(function), "handler_id": handler_ids(function)}
    if labels != loop.step_actor.labels:
        loop.step_actor = Actor(labels)
        loop.step_sites = {}
    if loop.watch is not None:
        note_accesses(loop.step_actor, infer(function, (engine,), {}), loop.history.step_accesses)
    loop.step_function = function


def end_step(loop: Loop) -> None:
    """The record of `ITERATION_COMPLETED` follows at once, and ends the step's row."""
    returned = 0 if loop.step_clocks is None else perf_counter()
    if loop.around_step is not None:
        observed, loop.around_step = loop.around_step, None
        observed.close()
    if loop.watch is not None and loop.schedule.is_detailed:
        loop.watch.end()
    if loop.moments.after_step:
        announce(loop.moments.after_step, loop.engine.state.output)
    if emit.has_used_device:
        emit.transfer()
    if loop.step_clocks is not None:
        began, called = loop.step_clocks
        loop.schedule.note_cost(called - began + perf_counter() - returned, returned - called)
    loop.doing, loop.lane.place = None, loop.place


def abandon_step(loop: Loop, error: BaseException | None) -> None:
    """End a step that raised. Without an error it never began, as another thread asked the engine to stop."""
    observed, loop.around_step = loop.around_step, None
    try:
        if observed is not None:
            observed.close()
        if loop.watch is not None:
            loop.watch.end()
        announce(loop.moments.step_failed, error)
    finally:
        loop.doing, loop.lane.place = None, loop.place
        loop.lane.close(SKIPPED if error is None else RAISED)
