"""The `steps` table: a stand-in for the process function, in place while the engine runs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from ignite.engine.engine import Engine

from event_recorder.identity import StandIn, callable_name, handler_ids
from event_recorder.introspect.ignite.state_access import infer
from event_recorder.probes import emit
from event_recorder.probes.engine.loop import Loop, loop_of
from event_recorder.probes.engine.registrations import note_accesses
from event_recorder.probes.engine.state_changes import Actor, Watch
from event_recorder.probes.hooks import StepCall
from event_recorder.probes.moments import announce
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import local
from event_recorder.runtime.stream import Site, stream

Step = Callable[[Engine, object], object]


@contained
def wrap_step(loop: Loop) -> None:
    engine = loop.engine
    if "_process_function" not in vars(engine):  # a subclass has made it a method or a property
        return
    unwrap_step(engine)
    function = engine._process_function
    actor = Actor({"handler": callable_name(function), "handler_id": handler_ids(function)})
    if loop.watch is not None:
        note_accesses(actor, infer(function, (engine,), {}), loop.history.step_accesses)
    site = Site("steps", {"function": actor.labels["handler"]})
    step = StandIn(_step, loop, site, actor, function)
    step.__wrapped__ = function
    engine._process_function, loop.step, loop.step_site = step, step, site


def unwrap_step(engine: Engine) -> None:
    if (loop := loop_of(engine)) is not None and loop.step is not None:
        engine._process_function, loop.step, loop.step_site = loop.step.__wrapped__, None, None


def _step(loop: Loop, site: Site, actor: Actor, function: Step, engine: Engine, batch: object) -> object:
    __tracebackhide__ = True
    lane = local.lane
    if loop.step_site is not site:  # the user has kept the stand-in, or wrapped it in turn
        return function(engine, batch)
    if lane.scope is not loop:
        return _adopted(loop, function, engine, batch)
    # ITERATION_COMPLETED follows at once, and its record ends this call.
    if loop.is_detailed:
        return lane.call(site.id, _detailed, (loop, actor, function, batch), False)
    return lane.call(site.id, function, (engine, batch), False)


def _adopted(loop: Loop, function: Step, engine: Engine, batch: object) -> object:
    """The step of a run that began before the recording did."""
    __tracebackhide__ = True
    if loop.step is None or loop.outer is not None or engine is not loop.engine:  # the user has called it
        return function(engine, batch)
    if not stream.sinks:
        unwrap_step(engine)
        loop.release()
        return function(engine, batch)
    return loop.enter(partial(_closed, loop.step, engine, batch))


def _closed(step: Step, engine: Engine, batch: object) -> object:
    __tracebackhide__ = True
    output = step(engine, batch)
    local.lane.close()
    return output


def _detailed(loop: Loop, actor: Actor, function: Step, batch: object) -> object:
    __tracebackhide__ = True
    moments, watch = loop.moments, loop.watch
    if loop.observers:
        function = partial(_under_observers, loop, function)
    try:
        announce(moments.before_step, batch)
        if watch is None:
            output = function(loop.engine, batch)
        else:
            output = watch.during(watch.call, (actor, _watched, (watch, function, loop.engine, batch)))
        announce(moments.after_step, output)
    except BaseException as error:
        announce(moments.step_failed, error)
        raise
    if emit.has_used_device:
        emit.transfer()
    return output


def _watched(watch: Watch, function: Step, engine: Engine, batch: object) -> object:
    __tracebackhide__ = True
    output = function(engine, batch)
    if output is not engine.state.output:
        watch.note(engine, "output", engine.state.output, output)  # which Ignite is about to store
    return output


def _under_observers(loop: Loop, function: Step, engine: Engine, batch: object) -> object:
    __tracebackhide__ = True
    call = StepCall(batch)
    with ExitStack() as stack:
        for observer in loop.observers:
            stack.enter_context(observer.around_step(loop, call))
        call.output = function(engine, batch)
    return call.output
