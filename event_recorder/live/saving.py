"""`IGNITE_DEV_DEBUG_SAVE`: saving chosen batches and outputs, or what the steps that went wrong began with."""

import inspect
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from event_recorder.errors import say, warn
from event_recorder.interrupts import raise_if_interruption
from event_recorder.introspect.python.values import leaves
from event_recorder.introspect.torch.modules import parameters_in, weights_of
from event_recorder.introspect.torch.tensors import fetched_number, gradient_of, is_array, is_tensor, scalar, unobserved
from event_recorder.live.images import as_images, write_grid
from event_recorder.live.packing import as_plain, copy_of, pack
from event_recorder.live.step_state import State, StepState, Tensors, with_plain_values
from event_recorder.probes import emit
from event_recorder.probes.data.indices import Indices
from event_recorder.probes.hooks import Incident, Observer, Probe
from event_recorder.probes.optim.optimizer import current_scale
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.session import Session
from event_recorder.schema import Channel
from event_recorder.selection import Ranges
from event_recorder.stats.columns import NONFINITE
from event_recorder.stats.summary import summarise
from event_recorder.storage.folder import replacing
from event_recorder.storage.saved import SavedIncident
from event_recorder.text import file_name

#: A process keeps its first incident and so many of its worst, in at most so many bytes.
WORST_KEPT, MOST_BYTES = 3, 20 * 10**9


class SaveIterations(Observer):
    def __init__(self, session: Session, iterations: Ranges) -> None:
        self._session, self._iterations = session, iterations
        self._can_draw = True

    @contextmanager
    def around_step(self, run: Run) -> Iterator[None]:
        chosen = run.outermost is None and run.iteration in self._iterations
        if chosen:
            self._save(run, "batch", run.engine.state.batch)
        yield
        if chosen:
            self._save(run, "output", run.engine.state.output)

    @contained
    def _save(self, run: Run, source: str, value: Any) -> None:
        stem = self._session.folder_for("saved") / f"{_step_name(run)}_{source}"
        copy = as_plain(pack(value))
        _write(copy, Path(f"{stem}.pt"))
        for path, leaf in leaves(copy):
            if self._can_draw and is_tensor(leaf) and (images := as_images(leaf)) is not None:
                try:
                    write_grid(images, f"{stem}{path and '_' + file_name(path)}.png")
                except ImportError:
                    self._can_draw = False
                    warn("saving images as PNG needs Pillow: pip install pillow")


class Keeper(Probe):
    """Keeps what each step begins with, in case it goes wrong. A subclass says when to save it, and how."""

    channel = Channel.EVENTS
    session: ClassVar[Session]
    #: What this process has saved.
    saved: ClassVar[list[Any]]

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._state = StepState(run)
        self._start: State | None = None

    def _path(self, name: str) -> Path:
        return self.session.folder_for("saved") / f"{name}.pt"


class SaveFailingBatch(Keeper):
    """Saves the batch of the first step that raises, and of the first that turns non-finite."""

    def before_step(self, batch: object) -> None:
        self._start = {"batch": pack(batch)}  # the step may change it, and a failed device gives nothing back

    def after_step(self, output: object) -> None:
        if "went non-finite" not in self.saved and not _is_finite(self.run, output):
            self._save("went non-finite")

    def step_failed(self, error: BaseException | None) -> None:
        if "raised" not in self.saved and isinstance(error, Exception):
            self._save("raised")

    def _save(self, failure: str) -> None:
        self.saved.append(failure)
        path = self._path(f"{_step_name(self.run)}_batch")
        if self._start is not None and _write(as_plain(self._start["batch"]), path):
            say(f"{self.run.name} {failure} at iteration {self.run.iteration}; saved its batch in {path}")


class SaveNonFinite(Keeper):
    """Copies the weights before every step until one leaves anything non-finite: afterwards they are spoilt."""

    @unobserved
    def before_step(self, batch: object) -> None:
        if not self.saved:
            weights = {name: {key: copy_of(one) for key, one in weights_of(model)} for name, model in self.run.models}
            self._start = with_plain_values(self._state.before(), weights)

    def after_step(self, output: object) -> None:
        if self.saved or self._start is None or _is_finite(self.run, output):
            return
        self.saved.append(path := self._path("nonfinite"))
        if _write(self._start | {"output": as_plain(pack(output))}, path):
            where = f"{self.run.name} went non-finite at iteration {self.run.iteration}"
            say(f"{where}; saved what the step began with in {path}")


class SaveIncidents(Keeper):
    """The loss and the gradient norm are known before the optimizer steps, so as a rule the weights need no copy."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        #: A step has gone on after an optimizer's step, as a GAN's does.
        self._goes_on = False
        self._parameters: Tensors | None = None
        # Of the step under way:
        self._optimizer_steps = self._passes = 0
        self._loss: object = None

    def before_step(self, batch: object) -> None:
        self._wait_for_numbers()
        self._optimizer_steps = self._passes = 0
        self._loss, self._start, self._parameters = None, None, None
        self._start = self._state.before()
        if self._goes_on or self.run.schedule.step_of_run == 1:
            self._parameters = self._state.parameters()

    def before_backward(self, roots: Sequence[torch.Tensor], accumulates: bool) -> None:
        self._goes_on = self._goes_on or self._optimizer_steps > 0
        if len(roots) == 1 and (loss := scalar(roots[0])) is not None:
            self._passes, self._loss = self._passes + 1, loss

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._wait_for_numbers()
        self._goes_on = self._goes_on or self._optimizer_steps > 0
        self._optimizer_steps += 1

    def run_ended(self, outcome: str) -> None:
        if outcome != "raised":
            self._wait_for_numbers()

    def _wait_for_numbers(self) -> None:
        if emit.has_used_device:
            emit.transfer(wait=True)

    def incident(self, incident: Incident) -> None:
        start = self._start
        if start is None or start["iteration"] != incident.iteration or not self._makes_room_for(incident):
            return
        now = self._state.parameters()
        has_stepped = self._optimizer_steps > 0
        state = start | {"parameters": self._parameters or now, "trainable": self._state.trainable()}
        if has_stepped and self._parameters is not None:
            # With these, a replay needs no optimizer's history to get from the start to the incident.
            state |= {"stepped_parameters": now, "optimizer_steps": self._optimizer_steps}
        path = self._path(f"incident_{_step_name(self.run, incident.iteration)}")
        earlier = [one for one in self.saved if one.path != path]
        if _write(state, path, MOST_BYTES - sum(one.path.stat().st_size for one in earlier if one.path.exists())):
            described = self._described(incident, path, was_too_late=has_stepped and self._parameters is None)
            described.write()
            self.saved[:] = [*earlier, described]
            for surplus in sorted(self.saved[1:], key=lambda one: -one.size)[WORST_KEPT:]:
                surplus.remove()
                self.saved.remove(surplus)
            say(f"saved the {incident.kind} at iteration {incident.iteration} of {self.run.name} in {path}")

    def _makes_room_for(self, incident: Incident) -> bool:
        """A step whose loss was NaN, and which then raised, keeps its first description."""
        step = (self.run.engine_id, self.run.number, incident.iteration)
        same = [one for one in self.saved if (one.engine_id, one.engine_run, one.iteration) == step]
        if any(one.size >= incident.size for one in same):
            return False
        others = [one.size for one in self.saved[1:]]
        return len(others) < WORST_KEPT or incident.size > min(others)

    def _described(self, incident: Incident, path: Path, *, was_too_late: bool) -> SavedIncident:
        run, followed = self.run, Indices.of(self.run)
        delivery = None if followed is None else followed.delivery_at(incident.iteration)
        return SavedIncident(
            path,
            self.session.process,
            run.name,
            run.history.id,
            run.number,
            incident.iteration,
            incident.kind,
            incident.size,
            self._passes,
            fetched_number(self._loss),
            fetched_number(current_scale()) or 1.0,
            None if delivery is None else delivery.indices,
            delivery is not None and delivery.is_in_order,
            refusal="its model is sharded, and only this rank's part was saved" if self._state.is_sharded() else None,
            caveat="An optimizer had stepped before it, so the weights are later ones." if was_too_late else None,
        )


KEEPERS = {"error": SaveFailingBatch, "nonfinite": SaveNonFinite, "incidents": SaveIncidents}


def keeper_for(session: Session, what: str) -> type[Keeper]:
    return type(KEEPERS[what].__name__, (KEEPERS[what],), {"session": session, "saved": []})


def _step_name(run: Run, iteration: int | None = None) -> str:
    engine = file_name(run.name) + (f"_run{run.number}" if run.number > 1 else "")
    return f"{engine}_{run.iteration if iteration is None else iteration:06d}"


def _write(value: object, path: Path, most_bytes: float = math.inf) -> bool:
    """Whole or not at all, and never into the last of the disk, which the script's own checkpoints need."""
    size = sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(value) if is_tensor(leaf))
    try:
        if size > most_bytes:
            raise OSError(f"with its {size / 1e6:,.0f} MB, the saved incidents would exceed {MOST_BYTES / 1e9:.0f} GB")
        if shutil.disk_usage(path.parent).free < 2 * size:
            raise OSError(f"its {size / 1e6:,.0f} MB would take over half of the free disk")
        with replacing(path) as scratch:
            inspect.unwrap(torch.serialization.save)(value, scratch)  # or it would be taken for a checkpoint
    except (OSError, RuntimeError) as error:
        raise_if_interruption(error)
        warn(f"{path.name} was not saved: {error}")
        return False
    return True


@unobserved
def _is_finite(run: Run, output: object) -> bool:
    """A loss counts, but not a whole tensor of outputs: masked logits are meant to hold -inf."""
    numbers = [fetched_number(leaf) for _, leaf in leaves(output) if not is_array(leaf) or leaf.ndim == 0]
    if not all(number is None or math.isfinite(number) for number in numbers):
        return False
    parameters = [parameter for _, model in run.models for parameter in parameters_in(model)]
    gradients = [] if current_scale() is not None else list(map(gradient_of, parameters))
    return not (summarise([*parameters, *gradients]).result()[:, NONFINITE] > 0).any()
