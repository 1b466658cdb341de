"""Many runs side by side."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from event_recorder.compare.sweep import (
    OWN_COLUMNS,
    Entry,
    all_keys,
    differing_arguments,
    differing_settings,
    entry_of,
    metric_labels,
    same_value,
)
from event_recorder.errors import RecordingWarning, SettingError
from event_recorder.storage.reader import Reader
from event_recorder.views.settings import Setting


def compare(recordings: Iterable[Reader] | Mapping[str, Reader], *, check: bool = True) -> pd.DataFrame:
    """One row for each run: how it ended, its results, its findings, its tags, and the settings that differ.

    The index is the run's name, or its key in a mapping. `check=False` leaves out the findings, which take most of
    the time. A run that cannot be read gives a warning, and the outcome `unreadable`.
    """
    if isinstance(recordings, str | Path) or not isinstance(recordings, Iterable):
        raise SettingError(f"compare takes several recordings, as from load_all(), not a {type(recordings).__name__}")
    if isinstance(recordings, Mapping):
        entries = [entry_of(one, name, check=check) for name, one in recordings.items()]
    else:
        entries = [entry_of(one, one.folder.path.name, check=check) for one in recordings]
    for entry in entries:
        if entry.error is not None:
            warnings.warn(f"{entry.name} cannot be read: {entry.error}", RecordingWarning, stacklevel=2)

    columns: dict[str, Any] = {
        "outcome": [entry.outcome for entry in entries],
        "iterations": pd.array([entry.iterations for entry in entries], "Int64"),
        "loss": _floats(entry.loss for entry in entries),
    }
    for metric, label in metric_labels(entries).items():
        columns[label] = _floats(entry.metrics.get(metric) for entry in entries)
    columns["step_s"] = _floats(entry.step_s for entry in entries)
    if check:
        columns |= _finding_columns(entries)
    for name in all_keys(entry.tags for entry in entries):
        column = f"tag.{name}" if name in (*OWN_COLUMNS, *columns) else name
        columns[column] = _typed(entry.tags.get(name) for entry in entries)
    for name in differing_settings(entries):
        _add_setting(columns, name, _typed(entry.settings.get(name) for entry in entries))
    for name in differing_arguments(entries):
        _add_setting(columns, name, _typed(entry.arguments.get(name) for entry in entries))
    return pd.DataFrame(columns, pd.Index([entry.name for entry in entries], name="run"))


def _add_setting(columns: dict[str, Any], name: str, values: Any) -> None:
    """A tag, an option and a recorded setting often say the same, and then one column is enough."""
    namesakes = [columns[other] for other in columns if _plain(other) == _plain(name)]
    if not any(all(pd.isna(a) or same_value(a, b) for a, b in zip(values, other, strict=True)) for other in namesakes):
        columns[f"setting.{name}" if name in columns else name] = values


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def _finding_columns(entries: Sequence[Entry]) -> dict[str, Any]:
    def each(describe: Callable[[list[Any]], object]) -> list[object]:
        return [None if entry.problems is None else describe(entry.problems) for entry in entries]

    return {
        "errors": pd.array(each(lambda problems: sum(one.severity == "error" for one in problems)), "Int64"),
        "warnings": pd.array(each(lambda problems: sum(one.severity == "warning" for one in problems)), "Int64"),
        "findings": each(lambda problems: ", ".join(dict.fromkeys(one.kind for one in problems))),
    }


def _floats(values: Iterable[float | None]) -> Any:
    return pd.Series(list(values), dtype=float).to_numpy()


def _typed(values: Iterable[Setting | None]) -> Any:
    """Numbers that were given as text become numbers, so that the column sorts as one would expect."""
    column = pd.Series(list(values), dtype=object)
    if not any(isinstance(value, bool) or value == "" for value in column):
        with suppress(ValueError, TypeError):
            return pd.to_numeric(column).to_numpy()
    return column.infer_objects().to_numpy()
