"""How far a run has come, how fast it goes, and how much memory it uses."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pyarrow.compute as pc

from event_recorder.text import duration
from event_recorder.views.runs import engine_labels, engine_runs
from event_recorder.views.tables import Row, Tables
from event_recorder.views.where import where

#: The speed is that of so many of the latest steps.
_STEPS = 128
#: A process has stalled once it has written nothing for so many seconds, and for so many of its usual iterations.
_STALL_S = 5
_STALL_ITERATIONS = 10


@dataclass
class Progress:
    engine: str
    epoch: int
    max_epochs: int | None
    iteration: int
    max_iterations: int | None
    #: None until a second step has begun.
    iteration_s: float | None = None
    left_s: float | None = None
    #: For how long a living process has done nothing, if that is a stall.
    stalled_s: float | None = None

    def is_stall(self, idle_s: float | None) -> bool:
        return idle_s is not None and idle_s > max(_STALL_S, _STALL_ITERATIONS * (self.iteration_s or 0))

    def __str__(self) -> str:
        parts = [self.engine, _of("epoch", self.epoch, self.max_epochs)]
        parts.append(_of("iteration", self.iteration, self.max_iterations))
        if self.stalled_s is not None:
            parts.append(f"stalled for {duration(self.stalled_s)}")
        elif self.iteration_s is not None:
            parts.append(f"{duration(self.iteration_s)} per iteration")
            if self.left_s is not None:
                parts.append(f"about {timedelta(seconds=round(self.left_s))} left")
        return ", ".join(parts)


def _of(noun: str, count: int, total: int | None) -> str:
    return f"{noun} {count:,} of {total:,}" if total else f"{noun} {count:,}"


def progress(tables: Tables) -> Progress | None:
    """The progress of the latest outermost run. None if there is none."""
    run = next((run for run in reversed(engine_runs(tables)) if run.start and not run.nested), None)
    if run is None or run.start is None:
        return None
    start = run.start
    limits = [start.max_iters, (start.max_epochs or 0) * (start.epoch_length or 0)]
    total = min(filter(None, limits), default=None)
    found = Progress(engine_labels(tables)[run.engine_id], start.epoch, start.max_epochs, start.iteration, total)
    steps = tables.arrays("steps", ["epoch", "iteration", "timestamp"], run.where)
    if run.steps:
        found.epoch = int(steps.epoch[-1])
        found.iteration = run.last_iteration
    if run.steps > 1:
        gaps = np.diff(steps.timestamp[-_STEPS:]) / 1e9
        is_within_epoch = np.diff(steps.epoch[-_STEPS:]) == 0
        found.iteration_s = pace = float(np.mean(gaps[is_within_epoch] if is_within_epoch.any() else gaps))
        if found.epoch > start.epoch + 1 and found.iteration > start.iteration:
            # The pace of the whole run takes in what happens between epochs, such as validation.
            pace = float(steps.timestamp[-1] - start.timestamp) / (found.iteration - start.iteration) / 1e9
        if total and run.end is None and tables.process.state == "alive":
            found.left_s = max(total - found.iteration, 0) * pace
    idle_s = where(tables.reader)[0].idle_s
    if run.end is None and found.is_stall(idle_s):
        found.stalled_s = idle_s
    return found


def memory(tables: Tables) -> list[Row]:
    """The samples of `host_bytes` and `gpu_bytes`, in order."""
    return tables.rows("memory", ["moment", "host_bytes", "gpu_bytes"], pc.field("host_bytes").is_valid())
