"""Memory that keeps growing."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, grouped

_MB = 2**20
_HINT = (
    "Look for a list, dict or cache that keeps tensors, outputs or figures. If it is a buffer with a limit, ignore "
    "this. tracemalloc or torch.cuda.memory._record_memory_history() shows who allocates."
)


@view
def _samples(run: Evidence) -> dict[tuple[int, str], list[Row]]:
    """By `engine_id` and moment, each with `steps`: those that its engine has taken over all its runs."""
    rows = run.rows("memory_samples")
    steps_before: dict[EngineRun | None, int] = {None: 0}
    for engine_runs in grouped(run.engine_runs, "engine_id").values():
        steps_before.update(zip(engine_runs, accumulate((one.steps for one in engine_runs), initial=0), strict=False))
    for row in rows:
        own = run.run_of(row)
        row.steps = steps_before[own] + row.iteration - (own.start.iteration if own and own.start else 0)
    return grouped(rows, "engine_id", "moment")


def _steady_growth(steps: Any, sizes: Any, min_mb: float) -> float | None:
    """The bytes gained, if each of up to three equal stretches gained its part, and the last did not level off."""
    total = sizes[-1] - sizes[0]
    if not total >= max(min_mb * _MB, 0.05 * sizes[0]) or steps[-1] <= steps[0]:
        return None
    bounds = np.linspace(steps[0], steps[-1], min(len(steps), 4))
    gains = np.diff(np.interp(bounds, steps, sizes))
    # An allocator that takes memory in a few large blocks rises at few of the samples.
    rises = np.mean([after > before for before, after in pairwise(sizes[len(sizes) // 2 - 1 :])])
    return float(total) if gains.min() >= 0.5 * gains.mean() and rises > 0.5 else None


def _growth(run: Evidence, rows: list[Row], min_mb: float, severity: Severity, remark: str = "") -> Iterator[Finding]:
    steps = np.array([row.steps for row in rows])
    for place, column in (("host", "host_bytes"), ("device", "device_bytes")):
        sizes = np.array([getattr(row, column) for row in rows], float)
        if gained := _steady_growth(steps, sizes, min_mb):
            first, last = rows[0], rows[-1]
            epochs = last.epoch - first.epoch if first.moment == "epoch" and first.engine_run == last.engine_run else 0
            pace = (
                f"{gained / epochs / _MB:,.1f} MB an epoch"
                if epochs
                else f"{gained / np.ptp(steps) / 1024:,.1f} kB a step"
            )
            yield Finding.of(
                severity,
                f"{place} memory",
                f"Memory on the {place} rose steadily from {sizes[0] / _MB:,.0f} MB to {sizes[-1] / _MB:,.0f} MB, by "
                f"{pace}, with no sign of a bound.{remark}",
                at=Row(engine=first.engine),
                location=run.run_location(first.engine_id),
                evidence={"first_bytes": sizes[0], "last_bytes": sizes[-1], "steps": np.ptp(steps)},
            )


@rule("memory-growth", needs=Channel.OUTPUT, tables="memory_samples", symptom=True, hint=_HINT)
def memory_grows_with_each_epoch(run: Evidence, *, min_mb: float = 32, min_epochs: int = 3) -> Iterator[Finding]:
    """From the end of the first of at least `min_epochs` epochs, host or device memory rose steadily, by `min_mb` MB
    and a twentieth in all. A cache that fills in the first epoch is fine."""
    for (_, moment), rows in _samples(run).items():
        if moment == "epoch" and len(rows) >= max(min_epochs, 3):
            # Two rises may both be the allocator's, so they have to be larger.
            yield from _growth(run, rows, min_mb * (2 if len(rows) == 3 else 1), "warning")


@rule("memory-growth", needs=Channel.OUTPUT, tables="memory_samples", symptom=True, hint=_HINT)
def memory_grows_with_each_step(run: Evidence, *, min_mb: float = 32, min_steps: int = 64) -> Iterator[Finding]:
    """The same within a training run of one or two epochs and at least `min_steps` steps, of which the first quarter is
    left out. During the first pass over a data set it is a note, since a cache may be filling."""
    samples = _samples(run)
    for (engine_id, moment), rows in samples.items():
        has_epochs = len(samples.get((engine_id, "epoch"), [])) >= 3
        if moment != "step" or has_epochs or engine_id not in run.trainers or rows[-1].steps < min_steps:
            continue
        later = [row for row in rows if row.steps >= rows[-1].steps / 4]
        length = next((load.length for load in reversed(run.loads) if load.engine_id == engine_id), -1)
        if rows[-1].steps <= 1.5 * length:
            yield from _growth(run, later, min_mb, "note", " It may be a cache of the data that is still filling.")
        else:
            yield from _growth(run, later, min_mb, "warning")
