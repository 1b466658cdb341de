"""A run at a glance: what `show`, `list`, the report and a recording's repr say."""

import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pandas as pd

from event_recorder.analysis.checkpoints import kept_checkpoints
from event_recorder.analysis.curves import frozen_parameters
from event_recorder.analysis.handlers import handler_times
from event_recorder.analysis.reduce import totals
from event_recorder.analysis.results import outcome_of
from event_recorder.analysis.timing import PARTS, time_breakdown
from event_recorder.checks import Findings, run_checks
from event_recorder.reports.learning import learning, learning_rows
from event_recorder.schema import TABLES
from event_recorder.storage.reader import Reader
from event_recorder.text import aligned, duration, listing, plural, printable, short_location, shorten
from event_recorder.trace.wording import handler_name, keep_end, number, parameter_labels, qualified
from event_recorder.views.where import lines_of, where

#: `show` is meant to answer at once, so beyond this many rows it leaves the diagnosis to `check`.
MOST_ROWS_CHECKED = 2_000_000
_ALTERATIONS = {
    "fake_data": "the data was fake: the first batch over and over (IGNITE_DEV_DEBUG_FAKE_DATA)",
    "skip": "handlers were skipped: {} (IGNITE_DEV_DEBUG_SKIP)",
    "stop_after": "it was told to stop after {} (IGNITE_DEV_DEBUG_STOP_AFTER)",
}
_MOST_CHECKPOINTS = 10
_MOST_WARNINGS = 8
_NOT_CHECKED = "Not looked for in so long a run; use event-recorder check."
Summary = dict[str, Any]


def records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return found


def headline(reader: Reader, outcome: str | None = None) -> Summary:
    """What can be told from the manifests and the small tables."""
    processes = reader.processes()
    manifest = min(reader.manifests, key=lambda each: (each.global_rank, each.started_ns))
    return {
        "path": str(reader.folder.path),
        "command": shlex.join(map(str, manifest.command)),
        "started": datetime.fromtimestamp(manifest.started_ns // 10**9).astimezone().isoformat(" "),
        "attempt": manifest.attempt,
        "processes": len(processes),
        "outcome": outcome or outcome_of(reader),
        "altered": [
            text.format(value) for name, text in _ALTERATIONS.items() if (value := manifest.settings.get(name))
        ],
    }


def engines(reader: Reader) -> list[dict[str, Any]]:
    epochs = totals(reader, "steps", ["engine_id", "engine", "engine_run", "epoch"], {"iterations": ("epoch", "count")})
    by_engine = epochs.groupby(["engine_id", "engine"])
    rows = by_engine.agg(runs=("engine_run", "nunique"), epochs=("epoch", "size"), iterations=("iterations", "sum"))
    return records(rows.groupby("engine").sum().sort_values("iterations", ascending=False).reset_index())


def _gradients(reader: Reader) -> Summary | None:
    rows = totals(
        reader,
        "grad_stats",
        ["optimizer_id", "model", "parameter"],
        {
            "seq": ("seq", "min"),
            "steps": ("has_grad", "count"),
            "received": ("has_grad", "sum"),
            "nonfinite": ("nonfinite", "sum"),
            "peak": ("norm", "max"),
        },
    )
    if rows.empty:
        return None
    rows = rows.fillna({"model": ""}).sort_values("seq")
    names, frozen = list(zip(rows.model, rows.parameter, strict=True)), frozen_parameters(reader)
    if rows.model.nunique() > 1:
        rows["parameter"] = [qualified(model, name) for model, name in names]
    trainable = rows[[name not in frozen for name in names]]
    return {
        "parameters": len(rows),
        "trainable": len(trainable),
        "frozen": len(frozen),
        "steps": int(rows.groupby("optimizer_id").steps.max().sum()),
        "without_gradient": trainable.parameter[trainable.received == 0].tolist(),
        "nonfinite": rows.parameter[rows.nonfinite.fillna(0) > 0].tolist(),
        "largest": records(rows.dropna(subset="peak").nlargest(3, "peak")[["parameter", "peak"]]),
    }


def _slowest_handlers(reader: Reader) -> list[dict[str, Any]]:
    times = handler_times(reader)
    columns = ["handler", "engine", "event", "calls", "total_s", "self_s", "location"]
    return records(times[times.calls > 0].head(5)[columns])


def _warnings(reader: Reader) -> list[dict[str, Any]]:
    """Those of all ranks, once each."""
    rows = reader.table("warnings", ["category", "message", "location", "user_location", "engine", "iteration"])
    return records(rows.drop_duplicates(["category", "message", "location"]))


def main_process(reader: Reader) -> Reader:
    """The first that took a step."""
    processes = reader.each_process()
    return next((process for process in processes if process.row_count("steps")), processes[0])


def summarise(recording: Reader, *, always_check: bool = False) -> tuple[Summary, Findings | None]:
    """Curves, times and gradients are the first process's."""
    reader = recording.pinned()
    main = main_process(reader)
    rows = {name: reader.row_count(name) for name in TABLES}
    findings = run_checks(reader) if always_check or sum(rows.values()) <= MOST_ROWS_CHECKED else None
    errors = reader.table("errors", ["global_rank", "engine", "iteration", "type", "message", "location", "swallowed"])
    seconds = time_breakdown(main)[[*PARTS, "other_s", "wall_s"]].sum()
    summary = {
        **headline(reader),
        **learning(main),
        "channels": sorted(reader.channels),
        "rows": rows,
        "engines": engines(main),
        "unfinished": list(lines_of([rank for rank in where(reader) if rank.state != "ended" or rank.inside])),
        "errors": records(errors.tail(3)),
        "time": {name: float(total) for name, total in seconds.items()},
        "handlers": _slowest_handlers(main),
        "gradients": _gradients(main),
        "checkpoints": records(kept_checkpoints(reader)),
        "warnings": _warnings(reader),
        "blind_spots": records(main.table("blind_spots", ["engine", "what", "reason"]).drop_duplicates()),
        "findings": None if findings is None else [finding.to_dict() for finding in findings],
    }
    return {**summary, "gaps": reader.gaps()}, findings


def _engine_lines(found: list[dict[str, Any]]) -> list[str]:
    counts = (("runs", "run"), ("epochs", "epoch"), ("iterations", "iteration"))
    return aligned([[row["engine"], *(plural(row[key], noun) for key, noun in counts)] for row in found])


def brief(recording: Reader) -> Iterator[str]:
    reader = recording.pinned()
    head = headline(reader)
    yield printable(f"Recording {head['path']}: {head['outcome']}, {plural(head['processes'], 'process')}")
    yield from (f"  {line}" for line in (*_engine_lines(engines(reader.each_process()[0])), *reader.gaps()))
    yield "  Tables: " + ", ".join(f"{name} ({count:,})" for name in TABLES if (count := reader.row_count(name)))


def describe(summary: Summary, findings: Findings | None) -> Iterator[str]:
    """The text of `show`."""
    attempt = f", attempt {summary['attempt']}" if summary["attempt"] else ""
    facts = [
        ["Run", summary["path"]],
        ["Command", command_text(summary["command"])],
        ["Started", f"{summary['started']}, {plural(summary['processes'], 'process')}{attempt}"],
        ["Outcome", summary["outcome"]],
        *(["Where", line] for line in summary["unfinished"]),
        *(["Error", _error_text(error)] for error in summary["errors"]),
        *(["Altered", f"this run was altered: {text}"] for text in summary["altered"]),
        *(["Missing", gap] for gap in summary["gaps"]),
    ]
    yield from aligned(facts)
    sections = {
        "Learning": aligned(learning_rows(summary)),
        "Checkpoints kept": _checkpoint_lines(summary["checkpoints"]),
        "Engines": _engine_lines(summary["engines"]),
        f"Time ({duration(summary['time']['wall_s'])})": _time_lines(summary["time"]),
        "Slowest handlers": _handler_lines(summary["handlers"]),
        "Gradients": [printable(line) for line in gradient_lines(summary["gradients"])],
        "Python warnings": list(_warning_lines(summary["warnings"])),
        "Not seen": aligned([[spot["engine"] or "", spot["what"], spot["reason"]] for spot in summary["blind_spots"]]),
        "Findings": [_NOT_CHECKED] if findings is None else repr(findings).split("\n"),
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", title)
            yield from (f"  {line}".rstrip() for line in lines)


def _checkpoint_lines(checkpoints: list[dict[str, Any]]) -> list[str]:
    """The latest few, under their folders."""
    shown = checkpoints[-_MOST_CHECKPOINTS:]
    lines = (
        [f"{len(checkpoints) - len(shown):,} earlier ones, which --json lists"] if len(checkpoints) > len(shown) else []
    )
    for folder in dict.fromkeys(row["folder"] for row in shown):
        table = aligned([checkpoint_cells(row) for row in shown if row["folder"] == folder])
        lines += [printable(f"in {folder}"), *(f"  {line}" for line in table)] if folder else table
    return lines


def checkpoint_cells(row: dict[str, Any]) -> list[str]:
    when = "outside any run" if row["iteration"] is None else f"epoch {row['epoch']}, iteration {row['iteration']}"
    score = "" if row["score"] is None else f"{row['score_name'] or 'score'} {number(row['score'])}"
    return [row["file"], when, score, shorten(f"holds {row['holds']}", 80) if row["holds"] else ""]


def command_text(command: str) -> str:
    return "a notebook" if "ipykernel_launcher" in command else command


def _time_lines(seconds: dict[str, float]) -> list[str]:
    wall = seconds["wall_s"]
    parts = [*PARTS, "other_s"] if wall else []
    rows = [[part.removesuffix("_s"), duration(seconds[part]), f"{seconds[part] / wall:.0%}"] for part in parts]
    return aligned(rows, right=(1, 2))


def _handler_lines(handlers: list[dict[str, Any]]) -> list[str]:
    rows = []
    for row in handlers:
        cost = duration(row["total_s"]), plural(row["calls"], "call")
        place = f"{row['engine']} {row['event']}", short_location(row["location"] or "")
        rows.append([handler_name(row["handler"]), *cost, *place])
    return aligned(rows, right=(1, 2))


def _warning_lines(warnings: list[dict[str, Any]]) -> Iterator[str]:
    for warning in warnings[:_MOST_WARNINGS]:
        yield printable(f"{warning['category']}  ({warning_place(warning)})")
        yield printable("  " + shorten(" ".join(warning["message"].split()), 300))
    if left_out := len(warnings[_MOST_WARNINGS:]):
        yield f"and {left_out} more, which --json and the report list"


def warning_place(warning: dict[str, Any]) -> str:
    """The user's line, as Python's own is often deep in a library."""
    place = short_location(warning["user_location"] or warning["location"] or "?")
    return f"{place}, {warning['engine']}, iteration {warning['iteration']}" if warning["engine"] else place


def _error_text(error: dict[str, Any]) -> str:
    where = f"{error['engine']}, iteration {error['iteration']}, {error['location']}"
    return f"{error['type']}: {shorten(error['message'], 200)} ({where}{', swallowed' if error['swallowed'] else ''})"


def gradient_lines(gradients: Summary | None) -> Iterator[str]:
    if gradients is None:
        return
    counts = f"{plural(gradients['trainable'], 'parameter')} over {plural(gradients['steps'], 'step')}"
    finite = f"non-finite in {_names(gradients['nonfinite'])}" if gradients["nonfinite"] else "all finite"
    frozen = f"; {gradients['frozen']:,} more are frozen" if gradients["frozen"] else ""
    yield f"{counts}, {finite}{frozen}"
    if largest := [f"{keep_end(row['parameter'])} {number(row['peak'], 3)}" for row in gradients["largest"]]:
        yield "largest norms: " + ", ".join(largest)
    if gradients["without_gradient"]:
        yield f"never had a gradient: {_names(gradients['without_gradient'])}"


def _names(parameters: list[str]) -> str:
    return listing(parameter_labels([(None, name) for name in parameters], with_model=False))
