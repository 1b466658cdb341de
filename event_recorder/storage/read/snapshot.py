"""Finding each row of a run exactly once, while its writers go on moving rows from journals to parts."""

import heapq
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from event_recorder.storage.folder import Listing, RunFolder
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.read.pieces import DAMAGE, FinishedPart, JournalPiece, Piece, framed_row_groups
from event_recorder.storage.read.processes import Process


class Snapshot:
    """Some processes at one moment. Each folder is listed once and each footer read once, for all of them together."""

    def __init__(self, folder: RunFolder, processes: list[Process], report: Callable[[str], None]) -> None:
        self._folder = folder
        self._processes = processes
        #: Takes a sentence about a damaged file.
        self._report = report
        self._pieces: dict[tuple[str, str], list[Piece]] = {}

    def read_journals(self, processes: list[Process]) -> None:
        for process in processes:
            for index, journal in process.journals.items():
                if journal.damage:
                    path = self._folder.journal(process.manifest.process, index)
                    self._report(f"{path} is damaged: {journal.damage}")

    @cached_property
    def _listing(self) -> Listing:
        """Rows go from journals to open parts to finished ones, so looking in that order misses none."""
        self.read_journals(self._processes)
        return Listing(self._folder)

    def pieces(self, table: str, process: Process) -> list[Piece]:
        """Oldest first."""
        key = table, process.manifest.process
        if key not in self._pieces:
            self._pieces[key] = list(self.newest_first(table, process))[::-1]
        return self._pieces[key]

    def newest_first(self, table: str, process: Process) -> Iterator[Piece]:
        """A part is opened only when the caller gets that far, so the end of a long run is cheap to read."""
        unconverted = [
            JournalPiece(
                process.manifest, self._folder.journal(process.manifest.process, index), len(rows), index, rows
            )
            for index, journal in sorted(process.journals.items(), reverse=True)
            if (rows := journal.tables.get(table)) is not None
        ]
        horizon = _horizon(process)
        converted = (piece for piece in self._in_parts(table, process) if piece.journal < horizon)
        journal_of = attrgetter("journal")
        for _, same in groupby(heapq.merge(converted, unconverted, key=journal_of, reverse=True), journal_of):
            first, *others = same
            yield first
            yield from (piece for piece in others if not isinstance(piece, JournalPiece))

    def _in_parts(self, table: str, process: Process) -> Iterator[Piece]:
        manifest = process.manifest
        paths = self._listing.open_parts(table, manifest.process) | self._listing.parts(table, manifest.process)
        self._report_missing(table, process, set(paths))
        for number in sorted(paths, reverse=True):
            if not manifest.was_dropped(number):
                yield from self._row_groups(table, manifest, number, paths[number])

    def _row_groups(self, table: str, manifest: Manifest, number: int, path: Path) -> Iterator[Piece]:
        final_path = self._folder.part(table, manifest.process, number)
        if path == final_path:
            try:
                yield from reversed(FinishedPart(manifest, table, path, number).row_groups())
                return
            except DAMAGE as error:
                self.report_damage(path, error)
        try:
            for group in framed_row_groups(manifest, path, final_path):
                has_the_damaged_footer = path == final_path and group.frame.end == path.stat().st_size
                if not has_the_damaged_footer:
                    yield group
        except DAMAGE as error:
            self.report_damage(path, error)

    def report_damage(self, path: Path, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):  # a size limit has dropped it since the listing
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            self._report(f"{path} is damaged, and what cannot be read of it was left out: {cause}")

    def _report_missing(self, table: str, process: Process, found: set[int]) -> None:
        manifest = process.manifest
        if process.state != "ended":
            return
        for first, last in manifest.parts.get(table, []):
            lost = (n for n in range(first, last + 1) if n not in found and not manifest.was_dropped(n))
            if (number := next(lost, None)) is not None:
                self._report(f"{self._folder.part(table, manifest.process, number)} is missing")


def _horizon(process: Process) -> float:
    """Row groups from this journal on were made after the journal was read, and would overlap with it."""
    if process.state == "ended" or not process.journals:
        return math.inf
    newest = max(process.journals)
    return math.inf if process.journals[newest].damage else newest
