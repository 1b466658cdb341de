"""Metrics that measure something else than they seem to."""

import re
from collections.abc import Iterator
from itertools import permutations

import pyarrow.compute as pc

from event_recorder.checks import Curve, Evidence, Finding, Row, grouped, rule, view
from event_recorder.schema import ITERATION_EVENTS
from event_recorder.text import listing, shorten
from event_recorder.views.outcome import errors

_FRAME = re.compile(r'File "(.*)", line \d+, in (\w+)')
_METRICS_FILE = re.compile(r"ignite.(contrib.)?metrics.")
#: What Ignite's metrics raise when they are given the wrong thing, or nothing.
_REFUSALS = ("ValueError", "TypeError", "NotComputableError")


@view
def _attached(run: Evidence) -> list[Row]:
    return run.rows("metric_objects")


@rule(
    "metric-miswired",
    tables="metric_objects",
    hint="Make one metric for each name, and bind a loop's variable in its transform: lambda out, key=key: out[key].",
)
def metrics_are_identical(run: Evidence) -> Iterator[Finding]:
    """Metrics of one class on one engine always have the very same value, and are one object or were made by
    one line. A lambda that is made in a loop sees only the last value of the loop's variable."""
    alike: dict[tuple[object, ...], dict[str, Row]] = {}
    for row in _attached(run):
        values = run.metrics.get((row.engine_id, row.name), Curve()).values
        # Two accuracies may well be perfect, but two other numbers are not equal by chance.
        if (values != values.round(4)).any():
            line = row.metric != "MetricsLambda" and row.location  # F1 and Dice are two formulas for one number
            key = (row.engine_id, row.metric, line or row.metric_id, values.tobytes())
            alike.setdefault(key, {})[row.name] = row
    for twins in alike.values():
        first, *others = twins.values()
        if others:
            is_one_object = all(row.metric_id == first.metric_id for row in others)
            why = f"they are one {first.metric} object" if is_one_object else "their transforms read the same thing"
            message = f"{listing(twins)} had the same value each time: {why}."
            yield Finding.warning(listing(twins), message, at=first, evidence={"names": list(twins)})


@rule("metric-miswired", tables="metric_objects")
def metric_is_fed_by_another_engine(run: Evidence) -> Iterator[Finding]:
    """One metric object is attached to two engines, and one ran inside the other's epoch. It reset the metric, and
    its batches went into the other's value. Engines that take turns may share metrics."""
    for attachments in grouped(_attached(run), "metric_id").values():
        for outer, inner in permutations(attachments, 2):
            if outer.event == "EPOCH_COMPLETED" and (call := _computation_after(run, outer, inner.engine_id)):
                message = (
                    f"One {outer.metric} object is attached to {outer.engine} and to {inner.engine}, so "
                    f"{outer.engine}'s {outer.name} includes the other's batches."
                )
                yield Finding.error(outer.name, message, at=call, location=outer.location)


def _computation_after(run: Evidence, attached: Row, inner_id: int) -> Row | None:
    """The first computation of a metric that another engine's run came before, within the same epoch."""
    start = next((row for row in run.runs if row.engine_id == inner_id and row.parent_seq is not None), None)
    caller = start and run.first("handlers", ["event"], seq=start.parent_seq, engine_id=attached.engine_id)
    if not caller or caller.event not in (*ITERATION_EVENTS, "EPOCH_COMPLETED"):
        return None
    same_epoch = {"engine_id": caller.engine_id, "engine_run": caller.engine_run, "epoch": caller.epoch}
    later = pc.field("seq") > caller.seq
    return run.first("handlers", [], later, handler=f"{attached.metric}.completed", event=attached.event, **same_epoch)


@rule("metric-miswired", tables="metric_objects")
def metric_is_reset_within_epoch(run: Evidence) -> Iterator[Finding]:
    """A metric that is attached for the whole epoch is also reset in each iteration, as the source of a
    `RunningAverage` is. Its value is that of the last batch, or it has none."""
    for attachments in grouped(_attached(run), "engine_id").values():
        each_iteration = [row for row in attachments if row.event == "ITERATION_COMPLETED"]
        # A running average carries on itself, and resets only its source.
        resetting = [row for row in each_iteration if row.source_id or row.metric != "RunningAverage"]
        reset_by = {row.source_id or row.metric_id: row for row in resetting}
        for row in attachments:
            if row.event == "EPOCH_COMPLETED" and row.metric_id in reset_by:
                message = (
                    f"{row.name} is computed at the end of the epoch, but {reset_by[row.metric_id].name} resets the "
                    f"same {row.metric} object in every iteration."
                )
                yield Finding.error(row.name, message, at=row)


@rule(
    "metric-miswired",
    hint="Check what its output_transform returns. Calling update() by hand does not apply that transform.",
)
def metric_refuses_its_input(run: Evidence) -> Iterator[Finding]:
    """One of Ignite's metrics raised the error that ended the run, with no code of yours inside it. It was given other
    things than it takes, or nothing."""
    for error in errors(run, "failure", "swallowed"):
        users_file, _, line = (error.location or "").rpartition(":")
        below_user = error.traceback.rpartition(f'File "{users_file}", line {line},')[2]
        methods = [name for file, name in _FRAME.findall(below_user) if _METRICS_FILE.search(file)]
        if error.type in _REFUSALS and (method := next((one for one in methods if one in ("update", "compute")), None)):
            message = f"A metric's {method}() refused what it had been given: {shorten(error.message, 200)}"
            yield Finding.error(method, message, at=error)
