"""Assertions on gradients."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import pandas as pd
import pyarrow.compute as pc

from event_recorder.schema import Channel
from event_recorder.storage.reader import Reader, to_pandas
from event_recorder.testing.explain import failure, first_few, place, rows_around
from event_recorder.testing.matching import Matcher
from event_recorder.text import listing, nearest, plural
from event_recorder.views.gradients import gradient_totals
from event_recorder.views.tables import Tables

__tracebackhide__ = True


def assert_gradients_finite(recording: Reader) -> None:
    matcher = Matcher(recording)
    if not _gradient_totals(matcher, "assert_gradients_finite").received.any():
        raise failure("assert_gradients_finite has nothing to look at: no parameter had a gradient at any step.")
    for part in matcher.reader.chunks("grad_stats", None, [("nonfinite", ">", 0)]):
        if len(part):
            rows = to_pandas(part)
            first = rows.iloc[0]
            same_step = rows[rows.call_seq == first.call_seq].itertuples()
            counts = listing((f"{row.parameter} ({row.nonfinite} of {row.numel} values)" for row in same_step), 8)
            raise failure(
                "Expected finite gradients.",
                f"The first NaN or infinity was at {place(first)}, in {counts}.",
                *rows_around(matcher.process(first.process), first.seq),
            )
    # Statistics are taken when an optimizer steps, and a careful script leaves that step out.
    for process in matcher.processes:
        tables = Tables(process, keeps=False)
        if tables.first("optimizer_steps", [], pc.field("scale").is_valid()):  # a scaler is meant to do that
            continue
        broken = tables.first("objectives", [], ~pc.is_finite(pc.field("value")))
        if broken := broken or tables.first("nonfinite_origins", [], direction="backward"):
            raise failure(
                "Expected finite gradients.",
                f"The backward pass at {place(broken)} met a NaN or an infinity, and no optimizer stepped with it.",
                *rows_around(process, broken.seq),
            )


def assert_gradients_flow(recording: Reader, *patterns: str) -> None:
    """Each matching parameter (by default, each trainable one) had a non-zero gradient at some step."""
    rows = _gradient_totals(Matcher(recording), "assert_gradients_flow")
    if patterns:
        rows = matching_parameters(rows, patterns, "No optimizer that stepped holds a parameter matching")
    else:
        rows = rows[rows.trainable > 0]
    if rows.empty:
        raise failure("assert_gradients_flow has nothing to look at: no parameter is trainable.")
    lines = []
    for row in rows[rows.flowed == 0].itertuples():
        if not row.trainable:
            why = "it is frozen"
        elif row.received:
            why = "its gradient was zero or non-finite"
        else:
            why = "its gradient was None"
        since = f"from epoch {row.epoch}, iteration {row.iteration}"
        lines.append(f"  {row.parameter}: {why} in all {plural(row.steps, 'step')}, {since}")
    if lines:
        whose = ", ".join(patterns) or "every trainable parameter"
        raise failure(f"Expected a non-zero gradient, at some step, for {whose}.", *first_few(lines))


def matching_parameters(rows: pd.DataFrame, patterns: Sequence[str], refusal: str) -> pd.DataFrame:
    """A pattern is a glob or a module's name, with or without the model's name in front. Each must match."""
    full_names = rows.model.fillna("") + "." + rows.parameter
    chosen = pd.Series(False, rows.index)
    for pattern in patterns:
        matched = [name for name in {*rows.parameter, *full_names} if _matches(name, pattern)]
        if not matched:
            raise failure(f"{refusal} {pattern!r}. {nearest(pattern, rows.parameter)}")
        chosen |= rows.parameter.isin(matched) | full_names.isin(matched)
    return rows[chosen]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name == pattern or name.startswith(f"{pattern}.")


def _gradient_totals(matcher: Matcher, assertion: str) -> pd.DataFrame:
    matcher.require(Channel.GRADS, assertion)
    rows = pd.DataFrame(map(vars, gradient_totals(Tables(matcher.reader, keeps=False))))
    if rows.empty:
        raise failure(f"{assertion} has nothing to look at: no optimizer stepped while recording.")
    return rows.fillna({"flowed": 0})
