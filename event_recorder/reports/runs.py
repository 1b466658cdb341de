"""The runs of a folder as `list` prints them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from event_recorder.compare.sweep import Entry, all_keys, differing_settings, metric_labels, same_value
from event_recorder.text import aligned, duration, listing, plural, shorten
from event_recorder.views.settings import Setting

Listed = dict[str, Any]

_MOST_METRICS = 4
_MOST_SETTINGS = 6
_LONGEST_VALUE = 24


def as_records(entries: Sequence[Entry], headlines: Sequence[dict[str, Any]]) -> list[Listed]:
    labels = metric_labels(entries)
    varied = differing_settings(entries)
    return [
        {
            **headline,
            "outcome": entry.outcome,
            "name": entry.name,
            "tags": entry.tags,
            "iterations": entry.iterations,
            "loss": entry.loss,
            "metrics": {labels[metric]: value for metric, value in entry.metrics.items()},
            "step_s": entry.step_s,
            "findings": entry.problems and [{"severity": one.severity, "kind": one.kind} for one in entry.problems],
            "settings": {name: entry.settings[name] for name in varied if name in entry.settings},
        }
        for entry, headline in zip(entries, headlines, strict=True)
    ]


def describe(runs: Sequence[Listed]) -> Iterator[str]:
    def column(title: str, cell: Callable[[Listed], str]) -> list[str]:
        return [title, *map(cell, runs)]

    metrics = all_keys(run["metrics"] for run in runs)
    has_jobs = any(run["processes"] > 1 for run in runs)
    table = [
        column("RUN", lambda run: run["name"]),
        column("STARTED", lambda run: run["started"][:19]),
        column("OUTCOME", lambda run: run["outcome"]),
        column("PROCESSES", lambda run: str(run["processes"]) if has_jobs else ""),
        column("ITERATIONS", lambda run: _number(run["iterations"])),
        column("FINAL LOSS", lambda run: _number(run["loss"])),
        *([name, *(_number(run["metrics"].get(name)) for run in runs)] for name in metrics[:_MOST_METRICS]),
        column("STEP TIME", lambda run: "" if run["step_s"] is None else duration(run["step_s"])),
        column("FINDINGS", _findings),
        column("SETTINGS", _settings),
        column("COMMAND", lambda run: run["command"]),
    ]
    filled = [cells for cells in table if any(cells[1:])]
    yield from aligned([list(row) for row in zip(*filled, strict=True)])

    if left_out := metrics[_MOST_METRICS:]:
        yield f"--json has more metrics: {listing(map(repr, left_out))}."
    if unchecked := sum(run["findings"] is None and run["outcome"] != "unreadable" for run in runs):
        yield f"Findings were not looked for in {plural(unchecked, 'run')}; --check does that."


def _number(value: Setting | None) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else shorten(str(value), _LONGEST_VALUE)


def _findings(run: Listed) -> str:
    if run["findings"] is None:
        return ""
    return listing((finding["kind"] for finding in run["findings"]), 2) or "none"


def _settings(run: Listed) -> str:
    """The tags, and then the settings that differ between the runs and that no tag states."""
    tags = run["tags"]
    others = [(name, value) for name, value in run["settings"].items() if not same_value(tags.get(name), value)]
    words = [name if value == "" else f"{name}={_number(value)}" for name, value in tags.items()]
    words += [f"{name}={_number(value)}" for name, value in others[:_MOST_SETTINGS]]
    if len(others) > _MOST_SETTINGS:
        words.append("...")
    return " ".join(words)
