"""An engine while it runs, or while one of its events is fired from outside a run."""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal

from ignite.engine.engine import Engine
from torch.optim import Optimizer

from event_recorder.introspect.ignite.handlers import step_function
from event_recorder.introspect.torch.models import Models
from event_recorder.probes.engine.state_changes import Watch
from event_recorder.probes.engines import history_of, name_of
from event_recorder.probes.moments import Moments
from event_recorder.runtime.lanes import Scope, local
from event_recorder.runtime.stream import Site
from event_recorder.schema import Row
from event_recorder.selection import Ranges


class Run(Scope):
    """Unlike `EngineHistory`, this may hold the engine and its handlers: it lasts no longer than they are in use."""

    engine: Engine
    name: str

    def __init__(self, engine: Engine, *, running: bool, starting: bool = False) -> None:
        self.engine, self.history = engine, history_of(engine)
        self.engine_id, self.name = self.history.id, name_of(engine, afresh=True)
        self.running = running
        self.schedule = self.history.schedule
        if starting or (running and not self.history.runs):
            self.history.runs += 1
            self.schedule.begin_run()
        #: Which run of the engine this is, from 1.
        self.number = self.history.runs
        #: One of each class of probe whose channel is on.
        self.probes: dict[type, object] = {}
        self.moments = Moments()
        #: What Ignite is doing between two events. Nothing of ours is on the stack then.
        self.doing: Literal["fetch", "step"] | None = None
        #: The id of the batch that the latest fetch gave.
        self.fetched_id = 0
        self.watch: Watch | None = None
        #: Those that hold something of the run's models, from its first backward call on.
        self.optimizer_references: list[Callable[[], Optimizer | None]] = []
        self.heap_searches = 0
        #: The thread's, when an outermost run began.
        self.core_times: Row = {}
        #: The iterations that the user has asked to inspect.
        self.requested: list[Ranges] = []
        #: The step under way has begun a backward pass.
        self.has_trained = False
        labels = {"engine": self.name, "engine_id": self.engine_id, "engine_run": self.number if running else None}
        super().__init__(local.lane, Site(None, labels))

    @cached_property
    def models(self) -> Models:
        return Models(step_function(self.engine), self.engine)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self.optimizer_references if (optimizer := reference()) is not None]

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self.optimizer_references = [weakref.ref(optimizer) for optimizer in optimizers]

    def outwards(self) -> Iterator["Run"]:
        """This run, then those that it lies within."""
        scope: Scope | None = self
        while isinstance(scope, Run):
            yield scope
            scope = scope.outer

    def counters_at(self, iteration: int) -> Row:
        """The columns that place a late row in the earlier step that it is about."""
        if self.outermost is None:
            return {"iteration": iteration, "root_iteration": iteration}
        return {"iteration": iteration}

    def is_requested(self) -> bool:
        """Whether the user has asked to inspect this step."""
        return any(self.iteration in iterations for iterations in self.requested)

    def note_blind_spot(self, what: str, reason: str) -> None:
        """Say, once for each engine, that something could not be looked at, or not whole."""
        self.history.blind_spots.write({"what": what, "reason": reason}, key=(what, reason))


def current_run() -> Run | None:
    scope = local.lane.scope
    return scope if isinstance(scope, Run) else None
