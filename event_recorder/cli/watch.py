"""`event-recorder watch`: a screen on a terminal, and plain lines anywhere else."""

import multiprocessing
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from event_recorder.checks import run_checks
from event_recorder.reports.status import HEIGHTS, Line, Status, finding_lines
from event_recorder.storage.reader import Attempt, Reader
from event_recorder.text import printable

_REFRESH_S = 1.0
#: Without a terminal, the progress is printed this often.
_PLAIN_S = 30
#: After a check, so many times its duration pass before the next.
_REST = 10
_STYLES = {"error": "bold red", "warning": "yellow", "incident": "yellow", "stall": "bold red", "outcome": "bold"}


def watch(recording: Reader) -> None:
    console = Console(highlight=False)
    with ExitStack() as cleanup:
        # Under `timeout` or `kill`, too, the cursor must come back and the checking process must end.
        usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, usual)
        # Ctrl-C is for this process to handle, which then ends the other.
        checker = multiprocessing.get_context("spawn").Pool(1, signal.signal, (signal.SIGINT, signal.SIG_IGN))
        cleanup.callback(checker.terminate)
        screens = _screens(recording, checker)
        if console.is_interactive:
            with Live(console=console, auto_refresh=False) as live:
                for lines in screens:
                    live.update(as_table(lines, console), refresh=True)
        else:
            for text in _plain(screens):
                console.out(printable(text))


def _screens(recording: Reader, checker: Pool) -> Iterator[list[Line]]:
    """Part of a run could mislead the rules, so they read all of it, in another process and at their own pace."""
    status = Status(recording)
    start_check = partial(checker.apply_async, _check, (recording.folder.path, recording.attempt))
    findings = [Line("Findings", "checking")]
    check = None
    due = 0.0
    lines = status.look()
    while status.outcome == "running":
        if check is None and time.monotonic() >= due:
            check = start_check()
        elif check is not None and check.ready():
            findings, seconds = check.get()
            due = time.monotonic() + _REST * seconds
            check = None
        yield [*lines, *findings]
        time.sleep(_REFRESH_S)
        lines = status.look()
    yield [*lines, Line("Findings", "checking the whole run")]
    findings, _ = start_check().get()
    yield [*lines, *findings, Line("Outcome", status.outcome, news="outcome")]


def _check(path: Path, attempt: Attempt) -> tuple[list[Line], float]:
    """The findings, and the seconds that they took."""
    warnings.simplefilter("ignore")  # they would tear the screen
    began = time.monotonic()
    return finding_lines(run_checks(Reader(path, attempt))), time.monotonic() - began


def as_table(lines: list[Line], console: Console) -> Table:
    bars = str.maketrans(HEIGHTS, "_.,-=+*#" if console.options.ascii_only else HEIGHTS)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for above, line in zip([None, *lines], lines, strict=False):
        title = "" if above and above.title == line.title else line.title
        table.add_row(title, Text(printable(line.text).translate(bars), _STYLES.get(line.news, "")))
    return table


def _plain(screens: Iterator[list[Line]]) -> Iterator[str]:
    """One line of progress now and then, and each piece of news once."""
    told: set[str] = set()
    due = 0.0
    for lines in screens:
        if time.monotonic() >= due or lines[-1].news == "outcome":
            yield "; ".join(line.brief for line in lines if line.brief)
            due = time.monotonic() + _PLAIN_S
        for line in lines:
            if line.news and (key := line.key or line.text) not in told:
                told.add(key)
                yield f"{line.title}: {line.text}"
