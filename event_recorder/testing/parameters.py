"""Assertions that parameters changed, or stayed as they were, in chosen epochs."""

from collections.abc import Sequence

import pandas as pd

from event_recorder.schema import Channel
from event_recorder.storage.reader import Reader
from event_recorder.testing.explain import failure, first_few
from event_recorder.testing.gradients import matching_parameters
from event_recorder.testing.matching import Matcher
from event_recorder.testing.selectors import Counts, Numbers
from event_recorder.text import listing

__tracebackhide__ = True

_RUN = ["process", "engine_id", "engine_run"]
_PARAMETER = ["model", "parameter"]
_NUMBERS = ["mean", "std", "fingerprint"]


def assert_parameters_changed(recording: Reader, patterns: Sequence[str], epoch: Counts, engine: object) -> None:
    rows, when = _changes(recording, "assert_parameters_changed", patterns, epoch, engine)
    if not patterns:
        rows = rows[rows.requires_grad]
        if rows.empty:
            raise failure("assert_parameters_changed has nothing to look at: no parameter is trainable.")
    if epoch is None:  # any epoch will do
        rows = rows.assign(changed=rows.groupby(_PARAMETER).changed.transform("any"))
    if not rows.changed.all():
        whose = ", ".join(patterns) or "every trainable parameter"
        raise failure(f"Expected {whose} to change{when}.", *_describe(rows[~rows.changed], "stayed as it was"))


def assert_parameters_frozen(recording: Reader, patterns: Sequence[str], epoch: Counts, engine: object) -> None:
    rows, when = _changes(recording, "assert_parameters_frozen", patterns, epoch, engine)
    if rows.changed.any():
        whose = ", ".join(patterns) or "every parameter"
        raise failure(f"Expected {whose} to stay frozen{when}.", *_describe(rows[rows.changed], "changed"))


def _changes(
    recording: Reader, assertion: str, patterns: Sequence[str], epoch: Counts, engine: object
) -> tuple[pd.DataFrame, str]:
    """A row for each chosen parameter and epoch, with `changed`; and the epochs in words."""
    epochs = None if epoch is None else Numbers.parse("epoch", epoch)
    matcher = Matcher(recording)
    matcher.require(Channel.GRADS, assertion)
    if not matcher.reader.could_have("weights"):
        raise failure(f"{assertion} has nothing to look at: an older release made this recording.")
    columns = [*_RUN, "epoch", *_PARAMETER, "moment", "requires_grad", "in_step", *_NUMBERS]
    rows = matcher.reader.table("weights", columns, matcher.engine_filter(engine))
    rows = rows[rows.moment != "step"].fillna({"model": ""})
    # As text, NaN equals NaN.
    values = rows[_NUMBERS].astype(float).map(repr)
    previous = values.groupby([rows[name] for name in (*_RUN, *_PARAMETER)]).shift()
    rows = rows.assign(changed=(values != previous).any(axis=1))[previous.fingerprint.notna()]
    if rows.empty:
        raise failure(f"{assertion} has nothing to look at: no epoch with a backward call has ended.")
    rows = _chosen(rows, patterns)
    by_epoch = rows.groupby([*_RUN, "epoch", *_PARAMETER], as_index=False, sort=False)
    rows = by_epoch.agg(changed=("changed", "any"), requires_grad=("requires_grad", "last"))
    if epochs is None:
        return rows, ""
    known = set(rows.epoch)
    missing = next((number for one in epochs.ranges for number in one if number not in known), None)
    if missing is not None:
        trained = listing(map(str, sorted(known)), 8)
        raise failure(f"{assertion} has nothing to look at in epoch {missing}: the epochs trained are {trained}.")
    return rows[[number in epochs for number in rows.epoch]], f" in epoch {epochs}"


def _chosen(rows: pd.DataFrame, patterns: Sequence[str]) -> pd.DataFrame:
    """A model that the step does not use, such as an average, is chosen only by a pattern that begins with its name."""
    if not patterns:
        return rows[rows.in_step]
    chosen = []
    for pattern in patterns:
        candidates = rows[rows.in_step | (rows.model == pattern.partition(".")[0])]
        chosen.append(matching_parameters(candidates, [pattern], "The models have no parameter matching"))
    return rows[rows.index.isin(pd.concat(chosen).index)]


def _describe(rows: pd.DataFrame, what: str) -> list[str]:
    several_models = rows.model.nunique() > 1
    lines = []
    for (model, parameter), own in rows.groupby(_PARAMETER, sort=False):
        name = f"{model}.{parameter}" if several_models and model else parameter
        flag = "" if own.requires_grad.any() else ", with requires_grad off"
        lines.append(f"  {name}: {what} in epoch {listing(map(str, own.epoch), 6)}{flag}")
    return first_few(lines)
