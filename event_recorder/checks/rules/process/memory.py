"""Memory that keeps growing."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from event_recorder.checks import Evidence, Finding, Row, grouped, rule
from event_recorder.views.curves import Floats
from event_recorder.views.data import data_of
from event_recorder.views.progress import memory

_MB = 2**20


@rule("memory-growth", tables="memory.host_bytes")
def memory_keeps_growing(
    run: Evidence, *, min_mb: float = 32, min_share: float = 0.05, min_epochs: int = 3, min_steps: int = 64
) -> Iterator[Finding]:
    """Host or device memory rose steadily, by `min_mb` MB and a share of `min_share`: from the end of the first of at
    least `min_epochs` epochs, or in the last three quarters of a shorter training of at least `min_steps` steps. A
    cache that fills during the first pass over the data is fine."""
    for engine_id, rows in grouped(memory(run), "engine_id").items():
        own = [one for one in run.engine_runs if one.engine_id == engine_id]
        before = dict(
            zip((one.engine_run for one in own), accumulate((one.steps for one in own), initial=0), strict=False)
        )
        began = {one.engine_run: one.first_iteration - 1 for one in own}
        for row in rows:
            row.steps = before.get(row.engine_run, 0) + (row.iteration or 0) - began.get(row.engine_run, 0)
        total = rows[-1].steps
        chosen = [row for row in rows if row.moment == "epoch"]
        if len(chosen) < max(min_epochs, 3):
            if engine_id not in run.trainers or total < max(min_steps, 3 / 2 * data_of(run, own[-1]).length):
                continue
            chosen = [row for row in rows if row.moment == "step" and row.steps >= total / 4]
        steps = np.array([row.steps for row in chosen])
        for place, column in (("host", "host_bytes"), ("device", "gpu_bytes")):
            sizes = np.array([getattr(row, column) for row in chosen], float) / _MB
            # Two rises may both be the allocator's, so they have to be larger.
            if len(sizes) == 3 and sizes[-1] - sizes[0] < 2 * min_mb:
                continue
            has_grown = len(sizes) >= 3 and sizes[-1] - sizes[0] >= max(min_mb, min_share * sizes[0])
            if has_grown and _is_steady(steps, sizes):
                message = (
                    f"Memory on the {place} rose steadily from {sizes[0]:,.0f} MB to {sizes[-1]:,.0f} MB in "
                    f"{np.ptp(steps):,} steps, with no sign of a bound."
                )
                numbers = {"first_bytes": sizes[0] * _MB, "last_bytes": sizes[-1] * _MB, "steps": np.ptp(steps)}
                yield Finding.warning(f"{place} memory", message, at=Row(engine=rows[0].engine), evidence=numbers)


def _is_steady(steps: Floats, sizes: Floats) -> bool:
    """Whether each of up to three equal stretches gained its part, and the last did not level off."""
    gains = np.diff(np.interp(np.linspace(steps[0], steps[-1], min(len(steps), 4)), steps, sizes))
    # An allocator that takes memory in a few large blocks rises at few of the samples.
    rises = np.diff(sizes[len(sizes) // 2 - 1 :]) > 0
    return bool(steps[-1] > steps[0] and gains.min() >= gains.mean() / 2 and rises.mean() > 1 / 2)
