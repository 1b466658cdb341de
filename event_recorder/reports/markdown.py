"""One short Markdown file about a run, for a person or an assistant who has the source."""

import os
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence
from event_recorder.checks.source import source_line
from event_recorder.masking import mask_text
from event_recorder.reports import overview
from event_recorder.reports.dot import event_order
from event_recorder.reports.learning import curves_by_title
from event_recorder.reports.trace import ProcessTrace, trace_end
from event_recorder.storage.reader import Reader
from event_recorder.text import aligned, duration, listing, plural, printable, shorten
from event_recorder.trace.wording import handler_name, number
from event_recorder.views.data import data_of
from event_recorder.views.incidents import incidents, next_step, worst_first
from event_recorder.views.losses import objectives
from event_recorder.views.runs import engine_labels, engine_runs
from event_recorder.views.settings import facts
from event_recorder.views.tables import IN_ENGINE, Tables, grouped, main_process
from event_recorder.views.times import CALL_TABLES
from event_recorder.views.workflow import workflow_of

_MOST_BYTES = 39_000
_LONGEST_LINE = 400
#: A curve is given as the means of so many stretches.
_STRETCHES = 10
#: What a path begins with if it leads into a library or a home folder.
_LIBRARY = re.compile(r"""(?<![^\s"(=])[^\s"(=]*[/\\](?:site-packages|dist-packages|python3[\d.]*)[/\\]""")
_HOME = re.compile(r"(?<![\w./])(?:/home/|/Users/|[A-Z]:\\Users\\)[^/\\\s]+")


def render_markdown(recording: Reader) -> str:
    reader = recording.pinned()
    summary, findings = overview.summarise(reader, always_check=True)
    processes = [Evidence(process) for process in reader.each_process()]
    main = main_process(processes)
    shown = overview.sections(summary, findings)
    sections = {
        "Outcome": overview.fact_lines(summary),
        **{title: shown.pop(title) for title in ("Traceback", "Findings")},
        **shown,
        "Incidents": [line for process in processes for line in _incidents(process)],
        "Runs (of a nested engine, the first two)": aligned(list(_runs(main))),
        "Curves": list(_curves(main)),
        "Batches (of the detailed steps, where finite)": aligned(list(_batches(main))),
        "Slowest single calls": aligned([row for process in processes[:4] for row in _slowest_calls(process)]),
        "Handlers, in the order of calling": list(_handlers(main)),
        **dict(_first_steps(main)),
        "The end of the trace": trace_end(reader),
        "Settings and versions": aligned(list(_settings(main))),
    }
    relative = _relative_to_project(main)
    cleaned = {title: [_cleaned(relative(line)) for line in lines] for title, lines in sections.items() if any(lines)}
    commands = _fenced([_cleaned(line) for line in _commands(processes, relative)], _MOST_BYTES)
    template = files(__package__).joinpath("report.md").read_text("utf-8")
    room = _MOST_BYTES
    while True:  # the longest sections give way first
        body = "".join(f"\n## {title}\n\n{_fenced(lines, room)}\n" for title, lines in cleaned.items())
        text = template.format(sections=body, commands=commands)
        if len(text.encode()) <= _MOST_BYTES:
            return text
        room = room * 9 // 10


def _cleaned(line: str) -> str:
    return shorten(mask_text(printable(line.rstrip())), _LONGEST_LINE)


def _fenced(lines: list[str], room: int) -> str:
    """A block that no line can end, without its middle if it has more bytes than there is room for."""
    sizes = np.array([len(line.encode()) + 1 for line in lines])
    if sizes.sum() > room:
        head = int((sizes.cumsum() <= room * 2 / 3).sum())
        tail = int((sizes[::-1].cumsum() <= room / 3).sum())
        lines = [*lines[:head], f"[{plural(len(lines) - head - tail, 'line')} left out]", *lines[len(lines) - tail :]]
    text = "\n".join(lines)
    fence = "`" + max(["``", *re.findall("`+", text)], key=len)
    return f"{fence}text\n{text}\n{fence}"


def _relative_to_project(tables: Tables) -> Callable[[str], str]:
    """The project is the nearest folder above the training script that is marked as one, or else the script's own."""
    script = Path(next((run.location for run in engine_runs(tables) if run.location), ""))
    marks = (".git", "pyproject.toml", "ignite_debug")
    marked = (folder for folder in script.parents if any(os.path.exists(folder / mark) for mark in marks))
    project = next(marked, script.parent) if script.is_absolute() else Path.cwd()
    prefix = re.compile(rf"(?<![\w./]){re.escape(str(project))}[/\\]")
    return lambda text: _HOME.sub("~", _LIBRARY.sub("", prefix.sub("", text)))


def _incidents(process: Evidence) -> Iterator[str]:
    """An evaluator often repeats one in each of its runs, and that is told once."""
    distinct = {(one.run.engine_id, one.at.iteration, str(one)): one for one in reversed(incidents(process))}
    for incident in reversed(distinct.values()):
        place, what, samples, _ = overview.incident_cells(overview.incident_facts(incident, process), most_indices=64)
        yield f"{place}: {what}"
        error = process.first("errors", ["location"], **incident.step)
        location = error.location if error else next(iter(objectives(process, incident.run)), None)
        if location:
            yield f"  {location}  {source_line(process, location) or ''}"
        if samples:
            yield f"  {samples}, as indices of the loader's data set"
    for engine, own in grouped(distinct.values(), "run.engine").items():
        seen = Counter(index for incident in own for index in set(incident.indices or ()))
        most = max(seen.values(), default=0)
        if most > 1:
            shared = listing((str(index) for index, count in seen.items() if count == most), 8)
            yield f"Samples that were in {most} of {engine}'s incidents: {shared}"


def _runs(tables: Tables) -> Iterator[list[str]]:
    for run in engine_runs(tables):
        if run.start is not None and (not run.nested or run.engine_run <= 2):
            sampler = data_of(tables, run).shuffled_by or "no sampler"
            data = f"{run.start.data or 'data'}, shuffled by {sampler}"
            steps = f"iterations {run.first_iteration}-{run.last_iteration}" if run.steps else "no step"
            limits = f"max_epochs {run.start.max_epochs}, epoch_length {(run.end or run.start).epoch_length}"
            label = f"{engine_labels(tables)[run.engine_id]}, run {run.engine_run}"
            yield [label, data, steps, limits, run.outcome, run.location or ""]


def _curves(tables: Tables) -> Iterator[str]:
    yield "Each curve is cut into stretches. `40: 1.5` is a mean of 1.5 over the stretch that ends at iteration 40."
    for title, found in curves_by_title(tables).items():
        for one in found:
            stretches = np.array_split(np.arange(len(one.curve)), min(len(one.curve), _STRETCHES))
            points = (f"{one.curve.iteration[at[-1]]}: {number(one.curve[at].mean(), 3)}" for at in stretches)
            yield from (f"{title}  {one.label}", "  " + ", ".join(points))


def _batches(tables: Tables) -> Iterator[list[str]]:
    """The range of each leaf, over the finite batches that were recorded."""
    is_batch = IN_ENGINE & (pc.field("source") == "batch") & (pc.field("nonfinite") == 0)
    leaves = tables.groups("tensors", ["engine", "path", "dtype"], ["min", "max", "mean"], is_batch)
    for (engine, path, dtype), batches in leaves.items():
        values = f"values {number(batches.min.min())} .. {number(batches.max.max())}"
        means = f"batch means {number(batches.mean.min(), 3)} .. {number(batches.mean.max(), 3)}"
        yield [engine, f"batch.{path}".rstrip("."), dtype, values, means, plural(len(batches.mean), "batch")]


def _slowest_calls(tables: Tables) -> Iterator[list[str]]:
    """The calls that took far longer than others of their kind."""
    for what, table in CALL_TABLES.items():
        by = ["engine", "handler", "location"] if what == "handler" else ["engine"]
        chosen = IN_ENGINE & (pc.field("status") == "ran")
        for names, calls in tables.groups(table, by, ["iteration", "duration_ns"], chosen).items():
            seconds = calls.duration_ns / 1e9
            usual = float(np.median(seconds))
            slow = np.flatnonzero(seconds > max(10 * usual, 0.1))
            if len(slow):
                worst = np.sort(slow[np.argsort(-seconds[slow])][:6])
                listed = ", ".join(f"{duration(seconds[at])} at iteration {calls.iteration[at]}" for at in worst)
                kind = f"rank {tables.manifest.global_rank}, {' '.join(filter(None, names))}, {what}"
                yield [kind, f"median {duration(usual)}", f"{len(slow):,} far slower: {listed}"]


def _handlers(tables: Tables) -> Iterator[str]:
    workflow = workflow_of(tables)
    for engine, nodes in grouped(workflow.nodes, "engine").items():
        yield workflow.engines[engine]
        rows = []
        for node in sorted(nodes, key=lambda node: event_order(node.event)):
            calls = "" if node.calls is None else plural(node.calls, "call")
            rows.append([f"  {node.event}", handler_name(node.name), node.filter or "", calls, node.location or ""])
        yield from aligned(rows)


def _first_steps(tables: Tables) -> Iterator[tuple[str, list[str]]]:
    reader = tables.reader
    yield "The trace before any step", list(ProcessTrace(reader).new_lines(reader, most_steps=0))
    firsts = sorted(row.seq for row in tables.totals("steps", ["engine_id"], seq=("seq", "min")))
    for ordinal, seq in zip(("first", "second", "third"), firsts, strict=False):
        lines = ProcessTrace(reader, seq=seq).new_lines(reader, most_steps=1)
        yield f"The first step of the {ordinal} engine", list(lines)


def _settings(tables: Tables) -> Iterator[list[str]]:
    known: list[tuple[str, Mapping[str, object]]] = [("tags", tables.manifest.tags)]
    known += [(f"{one.kind} {one.name}", own) for one, own in facts(tables).items() if one.name != "source"]
    for title, values in [*known, ("versions", tables.manifest.versions)]:
        text = ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
        for position, line in enumerate(textwrap.wrap(text, 110)):
            yield ["" if position else title, line]


def _commands(processes: list[Evidence], relative: Callable[[str], str]) -> Iterator[str]:
    folder = processes[0].reader.folder.path
    run = shlex.quote(relative(str(folder.absolute())))
    yield f"event-recorder show {run} --json  # this summary, with nothing left out"
    yield f"event-recorder trace {run} --last 5  # or --iterations 50-52"
    yield f"event-recorder diff {run} GOOD_RUN  # where it first parts from a good run"
    for process in processes:
        for worst in worst_first(incidents(process))[:1]:
            yield relative(next_step(process, worst).splitlines()[-1]) + "  # to find the sample behind an incident"
            return
