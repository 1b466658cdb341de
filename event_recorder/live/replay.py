"""The script's side of `event-recorder replay`: get to the engine, run the saved step in place of its first, exit."""

import itertools
import json
import multiprocessing
import os
import pdb
import pickle
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from event_recorder.errors import RecorderError
from event_recorder.introspect.ignite.handlers import definition, step_function
from event_recorder.introspect.python.frames import file_and_line, is_users
from event_recorder.introspect.torch.layers import tensors_in
from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.samples import nonfinite_positions
from event_recorder.live.file_guard import FileGuard
from event_recorder.live.packing import Types, pack, unpack
from event_recorder.live.sample_losses import sample_losses
from event_recorder.live.sample_order import sample_order
from event_recorder.live.step_state import State, StepState
from event_recorder.probes.hooks import Observer
from event_recorder.probes.run import Run
from event_recorder.runtime.active import active
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.session import Session
from event_recorder.selection import Ranges
from event_recorder.storage.files import write_whole
from event_recorder.storage.saved import Plan, Result


class Replay(Observer):
    def __init__(self, session: Session, plan: Path, patches: Patches) -> None:
        self._session, self._result_path = session, plan.with_name("result.json")
        self._plan = Plan(**json.loads(plan.read_bytes()))
        #: The run whose step is being replayed.
        self._run: Run | None = None
        self._saved: State = {}
        self._types: Types = {}
        self._optimizer_steps = 0
        FileGuard(plan.parent, self._plan.protected, lambda why: self._exit(Result(problem=why))).install(patches)

    def _is_target(self, run: Run) -> bool:
        return run.name == self._plan.engine and self._plan.engine_id in (None, run.engine_id)

    def skips(self, run: Run, handler: str, event: str) -> bool:
        """Other handlers would log, save, or stumble over the outputs of steps that were left out."""
        if self._run is not None:
            return self._run.doing != "step"
        if self._is_target(run):
            return False
        return event != "STARTED" and [run.name, handler] not in self._plan.callers

    def before_event(self, run: Run, event: str) -> None:
        if run is self._run and run.doing != "step":
            self._finish(run)
        elif event == "STARTED" and self._run is None and not self._is_target(run):
            self._leave_out_steps(run)

    def _leave_out_steps(self, run: Run) -> None:
        callers = [handler for engine, handler in self._plan.callers if engine == run.name]
        if not callers:
            run.engine.terminate()
        elif None not in callers:  # unless the step itself runs the engine that is sought
            run.engine._process_function = lambda engine, batch: None

    def before_fetch(self, run: Run) -> None:
        is_left_out = self._run is None and not self._is_target(run) and [run.name, None] not in self._plan.callers
        if is_left_out and run.engine.state.epoch_length is not None:
            run.engine._dataloader_iter = itertools.repeat(None)

    def after_event(self, run: Run, event: str) -> None:
        if event != "ITERATION_STARTED" or self._run is not None or not self._is_target(run):
            return
        self._run = run
        pack(run.engine.state.batch, self._types)  # the script's own batch shows which classes are to be trusted
        try:
            self._saved = torch.load(self._plan.file, "cpu", weights_only=True)
            self._restore(run)
        except RecorderError as error:
            self._exit(Result(problem=str(error)))
        except (pickle.UnpicklingError, RuntimeError, LookupError, TypeError, EOFError):
            self._exit(Result(problem=f"{self._plan.file} is damaged, or is not a saved incident"))
        run.move(run.engine.state.epoch, run.engine.state.iteration)
        run.requested = [Ranges.parse(str(run.iteration))]
        register_optimizer_step_post_hook(self._catch_up)
        if self._plan.debugs:
            vars(run.engine)["_process_function"] = _under_debugger(run)

    def _restore(self, run: Run) -> None:
        self._optimizer_steps = 0
        StepState(run).restore(self._saved, self._types)

    def _catch_up(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """An optimizer that stepped before the incident has lost its history, so its result is put in place."""
        self._optimizer_steps += 1
        if self._run is not None and self._optimizer_steps <= self._saved.get("optimizer_steps", 0):
            stepped = set(map(id, parameters_of(optimizer)))
            StepState(self._run).load_parameters(self._saved["stepped_parameters"], stepped)

    def run_ended(self, run: Run) -> None:
        if run is self._run:
            self._finish(run)

    def _finish(self, run: Run) -> NoReturn:
        step = step_function(run.engine)
        if self._plan.debugs:
            self._exit(Result())
        run.doing = "step"  # so that the handlers of the step's own events run again
        self._restore(run)
        batch = run.engine.state.batch
        indices = self._plan.indices or []
        leading = next((len(leaf) for _, leaf in tensors_in(batch) if leaf.ndim), 0)
        size = len(indices) if self._plan.is_in_order else leading
        result = Result(broken=nonfinite_positions(batch, size), order=indices if self._plan.is_in_order else None)
        # The user's code may raise in either. What the first pass showed stands all the same.
        with suppress(Exception):
            if self._plan.passes and size:
                result.losses = sample_losses(partial(step, run.engine, batch), batch, size, self._plan.passes)
        with suppress(Exception):
            if result.order is None and size == len(indices):
                result.order = sample_order(
                    run.engine.state.dataloader, indices, unpack(self._saved["batch"], self._types)
                )
        self._exit(result)

    def _exit(self, result: Result) -> NoReturn:
        """Without unwinding, so that no `finally` or exit handler of the script's saves anything."""
        result.process = self._session.process
        write_whole(self._result_path, json.dumps(vars(result)).encode())
        active.end(self._session)
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _under_debugger(run: Run) -> Any:
    """Where the step is a library's, this stops in the first of the user's modules that it calls."""
    step = step_function(run.engine)
    forwards = [type(module).forward for _, model in run.models for module in model.modules()]
    is_own = [is_users(file_and_line(definition(function) or "")[0]) for function in (step, *forwards)]
    skipped = ["ignite.*", "torch.*", "monai.*"] if any(is_own) and not is_own[0] else []
    return partial(pdb.Pdb(skip=["event_recorder.*", *skipped]).runcall, step)
