"""Timing contenders side by side: interleaved, in process CPU time, on one thread."""

import gc
import statistics
import time
from collections.abc import Callable


def interleaved(contenders: dict[str, Callable[[], float | None]], rounds: int) -> dict[str, list[float]]:
    """CPU seconds of each contender in each round, after one round to warm up. One may return its own figure."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            gc.collect()
            began = time.process_time()
            own = contender()
            times[name].append(time.process_time() - began if own is None else own)
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(times: dict[str, list[float]], name: str, baseline: str) -> float:
    """The median of the rounds' ratios, which a machine's drifting speed disturbs least."""
    return statistics.median(a / b for a, b in zip(times[name], times[baseline], strict=True))


def report(what: str, figure: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"  {what:<58}{figure:>14}  {target:<22}{verdict}".rstrip(), flush=True)
