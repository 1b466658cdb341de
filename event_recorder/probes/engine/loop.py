"""A run as the patches of Ignite's loop see it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from ignite.engine.engine import Engine

from event_recorder.introspect.python.tracing import stop_tracing
from event_recorder.probes import hooks
from event_recorder.probes.engine.state_changes import Actor, Watch
from event_recorder.probes.moments import Moments
from event_recorder.probes.run import Run, current_run
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.lanes import all_lanes, local
from event_recorder.runtime.session import Session
from event_recorder.runtime.stream import Site, stream
from event_recorder.schema import Channel

T = TypeVar("T")


class Loop(Run):
    def __init__(self, engine: Engine, *, running: bool, starting: bool = False) -> None:
        #: Handler entries, ready to be called, by the id of the entry.
        self.calls: dict[int, Any] = {}
        self.observers: list[hooks.Observer] = []
        #: It began before the recording did, so that no patch of ours waits for its end.
        self.is_adopted = False
        #: Its lane's place between calls.
        self.place = 0
        self.fetch_site: Site | None = None
        #: The process function as it was last seen, with its sites.
        self.step_function: object = None
        self.step_sites: dict[tuple[bool, int], Site] = {}
        #: The iteration that the schedule was last asked about.
        self.planned: object = None
        #: Every recording lets the schedule leave steps plain, and one may name the stride.
        self.thins = False
        self.fixed_stride: int | None = None
        #: When the step began and when the process function was called, if the step's cost is measured.
        self.step_clocks: tuple[float, float] | None = None
        self.step_actor = Actor({})
        #: What the observers have put around the step under way.
        self.around_step: ExitStack | None = None
        super().__init__(engine, running=running, starting=starting)

    def refresh(self) -> None:
        super().refresh()
        # So that a new recording is introduced to the handlers and the step.
        self.calls.clear()
        self.step_function = None
        if self.outer is None:  # it has not been entered
            return
        self.thins = all(sink.every.is_automatic for sink in self.sinks)
        self.fixed_stride = min(filter(None, (sink.every.stride for sink in self.sinks)), default=None)
        sessions = [sink for sink in self.sinks if isinstance(sink, Session)]
        self.requested = [session.settings.inspect for session in sessions if session.settings.inspect]
        self.observers = [observer for session in sessions for observer in session.observers]
        hooks.subscribe(self)
        if Channel.STATE not in self.channels:
            self.watch = None
        elif self.watch is None:
            self.watch = self._new_watch()

    @contained
    def _new_watch(self) -> Watch:
        runs = list(self.outwards())
        watch = Watch(list({id(run.engine): run.engine for run in runs}.values()))
        for run in runs:
            for optimizer in run.models.optimizers:
                watch.add_optimizer(optimizer)
        return watch

    def plan_epoch(self) -> None:
        iteration, history = self.root.iteration, self.history
        if type(iteration) is int:
            epoch = self.epoch if self.outermost is None and type(self.epoch) is int else None
            self.schedule.begin_epoch(epoch, iteration - history.epoch_began_at)
            history.epoch_began_at = iteration

    def plan_step(self) -> None:
        self.planned = self.iteration
        if self.fixed_stride is not None:
            self.schedule.stride = self.fixed_stride
        is_requested = bool(self.requested) and self.is_requested()
        self.schedule.begin_step(self.engine.state.epoch_length, thins=self.thins, is_requested=is_requested)

    def enter(self) -> None:
        """Put this thread's rows in this run, until `leave`."""
        lane, outer = self.lane, current_run()
        if outer is not None and outer.watch is not None:
            outer.watch.flush()
        self.place, self.outer = lane.place, lane.scope
        self.outermost = None if outer is None else outer.root
        lane.scope = self
        if self.running:
            self.history.lane = lane.number
        self.refresh()
        self.move(self.engine.state.epoch, self.engine.state.iteration)

    def leave(self) -> None:
        outer, self.outer, self.outermost = self.outer, None, None
        if outer is None:
            return
        self.lane.scope, self.lane.place = outer, self.place
        if self.running:
            self.history.lane = None
        # Probes refer to their run, and that cycle would keep the engine alive.
        self.probes, self.calls, self.moments = {}, {}, Moments()
        stream.send(outer.context())
        if isinstance(outer, Run) and outer.watch is not None:
            outer.watch.rebase()
            outer.watch.add_engine(self.engine)
        if active.patches is None:
            leave_adopted()

    def once(self, function: Callable[[], T]) -> T:
        """Call `function` as all of this run."""
        __tracebackhide__ = True
        lane, outer, place = self.lane, self.lane.scope, self.lane.place
        try:
            self.enter()
            return function()
        finally:
            lane.scope, lane.place = outer, place
            self.leave()


def leave_adopted() -> None:
    """The patches are gone, so nothing will tell of the end of a step or of an adopted run."""
    stop_tracing()
    for lane in all_lanes():
        if isinstance(lane.scope, Loop) and lane.scope.is_adopted:
            lane.scope.leave()


def current_loop(engine: Engine) -> Loop | None:
    """The innermost run of this thread, if it is this engine's."""
    scope = local.lane.scope
    return scope if isinstance(scope, Loop) and scope.engine is engine else None
