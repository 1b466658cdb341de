"""Handlers and engines that no longer run, or that run at another moment."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

import pyarrow.compute as pc

from event_recorder.checks import Finding, rule
from event_recorder.checks.evidence import IN_ENGINE, Evidence, view
from event_recorder.compare.pairing import last_iteration, our_names
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_HINT = "Attach it as in the baseline. If the change is meant, record a new baseline."
_RAN = (pc.field("status") != "filtered") & (pc.field("status") != "skipped")


class _Hook(NamedTuple):
    engine: str
    event: str
    handler: str

    @property
    def owner(self) -> str:
        """A metric, for one, is three handlers."""
        return self.handler.partition(".")[0]


def _within_this_run(run: Evidence) -> pc.Expression:
    """A longer baseline counts as far as this run got, and for what it does at its end."""
    return IN_ENGINE & ((pc.field("root_iteration") <= last_iteration(run)) | (pc.field("event") == "COMPLETED"))


@view
def _hooks(run: Evidence, of: Evidence) -> dict[_Hook, Row]:
    """The handlers that an event reached in the run `of`, in order, and under the engine names of `run`."""
    by = ["engine", "event", "handler"]
    names = our_names(run, of)
    reached = of.totals("handlers", by, IN_ENGINE, seq=("seq", "min"))
    ran = of.totals("handlers", by, _within_this_run(run) & _RAN, calls=("seq", "count"))
    calls = {(row.engine, row.event, row.handler): row.calls for row in ran}
    return {
        _Hook(names[row.engine], row.event, row.handler): Row(
            seq=row.seq, calls=calls.get((row.engine, row.event, row.handler), 0)
        )
        for row in sorted(reached, key=lambda row: row.seq)
    }


@view
def _firings(run: Evidence, of: Evidence) -> dict[tuple[str, str], int]:
    rows = of.totals("events", ["engine", "event"], _within_this_run(run), times=("seq", "count"))
    return {(our_names(run, of)[row.engine], row.event): row.times for row in rows}


def _expected_calls(run: Evidence, baseline: Evidence, hook: _Hook) -> float:
    """As in the baseline, or fewer if its event fired less often in this run."""
    theirs = _hooks(run, baseline).get(hook)
    if theirs is None or not theirs.calls:
        return 0
    fired, fired_there = (_firings(run, one).get((hook.engine, hook.event), 0) for one in (run, baseline))
    return float(theirs.calls * min(fired / max(fired_there, 1), 1))


def _depends_on_values(run: Evidence, handler: str) -> bool:
    return any(row.handler == handler and row.filter_kind == "custom" for row in run.registrations)


def _new_places(run: Evidence, handler: str) -> list[_Hook]:
    """Where it runs now and ran in no baseline. Any two lambdas have the same name, so they do not count."""
    own = [hook for hook, row in _hooks(run, run).items() if hook.handler == handler and row.calls]
    new = [hook for hook in own if not any(hook in _hooks(run, baseline) for baseline in run.baselines)]
    return [] if handler == "<lambda>" else new


def _missing(run: Evidence, share: float) -> Iterator[Row]:
    """Each `hook` that has too few `calls`, with the least that any baseline leads one to expect."""
    for hook in _hooks(run, run.baselines[0]):
        expected = min(_expected_calls(run, baseline, hook) for baseline in run.baselines)
        ours = _hooks(run, run).get(hook)
        if ours is None:
            if expected > 0:
                yield Row(hook=hook, calls=0, expected=expected)
        elif not _depends_on_values(run, hook.handler):
            enough_to_tell = expected >= (4 if ours.calls else 1)
            if enough_to_tell and ours.calls <= share * expected:
                yield Row(hook=hook, calls=ours.calls, expected=expected)


@rule("regression", baseline=True, hint=_HINT)
def handler_no_longer_runs(run: Evidence, *, calls_share: float = 0.5) -> Iterator[Finding]:
    """A handler of the baseline never runs, or has only a share of `calls_share` of its calls, although its event
    fires. Or an engine of the baseline never runs. Handlers are known by their names."""
    missing = [one for one in _missing(run, calls_share) if not _new_places(run, one.hook.handler)]
    for (engine, owner), own in grouped(missing, "hook.engine", "hook.owner").items():
        hook, calls, expected = own[-1].hook, own[-1].calls, max(round(own[-1].expected), 1)
        name = hook.handler if len(own) == 1 else owner
        ran = f"runs {plural(calls, 'time')}" if calls else "no longer runs"
        message = f"{name} {ran} on {hook.event}. Going by the baseline, it would run {plural(expected, 'time')}."
        yield Finding.warning(
            name,
            message,
            at=Row(engine=engine),
            location=_location(run, hook),
            evidence={"calls": calls, "expected": expected},
        )
    if not missing:  # or else the handler that ran the engine has been named
        for engine in _engines_that_no_longer_run(run):
            yield Finding.warning(engine, f"The engine {engine} runs in the baseline, and no longer does.")


def _engines_that_no_longer_run(run: Evidence) -> list[str]:
    def due(baseline: Evidence) -> set[str]:
        starts = [row for row in baseline.runs if (row.root_iteration or 0) <= last_iteration(run)]
        return {our_names(run, baseline)[row.engine] for row in starts}

    ran = {one.engine for one in run.engine_runs}
    ended_well = not run.outcomes & {"raised", "unfinished"}
    expected = set.intersection(*map(due, run.baselines))
    return sorted(expected - ran) if ended_well and expected & ran else []


def _location(run: Evidence, hook: _Hook) -> str | None:
    """Where it was last attached or removed."""
    own = (row for row in reversed(run.registrations) if row.handler == hook.handler and row.event == hook.event)
    return next((row.location for row in own), None)


@rule("regression", baseline=True, hint=_HINT)
def handler_has_moved(run: Evidence) -> Iterator[Finding]:
    """A handler runs on another event or engine than in the baseline, or in another order among those of its event."""
    ours = _hooks(run, run)
    for hook in (one.hook for one in _missing(run, 0)):
        for new in _new_places(run, hook.handler)[:1]:
            places = [f"{one.event} of {one.engine}" if hook.engine != new.engine else one.event for one in (new, hook)]
            message = f"{hook.handler} runs on {places[0]}, and in the baseline on {places[1]}."
            yield Finding.warning(hook.handler, message, at=run.row_at("handlers", ours[new].seq))
    for place, hooks in grouped(ours, "engine", "event").items():
        orders = [[hook for hook in _hooks(run, baseline) if hook[:2] == place] for baseline in run.baselines]
        shared = set(hooks).intersection(*orders)
        now, *before = ([hook for hook in order if hook in shared] for order in (hooks, *orders))
        if now in before:
            continue
        blocks = SequenceMatcher(a=before[0], b=now, autojunk=False).get_matching_blocks()
        stayed = {hook for block in blocks for hook in now[block.b : block.b + block.size]}
        for hook in (hook for hook in now if hook not in stayed):
            earlier_now, earlier_then = now[: now.index(hook)], before[0][: before[0].index(hook)]
            overtaken = [other.handler for other in earlier_then if other not in earlier_now]
            others = overtaken or [other.handler for other in earlier_now if other not in earlier_then]
            side, other_side = ("before", "after") if overtaken else ("after", "before")
            message = f"{hook.handler} runs {side} {listing(others)} on {hook.event}, and in the baseline {other_side}."
            yield Finding.warning(hook.handler, message, at=run.row_at("handlers", ours[hook].seq))
