"""What each command calls and prints."""

import io
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from event_recorder.checks import explain
from event_recorder.cli.output import print_result, with_progress
from event_recorder.cli.parser import RUNS_CHECKED_BY_LIST
from event_recorder.cli.replay import run_replay as run_replay
from event_recorder.cli.verdict import Gate
from event_recorder.cli.watch import watch
from event_recorder.compare.sweep import Entry, entry_of
from event_recorder.errors import RecorderError, RecordingError, SettingError
from event_recorder.recording import Recording, load
from event_recorder.reports import overview, runs
from event_recorder.reports.dot import graph_of
from event_recorder.reports.perfetto import write_chrome_trace
from event_recorder.reports.trace import chosen_handlers, trace
from event_recorder.selection import Ranges
from event_recorder.settings import parse_directory
from event_recorder.storage.folder import replacing
from event_recorder.storage.read.tail import Tail
from event_recorder.storage.reader import list_runs
from event_recorder.storage.write.compact import compact
from event_recorder.text import plural, printable
from event_recorder.views import where as whereabouts
from event_recorder.views.progress import progress
from event_recorder.views.tables import Tables

T = TypeVar("T")

#: How long a command runs before it shows a progress bar.
_PATIENCE_S = 1.0
_MOST_STEPS_CHECKED_BY_LIST = 20_000


def _open(args: Namespace, path: str | Path | None, *, with_bar: bool = True) -> Recording:
    recording = load(path, attempt=args.attempt)
    began = time.monotonic()

    def bar(parts: Sequence[T], table: str) -> Iterable[T]:
        return with_progress(parts, table, "part", delay=max(0.05, _PATIENCE_S - (time.monotonic() - began)))

    if with_bar and sys.stderr.isatty():
        recording.progress = bar
    return recording


def _output(args: Namespace) -> Path:
    path = parse_directory(args.output)
    if path.is_dir():
        raise SettingError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise SettingError(f"cannot write {path}: its folder does not exist")
    return path


def run_show(args: Namespace) -> None:
    summary, findings = overview.summarise(_open(args, args.path))
    print_result(args, summary, overview.describe(summary, findings))


def run_list(args: Namespace) -> None:
    paths = list_runs(args.path or None)
    newest = set(paths[:RUNS_CHECKED_BY_LIST])

    def read(path: Path) -> tuple[Entry, overview.Summary]:
        recording = Recording(path)
        check = args.check
        if check is None:
            check = path in newest and _is_short(recording)
        entry = entry_of(recording, path.name, check=check)
        if entry.error is None:
            return entry, overview.headline(recording)
        return entry, {"path": str(path), "started": "", "processes": 0, "command": str(entry.error)}

    entries, headlines = zip(*map(read, with_progress(paths, "reading", "run", delay=_PATIENCE_S)), strict=True)
    errors = [entry.error for entry in entries if entry.error is not None]
    if len(errors) == len(entries):
        raise errors[0]
    listed = runs.as_records(entries, headlines)
    print_result(args, listed, runs.describe(listed))


def _is_short(recording: Recording) -> bool:
    try:
        return recording.row_count("steps") <= _MOST_STEPS_CHECKED_BY_LIST
    except (RecordingError, OSError):  # its entry will say why
        return False


def run_check(args: Namespace) -> int:
    if args.explain is not None:
        text = explain(args.explain)
        print_result(args, {"kind": text.partition("\n")[0], "text": text}, [text])
        return 0
    gate = Gate(args)
    recording = _open(args, args.path)
    findings = gate.check(recording)
    print_result(args, [finding.to_dict() for finding in findings], gate.describe(recording, findings))
    return int(bool(findings.failures))


def run_trace(args: Namespace) -> None:
    only = chosen_handlers(args.engine, args.event, args.handler, args.iterations)
    if args.follow and args.json:
        raise SettingError("--json gives one list, so it cannot go with --follow")
    reader = _open(args, args.path, with_bar=False)
    lines = trace(reader, fold=not args.all, only=only, last=args.last, follow=args.follow)
    if args.follow and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    print_result(args, list(lines) if args.json else None, lines)


def run_watch(args: Namespace) -> None:
    watch(_open(args, args.path, with_bar=False))


def run_where(args: Namespace) -> None:
    reader = _open(args, args.path, with_bar=False)
    ranks = whereabouts.where(reader)
    lines = list(whereabouts.describe(ranks))
    if living := next((rank.process for rank in ranks if rank.state == "alive"), None):
        latest = Tail().look(reader.pinned(lambda manifest: manifest.process == living))
        lines.append(f"Progress: {progress(Tables(latest)) or 'no run has begun'}")
    print_result(args, [asdict(rank) for rank in ranks], map(printable, lines))


def run_diff(args: Namespace) -> int:
    a, b = args.a, args.b or args.a
    if args.b is None and args.ranks is None:
        paths = list_runs(args.a or None)
        if len(paths) < 2:
            raise RecorderError(f"{paths[0]} is only one run; give a second, or --ranks")
        b, a = paths[:2]
    options = {"rtol": args.rtol, "atol": args.atol, "ranks": args.ranks and tuple(args.ranks), "ignore": args.ignore}
    first, second = _open(args, a), _open(args, b)
    difference = first.diff(second, **options)
    heading = [printable(f"A: {first.path}"), printable(f"B: {second.path}")]
    print_result(args, difference.to_dict(), [*heading, str(difference)])
    return int(not difference.identical)


def run_graph(args: Namespace) -> None:
    graph = graph_of(_open(args, args.path))
    if args.output is None:
        print_result(args, {"dot": graph.to_dot()}, [graph.to_dot()])
    else:
        graph.save(path := _output(args))
        _wrote(args, path)


def run_report(args: Namespace) -> None:
    _open(args, args.path).report(path := _output(args))
    _wrote(args, path)


def run_export(args: Namespace) -> None:
    recording = _open(args, args.path)
    path = _output(args)
    iterations = Ranges.parse(args.iterations) if args.iterations else None
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        write_chrome_trace(recording, file, iterations)
    _wrote(args, path)


def _wrote(args: Namespace, path: Path) -> None:
    print_result(args, {"path": str(path)}, [printable(f"Wrote {path}")])


def run_compact(args: Namespace) -> None:
    done = compact(Recording(list_runs(args.path or None)[0]).folder)

    def lines() -> Iterator[str]:
        yield f"Turned {plural(done.journals, 'journal')} with {plural(done.rows, 'row')} into Parquet."
        if done.live_processes:
            yield f"Left {plural(len(done.live_processes), 'live process')} alone."
        if kept := len(done.copied_processes):
            yield f"Kept the journals of {plural(kept, 'process')} that may still be alive on another host."

    print_result(args, asdict(done), lines())
