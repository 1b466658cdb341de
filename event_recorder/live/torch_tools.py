"""PyTorch's anomaly detection and profiler, switched on for a range of iterations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from event_recorder.probes.hooks import Observer
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.session import Session
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.selection import Ranges
from event_recorder.text import file_name


class _Window(Observer):
    """Keeps `_tool` entered while the outermost engine is within the ranges."""

    def __init__(self, iterations: Ranges) -> None:
        self._iterations = iterations
        self._stack = ExitStack()
        self._owner: int | None = None

    def _tool(self, run: Run) -> AbstractContextManager[object]:
        raise NotImplementedError

    @contained
    def before_event(self, run: Run, event: str) -> None:
        if run.outermost is not None or event not in ITERATION_EVENTS or event == "DATALOADER_STOP_ITERATION":
            return
        if run.iteration not in self._iterations:
            self.run_ended(run)
        elif self._owner is None:
            self._stack.enter_context(self._tool(run))
            self._owner = id(run)

    def run_ended(self, run: Run) -> None:
        if self._owner == id(run):
            self.close()

    def close(self) -> None:
        self._owner = None
        self._stack.close()


class Anomaly(_Window):
    def _tool(self, run: Run) -> AbstractContextManager[object]:
        return torch.autograd.set_detect_anomaly(True)


class Profile(_Window):
    def __init__(self, session: Session, iterations: Ranges) -> None:
        super().__init__(iterations)
        self._session = session

    @contextmanager
    def _tool(self, run: Run) -> Iterator[None]:
        name = f"{file_name(run.name)}_run{run.number}_iteration{run.iteration}.json"
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        profile.export_chrome_trace(str(self._session.folder_for("profile") / name))

    def _range(self, name: str) -> AbstractContextManager[object]:
        return nullcontext() if self._owner is None else torch.profiler.record_function(name)

    def around_handler(self, run: Run, handler: str, event: str) -> AbstractContextManager[object]:
        return self._range(handler)

    def around_step(self, run: Run) -> AbstractContextManager[object]:
        return self._range(f"{run.name} step")
