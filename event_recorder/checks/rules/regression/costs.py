"""More time or memory than the baseline took."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Finding, rule
from event_recorder.checks.evidence import Evidence, view
from event_recorder.compare.pairing import last_iteration, their_times
from event_recorder.compare.tolerances import in_baselines, upper_limit
from event_recorder.schema import Channel
from event_recorder.text import duration
from event_recorder.views.tables import Row
from event_recorder.views.times import CALL_TABLES, Call, Times, call_times

_MB = 1e6


class _Measure(NamedTuple):
    subject: str
    verb: str
    column: str
    #: As a multiple of the rule's least difference.
    floor: int = 1


_MEASURES = (
    _Measure("host memory", "reaches", "host_bytes"),
    _Measure("host memory", "peaks at", "peak_rss_bytes", floor=4),
    _Measure("GPU memory", "reaches", "gpu_bytes"),
    _Measure("GPU memory", "peaks at", "peak_gpu_bytes"),
)


@rule(
    "regression",
    baseline=True,
    hint="`event-recorder show` breaks the time down. If the machine is slower, record the baseline on it.",
)
def call_is_slower(
    run: Evidence, *, slowdown: float = 2.0, min_seconds: float = 0.1, min_time_share: float = 0.1
) -> Iterator[Finding]:
    """A step, a fetch or a handler takes `slowdown` times as long as in the baseline, which adds `min_seconds` s and a
    share of `min_time_share` to the run. A handler that the baseline lacks counts with all its time. On Linux, the time
    for which the run had to wait for a core is allowed for."""
    ours = call_times(run)
    theirs = [their_times(run, baseline) for baseline in run.baselines]
    whole = _without_waiting(
        run, sum(one.total for call, one in ours.items() if call.engine in _outermost_engines(run))
    )
    slower = {}
    for call, times in ours.items():
        known = [baseline[call] for baseline in theirs if call in baseline]
        if not known and call.what != "handler":
            continue
        usual = sorted(one.mean for one in known) or [0.0]
        # Runs that were recorded one after another agree more closely than a later one will.
        limit = max(upper_limit(usual, (slowdown - 1) * usual[-1]), min(slowdown, 1.5) * usual[-1])
        mean = _without_waiting(run, times.mean * times.calls) / times.calls
        added = (mean - usual[-1]) * times.calls
        if added < max(min_seconds, min_time_share * whole):
            continue
        # A stall lengthens a few calls, so either most are slower, or the whole is slower by far.
        most_are_slower = times.calls >= 3 and bool(known) and times.lower_quartile > 1.5 * max(k.median for k in known)
        if mean > limit and (most_are_slower or (mean > 2 * limit and added > 10 * min_seconds)):
            slower[call] = usual if known else []
    for call, usual in slower.items():
        first = _first_call(run, call, status="ran")
        if first and not _runs_a_slower_engine(run, call, {other.engine for other in slower}):
            yield _slower(run, call, ours[call], usual, first)


def _slower(run: Evidence, call: Call, times: Times, usual: list[float], first: Row) -> Finding:
    name = {"step": "The step", "data": "A fetch"}.get(call.what, f"{call.handler} on {call.event}")
    before = f"against {in_baselines([duration(one) for one in usual])}" if usual else "and the baseline lacks it"
    return Finding.warning(
        call.handler or call.what,
        f"{name} takes {duration(times.mean)}, {before}. It ran {times.calls} times.",
        at=first,
        evidence={"seconds": times.mean, "baselines": usual, "calls": times.calls},
    )


def _without_waiting(run: Evidence, seconds: float) -> float:
    """The least that calls of this total length would have taken with a core to themselves."""
    rows = [row for row in run.runs if row.running_ns is not None]
    running, waiting = sum(row.running_ns for row in rows) / 1e9, sum(row.waiting_ns for row in rows) / 1e9
    return max(seconds * running / (running + waiting), seconds - waiting) if waiting else seconds


@view
def _outermost_engines(run: Evidence) -> set[str]:
    return {one.engine for one in run.engine_runs if not one.nested}


def _first_call(run: Evidence, call: Call, **equal: object) -> Row | None:
    which = {"event": call.event, "handler": call.handler} if call.what == "handler" else {}
    return run.first(CALL_TABLES[call.what], None, engine=call.engine, **which, **equal)


def _runs_a_slower_engine(run: Evidence, call: Call, slower_engines: set[str]) -> bool:
    """Then the call inside is the one to name."""
    callers = [row.parent_seq for row in run.runs if row.engine in slower_engines and row.engine != call.engine]
    return _first_call(run, call, seq=callers[:1000]) is not None


@rule(
    "regression",
    needs=Channel.OUTPUT,
    baseline=True,
    hint="Look for a larger batch or model, and for tensors that are kept. If it is meant, record a new baseline.",
)
def memory_is_higher(run: Evidence, *, memory_share: float = 0.2, min_megabytes: float = 64) -> Iterator[Finding]:
    """By the same iteration, the host or GPU memory that is held between steps is higher by a share of `memory_share`
    and by `min_megabytes` MB; or the peak is. The host's peak must be higher by four times as many MB, since it counts
    the libraries too. If the baseline was recorded in the same process, only the growth during each run counts."""
    until = min(map(last_iteration, [run, *run.baselines]))
    process = (run.manifest.host, run.manifest.pid)
    # A process keeps its peak, and whatever else it has loaded since.
    same_process = any((one.manifest.host, one.manifest.pid) == process for one in run.baselines)
    for measure in _MEASURES:
        if same_process and measure.column.startswith("peak"):
            continue
        ours = _highest(run, measure, until, same_process)
        found = [_highest(baseline, measure, until, same_process) for baseline in run.baselines]
        theirs = sorted(one.bytes for one in found if one is not None)
        if ours is None or not theirs:
            continue
        floor = measure.floor * min_megabytes * _MB
        limit = max(upper_limit(theirs, memory_share * theirs[-1]), theirs[-1] + floor)
        if ours.bytes > limit:
            yield Finding.warning(
                measure.subject,
                f"The {measure.subject} {'grows by' if same_process else measure.verb} {ours.bytes / _MB:,.0f} MB, "
                f"against {in_baselines([f'{one / _MB:,.0f} MB' for one in theirs])} by the same iteration.",
                at=ours,
                evidence={"bytes": ours.bytes, "baselines": theirs, "limit": limit},
            )


def _highest(run: Evidence, measure: _Measure, until: int, above_first: bool) -> Row | None:
    """The row with the most, which is its `bytes`."""
    chosen = (pc.field("root_iteration") <= until) & (pc.field(measure.column) > 0)
    rows = [row for row in run.rows("memory", [measure.column], chosen) if row.engine in _outermost_engines(run)]
    if not rows:
        return None
    sizes = np.array([getattr(row, measure.column) for row in rows])
    return Row(**vars(rows[int(sizes.argmax())]), bytes=float(sizes.max() - (sizes[0] if above_first else 0)))
