"""What each of many recordings came to, and what sets it apart. It reads little, since a sweep may have hundreds."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from event_recorder.errors import SettingError
from event_recorder.views import runs, series
from event_recorder.views.outcome import outcome
from event_recorder.views.series import Source
from event_recorder.views.settings import Setting, arguments, settings
from event_recorder.views.tables import Tables, each_process, main_process

#: The columns that every run has, whose names a metric or a tag must not take.
OWN_COLUMNS = ("run", "outcome", "iterations", "loss", "step_s", "errors", "warnings", "findings")


@dataclass
class Entry:
    """One recording of several. The numbers are those of the last training, in the first process that has steps."""

    name: str
    outcome: str = "unreadable"
    iterations: int | None = None
    loss: float | None = None
    #: The last value of each, by its source and name.
    metrics: dict[tuple[Source, str], float] = field(default_factory=dict)
    step_s: float | None = None
    tags: dict[str, Setting] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    #: The script, and its options under their own names, such as `--lr`.
    arguments: dict[str, Setting] = field(default_factory=dict)
    #: Its errors and warnings; None if they were not looked for.
    problems: list[Any] | None = None
    #: Why it could not be read.
    error: Exception | None = None


def entry_of(recording: Any, name: str, *, check: bool) -> Entry:
    """`recording` is a `Recording`, which lies in a higher layer."""
    try:
        entry = _read(name, each_process(recording, keeps=False))
        if check:
            entry.problems = [found for found in recording.check() if found.severity != "note"]
    except SettingError:  # in pyproject.toml, so it is no fault of this run
        raise
    except Exception as error:  # whatever is wrong with one run's files must not cost the others
        return Entry(name, error=error)
    return entry


def _read(name: str, processes: list[Tables]) -> Entry:
    main = main_process(processes)
    loss = series.final_loss(main)
    training = loss.last_run if loss else next(reversed(runs.main_runs(main)), None)
    entry = Entry(
        name,
        outcome(processes),
        loss=None if loss is None else loss.end.mean(),
        metrics={(one.source, one.name): float(one.curve.values[-1]) for one in series.metric_series(main)},
        tags={key: value for tables in processes for key, value in tables.manifest.tags.items()},
        settings={"processes": len(processes), **settings(main, training)},
        arguments=arguments(main.manifest.command),
    )
    if training and (steps := runs.steps(main).get(training)) and (ended := steps[~np.isnan(steps.values)]):
        entry.iterations = int(ended.iteration[-1]) + series.course(main).offsets.get(training, 0)
        entry.step_s = float(np.median(ended.values)) / 1e9
    return entry


def metric_labels(entries: Sequence[Entry]) -> dict[tuple[Source, str], str]:
    """A metric goes by its name. Where that is taken, its data or its engine or both stand in front: `val.accuracy`."""
    metrics = all_keys(entry.metrics for entry in entries)
    sources: dict[str, list[Source]] = {}
    for source, name in metrics:
        sources.setdefault(name, []).append(source)
    labels = {}
    for source, name in metrics:
        namesakes = sources[name]
        if len(namesakes) == 1 and name not in OWN_COLUMNS:
            labels[source, name] = name
        elif all(other.data and other.owner == source.owner for other in namesakes):
            labels[source, name] = f"{source.data}.{name}"
        else:
            labels[source, name] = ".".join(filter(None, [*source, name]))
    return labels


def differing_settings(entries: Sequence[Entry]) -> list[str]:
    """Among the runs that have them: that SGD has no `betas` is told by `optimizer`."""
    known = [entry.settings for entry in entries]
    return [name for name in all_keys(known) if len({own[name] for own in known if name in own}) > 1]


def differing_arguments(entries: Sequence[Entry]) -> list[str]:
    known = [entry.arguments for entry in entries if entry.error is None]
    return [name for name in all_keys(known) if len({own.get(name) for own in known}) > 1]


def same_value(a: object, b: object) -> bool:
    """`"1e-3"`, as typed in a command or a tag, is the setting `0.001`."""
    with suppress(TypeError, ValueError):
        return float(a) == float(b)  # type: ignore[arg-type]
    return str(a) == str(b)


def all_keys(mappings: Iterable[Mapping[Any, object]]) -> list[Any]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
