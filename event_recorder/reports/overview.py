"""A run at a glance: what `show`, `list`, the report and a recording's repr say."""

import math
import re
import shlex
from collections.abc import Iterator
from copy import copy
from dataclasses import asdict
from datetime import datetime
from typing import Any

import pandas as pd

from event_recorder.analysis.checkpoints import kept_checkpoints
from event_recorder.checks import Findings, run_checks
from event_recorder.checks.findings import NOT_CHECKED
from event_recorder.reports.learning import learning, learning_rows
from event_recorder.schema import MAIN_TABLES, TABLES
from event_recorder.storage.reader import Reader
from event_recorder.text import aligned, duration, listing, plural, printable, short_location, shorten, wrap
from event_recorder.trace.wording import handler_name, keep_end, number, parameter_labels, qualified
from event_recorder.views.gradients import clipped_norms, frozen_parameters, gradient_totals
from event_recorder.views.incidents import Incident, incidents
from event_recorder.views.outcome import errors, outcome
from event_recorder.views.progress import Progress, progress
from event_recorder.views.runs import blind_spots
from event_recorder.views.series import course
from event_recorder.views.tables import IN_ENGINE, RUN, Row, Tables, each_process, grouped, main_process
from event_recorder.views.times import PARTS, device_time, epoch_times, handler_costs
from event_recorder.views.where import lines_of, where

#: `show` is meant to answer at once, so beyond this many rows it leaves the diagnosis to `check`.
MOST_ROWS_CHECKED = 2_000_000
_ALTERATIONS = {
    "fake_data": "the data was fake: the first batch over and over (IGNITE_DEV_DEBUG_FAKE_DATA)",
    "skip": "handlers were skipped: {} (IGNITE_DEV_DEBUG_SKIP)",
    "stop_after": "it was told to stop after {} (IGNITE_DEV_DEBUG_STOP_AFTER)",
}
_LIMITS = {
    "device": "The GPU is the limit: the host waits for it.",
    "host": "The host is the limit: the GPU keeps up with it.",
}
_MOST_CHECKPOINTS = 10
_MOST_WARNINGS = 8
_MOST_ERRORS = 3
_MOST_INCIDENTS = 6
_FATES = {"swallowed": "; a handler swallowed it", "caught": "; the program caught it"}
#: A frame of this package in a traceback, with the source lines under it.
_OWN_FRAME = re.compile(r'^  File "(?:.*[/\\]event_recorder[/\\]|<event_recorder ).*\n(?:    .*\n)*', re.MULTILINE)
_TOO_LONG = "Not looked for in so long a run; use event-recorder check."
Summary = dict[str, Any]


def records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return found


def headline(reader: Reader) -> Summary:
    """What can be told from the manifests."""
    manifest = min(reader.manifests, key=lambda each: (each.global_rank, each.started_ns))
    return {
        "path": str(reader.folder.path),
        "command": shlex.join(map(str, manifest.command)),
        "started": datetime.fromtimestamp(manifest.started_ns // 10**9).astimezone().isoformat(" "),
        "attempt": manifest.attempt,
        "processes": len(reader.manifests),
        "altered": [
            text.format(value) for name, text in _ALTERATIONS.items() if (value := manifest.settings.get(name))
        ],
    }


def _engines(tables: Tables) -> list[Summary]:
    epochs = tables.totals("steps", ["engine", *RUN, "epoch"], IN_ENGINE, steps=("seq", "count"))
    found = [
        {
            "engine": engine,
            "runs": len(grouped(own, *RUN)),
            "epochs": len(own),
            "iterations": sum(row.steps for row in own),
        }
        for engine, own in grouped(epochs, "engine").items()
    ]
    return sorted(found, key=lambda row: -row["iterations"])


def _gradients(tables: Tables) -> Summary | None:
    rows = gradient_totals(tables)
    if not rows:
        return None
    has_several_models = len({row.model for row in rows}) > 1

    def name(row: Row) -> str:
        return qualified(row.model if has_several_models else None, row.parameter)

    frozen = frozen_parameters(tables)
    trainable = [row for row in rows if row.key not in frozen]
    measured = [row for row in rows if row.peak is not None and not math.isnan(row.peak)]
    clipped = clipped_norms(tables)
    return {
        "parameters": _count_parameters(rows),
        "trainable": _count_parameters(trainable),
        "frozen": len(frozen),
        "steps": sum(max(row.steps for row in own) for own in grouped(rows, "optimizer_id").values()),
        "without_gradient": [name(row) for row in trainable if not row.received],
        "nonfinite": [name(row) for row in rows if row.nonfinite],
        "clipped": len(clipped),
        "peak_before_clipping": float(clipped.max()) if len(clipped) else None,
        "largest": [
            {"parameter": name(row), "peak": row.peak} for row in sorted(measured, key=lambda row: -row.peak)[:3]
        ],
    }


def _count_parameters(rows: list[Row]) -> int:
    """Two optimizers may hold the same one. Outside a model, a name is only a position in its optimizer."""
    return len({(row.model or row.optimizer_id, row.parameter) for row in rows})


def _errors(processes: list[Tables]) -> list[Summary]:
    """The first failures, as those of other ranks follow from them. If there is none, the latest exceptions."""
    rows = sorted((error for tables in processes for error in errors(tables)), key=lambda error: error.timestamp)
    chosen = [error for error in rows if error.fate == "failure"][:_MOST_ERRORS] or rows[-_MOST_ERRORS:]
    columns = ["global_rank", "engine", "iteration", "type", "message", "location", "swallowed", "fate", "traceback"]
    return [{name: getattr(error, name) for name in columns} for error in chosen]


def incident_facts(incident: Incident, tables: Tables) -> Summary:
    return {
        **{name: getattr(incident.at, name) for name in ("engine", "epoch", "iteration", "value", "usual")},
        "rank": tables.manifest.global_rank if tables.manifest.world_size > 1 else None,
        "run": course(tables).label(incident.run) or None,
        "kind": incident.kind,
        "size": incident.size,
        "text": str(incident),
        "indices": incident.indices,
        "saved": incident.saved and str(incident.saved.path),
    }


def seconds_by_part(tables: Tables) -> dict[str, float]:
    return {part: float(epoch_times(tables, None)[part].sum()) for part in (*PARTS, "other_s", "wall_s")}


def _warnings(reader: Reader) -> list[dict[str, Any]]:
    """Those of all ranks, once each."""
    rows = reader.table("warnings", ["category", "message", "location", "user_location", "engine", "iteration"])
    return records(rows.drop_duplicates(["category", "message", "location"]))


def summarise(recording: Reader, *, always_check: bool = False) -> tuple[Summary, Findings | None]:
    """All that `show` and the report say, as plain values. Curves, times and gradients are the main process's."""
    reader = recording.pinned()
    processes = each_process(reader)
    main = main_process(processes)
    rows = {name: reader.row_count(name) for name in TABLES}
    findings = run_checks(reader) if always_check or sum(rows.values()) <= MOST_ROWS_CHECKED else None
    device = device_time(main)
    under_way = progress(main) if main.process.state == "alive" else None
    summary = {
        **headline(reader),
        "outcome": outcome(processes),
        "progress": under_way and asdict(under_way),
        **learning(main),
        "channels": sorted(reader.channels),
        "rows": rows,
        "engines": _engines(main),
        "unfinished": list(lines_of([rank for rank in where(reader) if rank.state != "ended" or rank.inside])),
        "errors": _errors(processes),
        "incidents": [incident_facts(one, tables) for tables in processes for one in incidents(tables)],
        "time": seconds_by_part(main),
        "device": device and vars(device),
        "handlers": [vars(cost) for cost in handler_costs(main).values() if cost.calls][:5],
        "gradients": _gradients(main),
        "checkpoints": records(kept_checkpoints(reader)),
        "warnings": _warnings(reader),
        "blind_spots": [vars(spot) for spot in blind_spots(main)],
        "findings": None if findings is None else [finding.to_dict() for finding in findings],
    }
    return {**summary, "gaps": reader.gaps()}, findings


def _engine_lines(found: list[dict[str, Any]]) -> list[str]:
    counts = (("runs", "run"), ("epochs", "epoch"), ("iterations", "iteration"))
    return aligned([[row["engine"], *(plural(row[key], noun) for key, noun in counts)] for row in found])


def brief(recording: Reader) -> Iterator[str]:
    reader = recording.pinned()
    processes = each_process(reader, keeps=False)
    yield printable(f"Recording {reader.folder.path}: {outcome(processes)}, {plural(len(processes), 'process')}")
    yield from (f"  {line}" for line in (*_engine_lines(_engines(main_process(processes))), *reader.gaps()))
    counts = {name: reader.row_count(name) for name in MAIN_TABLES}
    yield "  Main tables: " + ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)


def describe(summary: Summary, findings: Findings | None) -> Iterator[str]:
    """The text of `show`."""
    yield from fact_lines(summary)
    yield from titled(sections(summary, findings))


def titled(parts: dict[str, list[str]]) -> Iterator[str]:
    """The sections that have something to say, each indented under its title."""
    for title, lines in parts.items():
        if any(line.strip() for line in lines):
            yield from ("", title)
            yield from (printable(f"  {line}".rstrip()) for line in lines)


def fact_lines(summary: Summary) -> list[str]:
    started = f"{summary['started']}, {plural(summary['processes'], 'process')}"
    if summary["attempt"]:
        started += f", attempt {summary['attempt']}"
    facts = [
        ["Run", summary["path"]],
        ["Command", command_text(summary["command"])],
        ["Started", started],
        ["Outcome", summary["outcome"]],
        *(["Progress", str(Progress(**facts))] for facts in [summary["progress"]] if facts),
        *(["Where", line] for line in summary["unfinished"]),
        *(["Error", error_text(error)] for error in summary["errors"]),
        *(["Altered", f"this run was altered: {text}"] for text in summary["altered"]),
    ]
    return aligned(facts)


def sections(summary: Summary, findings: Findings | None) -> dict[str, list[str]]:
    """The lines of `show` by their titles, which the Markdown report has too."""
    verdict = _TOO_LONG
    unseen = [*summary["gaps"], *(f"{spot['what']}: {spot['reason']}" for spot in summary["blind_spots"])]
    if findings is not None:  # the checks know of all that and more
        seen = copy(findings)
        seen[:] = [finding for finding in findings if finding.kind != NOT_CHECKED]
        verdict = repr(seen)
        unseen = [f"{note.subject}: {note.message} {note.hint}" for note in findings if note.kind == NOT_CHECKED]
    return {
        "Traceback": traceback_lines(summary["errors"]),
        "Incidents": _incident_lines(summary["incidents"]),
        "Learning": aligned(learning_rows(summary)),
        "Checkpoints kept": _checkpoint_lines(summary["checkpoints"]),
        "Engines": _engine_lines(summary["engines"]),
        f"Time ({duration(summary['time']['wall_s'])})": aligned(time_rows(summary["time"]), right=(1, 2)),
        "On the GPU": device_lines(summary["device"]),
        "Slowest handlers": _handler_lines(summary["handlers"]),
        "Gradients": list(gradient_lines(summary["gradients"])),
        "Python warnings": list(_warning_lines(summary["warnings"])),
        "Not seen": [line for text in dict.fromkeys(unseen) for line in wrap(text)],
        "Findings": verdict.split("\n"),
    }


def _incident_lines(found: list[Summary]) -> list[str]:
    """The worst few, in the order in which they came."""
    worst = sorted(found, key=lambda row: -row["size"])[:_MOST_INCIDENTS]
    lines = aligned([incident_cells(row) for row in found if row in worst])
    if milder := len(found) - len(worst):
        lines.append(f"and {milder} milder, which --json and the report list")
    return lines


def incident_cells(row: Summary, most_indices: int = 4) -> list[str]:
    rank = "" if row["rank"] is None else f" on rank {row['rank']}"
    samples = f"samples {listing(map(str, row['indices']), most_indices)}" if row["indices"] else ""
    saved = "saved" if row["saved"] else ""
    place = [f"{row['engine']}{rank}", row["run"], f"iteration {row['iteration']}"]
    return [", ".join(filter(None, place)), row["text"], samples, saved]


def _checkpoint_lines(checkpoints: list[dict[str, Any]]) -> list[str]:
    """The latest few, under their folders."""
    shown = checkpoints[-_MOST_CHECKPOINTS:]
    lines = []
    if earlier := len(checkpoints) - len(shown):
        lines.append(f"{earlier:,} earlier ones, which --json lists")
    for folder in dict.fromkeys(row["folder"] for row in shown):
        table = aligned([checkpoint_cells(row) for row in shown if row["folder"] == folder])
        lines += [f"in {folder}", *(f"  {line}" for line in table)] if folder else table
    return lines


def checkpoint_cells(row: dict[str, Any]) -> list[str]:
    when = "outside any run" if row["iteration"] is None else f"epoch {row['epoch']}, iteration {row['iteration']}"
    score = "" if row["score"] is None else f"{row['score_name'] or 'score'} {number(row['score'])}"
    return [row["file"], when, score, shorten(f"holds {row['holds']}", 80) if row["holds"] else ""]


def command_text(command: str) -> str:
    return "a notebook" if "ipykernel_launcher" in command else command


def time_rows(seconds: dict[str, float]) -> list[list[str]]:
    wall = seconds["wall_s"]
    parts = [*PARTS, "other_s"] if wall else []
    return [[part.removesuffix("_s"), duration(seconds[part]), f"{seconds[part] / wall:.0%}"] for part in parts]


def device_lines(device: Summary | None) -> list[str]:
    if device is None:
        return []
    parts = f"{duration(device['backward_s'])} in backward and {duration(device['optimizer_s'])} in the optimizer"
    return [
        f"The steps took {duration(device['step_s'])}, with {parts}.",
        f"It sat idle for {duration(device['idle_s'])} between steps. {_LIMITS[device['limit']]}",
    ]


def _handler_lines(handlers: list[dict[str, Any]]) -> list[str]:
    rows = []
    for row in handlers:
        cost = duration(row["total_s"]), f"in {plural(row['calls'], 'call')}"
        place = f"{row['engine']} {row['event']}", short_location(row["location"] or "")
        rows.append([handler_name(row["handler"]), *cost, *place])
    return aligned(rows, right=(1,))


def _warning_lines(warnings: list[dict[str, Any]]) -> Iterator[str]:
    for warning in warnings[:_MOST_WARNINGS]:
        yield f"{warning['category']}  ({warning_place(warning)})"
        yield "  " + shorten(" ".join(warning["message"].split()), 300)
    if left_out := len(warnings[_MOST_WARNINGS:]):
        yield f"and {left_out} more, which --json and the report list"


def warning_place(warning: dict[str, Any]) -> str:
    """The user's line, as Python's own is often deep in a library."""
    place = short_location(warning["user_location"] or warning["location"] or "?")
    return f"{place}, {warning['engine']}, iteration {warning['iteration']}" if warning["engine"] else place


def error_text(error: Summary) -> str:
    place = [f"{error['engine']}, iteration {error['iteration']}" if error["engine"] else "outside any engine"]
    if error["location"]:
        place.append(error["location"])
    return f"{error['type']}: {shorten(error['message'], 200)} ({', '.join(place)}{_FATES.get(error['fate'], '')})"


def traceback_lines(found: list[Summary]) -> list[str]:
    """The traceback of the first failure, as it would have been without the recorder."""
    text = next((error["traceback"] for error in found if error["fate"] == "failure"), None) or ""
    return _OWN_FRAME.sub("", text).removeprefix("Traceback (most recent call last):\n").splitlines()


def gradient_lines(gradients: Summary | None) -> Iterator[str]:
    if gradients is None:
        return
    counts = f"{plural(gradients['trainable'], 'parameter')} over {plural(gradients['steps'], 'step')}"
    finite = f"non-finite in {_names(gradients['nonfinite'])}" if gradients["nonfinite"] else "all finite"
    frozen = f"; {gradients['frozen']:,} more are frozen" if gradients["frozen"] else ""
    yield f"{counts}, {finite}{frozen}"
    if largest := [f"{keep_end(row['parameter'])} {number(row['peak'], 3)}" for row in gradients["largest"]]:
        yield "largest norms: " + ", ".join(largest)
    if gradients["clipped"]:
        peak = number(gradients["peak_before_clipping"], 3)
        yield f"{plural(gradients['clipped'], 'step')} clipped, from norms up to {peak}; curves show the clipped norms"
    if gradients["without_gradient"]:
        yield f"never had a gradient: {_names(gradients['without_gradient'])}"


def _names(parameters: list[str]) -> str:
    return listing(parameter_labels([(None, name) for name in parameters], with_model=False))
