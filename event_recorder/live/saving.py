"""Saving batches and outputs, and all that is needed to run the first non-finite step again."""

import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from event_recorder.errors import say, warn
from event_recorder.introspect.python.values import children, leaves
from event_recorder.introspect.torch.modules import parameters_in, weights_of
from event_recorder.introspect.torch.tensors import host_number, is_array, is_numpy, is_tensor
from event_recorder.live.images import as_images, write_grid
from event_recorder.probes.hooks import Observer
from event_recorder.probes.optim.optimizer import current_scale
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.session import Session
from event_recorder.selection import Ranges
from event_recorder.stats.summary import NONFINITE, plain, summarise
from event_recorder.text import file_name

_MAX_DEPTH, _MAX_ITEMS = 16, 1_000_000


def portable(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """A copy made of tensors, numbers, strings, lists, tuples and dicts: what `weights_only=True` will load."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_tensor(value):
        values = value.detach() if type(value) in (torch.Tensor, torch.nn.Parameter) else plain(value)
        return None if values is None or values.is_meta else values.to("cpu", copy=True)
    if is_numpy(value):
        if value.dtype.kind in "biufc" and hasattr(torch, value.dtype.name):
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C", subok=False))
        return portable(value.tolist(), ancestors)
    if (number := host_number(value)) is not None:
        return int(value) if hasattr(value, "__index__") else number
    inner = None if id(value) in ancestors or len(ancestors) == _MAX_DEPTH else children(value, _MAX_ITEMS)
    if inner is None:
        return f"<{type(value).__name__}>"
    items = [portable(item, (*ancestors, id(value))) for _, item in inner]
    if isinstance(value, list | tuple):
        return items if isinstance(value, list) else tuple(items)
    originals = value if type(value) is dict else [None] * len(inner)
    keys = [key if type(key) in (int, str) else name for key, (name, _) in zip(originals, inner, strict=False)]
    return dict(zip(keys, items, strict=True))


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
        stem = _stem(self._session, run, source)
        copy = portable(value)
        torch.save(copy, f"{stem}.pt")
        for path, leaf in leaves(copy).found:
            if self._can_draw and is_tensor(leaf) and (images := as_images(leaf)) is not None:
                try:
                    write_grid(images, f"{stem}{path and '_' + file_name(path)}.png")
                except ImportError:
                    self._can_draw = False
                    warn("saving images as PNG needs Pillow: pip install pillow")


class SaveNonFinite(Observer):
    """Copies the weights before every step until one goes non-finite: afterwards they are already spoilt."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._done = False

    @contextmanager
    def around_step(self, run: Run) -> Iterator[None]:
        before = None if self._done else self._snapshot(run, run.engine.state.batch)
        yield
        if before is not None:
            self._save_if_broken(run, run.engine.state.output, before)

    @contained
    def _snapshot(self, run: Run, batch: Any) -> dict[str, Any]:
        weights = {name: {key: portable(tensor) for key, tensor in weights_of(model)} for name, model in run.models}
        rng = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": portable(np.random.get_state())}
        rng["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        place = {"engine": run.name, "epoch": int(run.epoch), "iteration": int(run.iteration)}
        return {**place, "batch": portable(batch), "weights": weights, "rng": rng}

    @contained
    def _save_if_broken(self, run: Run, output: Any, before: dict[str, Any]) -> None:
        if _is_finite(run, output):
            return
        self._done = True
        path = self._session.folder_for("saved") / "nonfinite.pt"
        torch.save({**before, "output": portable(output)}, path)
        say(f"{run.name} went non-finite at iteration {run.iteration}; saved what the step began with in {path}")


class SaveFailingBatch(Observer):
    """Saves the batch of the first step that raises, and of the first that turns non-finite."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._saved: set[str] = set()

    @contextmanager
    def around_step(self, run: Run) -> Iterator[None]:
        batch = self._copy(run.engine.state.batch)  # the step may change it, and a failed device gives nothing back
        yield
        if isinstance(sys.exc_info()[1], Exception) and run.engine.state.output is None:
            self._save(run, "raised", batch)
        self._save_if_broken(run, run.engine.state.output, batch)

    @contained
    def _copy(self, batch: object) -> object:
        return portable(batch)

    @contained
    def _save_if_broken(self, run: Run, output: object, batch: object) -> None:
        if "went non-finite" not in self._saved and not _is_finite(run, output):
            self._save(run, "went non-finite", batch)

    @contained
    def _save(self, run: Run, failure: str, batch: object) -> None:
        if failure not in self._saved:
            self._saved.add(failure)
            path = f"{_stem(self._session, run, 'batch')}.pt"
            torch.save(batch, path)
            say(f"{run.name} {failure} at iteration {run.iteration}; saved its batch in {path}")


def _stem(session: Session, run: Run, source: str) -> Path:
    engine = file_name(run.name or "") + (f"_run{run.number}" if run.number > 1 else "")
    return session.folder_for("saved") / f"{engine}_{run.iteration:06d}_{source}"


def _is_finite(run: Run, output: object) -> bool:
    """A loss counts, but not a whole tensor of outputs: masked logits are meant to hold -inf."""
    numbers = [host_number(portable(leaf)) for _, leaf in leaves(output).found if not is_array(leaf) or leaf.ndim == 0]
    if not all(number is None or math.isfinite(number) for number in numbers):
        return False
    parameters = [parameter for _, model in run.models for parameter in parameters_in(model)]
    gradients = [] if current_scale() is not None else [parameter.grad for parameter in parameters]
    return not (summarise([*parameters, *gradients]).result()[:, NONFINITE] > 0).any()
