"""Finding each row of a run exactly once, while its writers go on moving rows from journals to parts."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from event_recorder.storage.folder import Listing, RunFolder
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.read.pieces import DAMAGE, FinishedPart, JournalPiece, Piece, RowGroup, framed_row_groups
from event_recorder.storage.read.processes import Process


class Snapshot:
    """Some processes at one moment. Each folder is listed once and each footer read once, for all of them together."""

    def __init__(self, folder: RunFolder, processes: list[Process], report: Callable[[str], None]) -> None:
        self._folder, self._processes = folder, processes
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
            self._pieces[key] = self._find(table, process)
        return self._pieces[key]

    def _find(self, table: str, process: Process) -> list[Piece]:
        manifest = process.manifest
        open_parts = self._listing.open_parts(table, manifest.process)
        parts = self._listing.parts(table, manifest.process)
        self._report_missing(table, process, {*parts, *open_parts})
        is_at_rest = not process.journals and not open_parts

        stored: list[tuple[int, Piece]] = []
        for number, path in sorted((open_parts | parts).items()):
            if not manifest.was_dropped(number):
                stored += self._row_groups(table, manifest, number, path, with_journals=not is_at_rest)

        horizon = _horizon(process)
        stored = [(journal, piece) for journal, piece in stored if journal < horizon]
        converted = {journal for journal, _ in stored}
        for index, journal in process.journals.items():
            if table in journal.tables and index not in converted:
                rows, path = journal.tables[table], self._folder.journal(manifest.process, index)
                stored.append((index, JournalPiece(manifest, path, rows.num_rows, rows)))
        return [piece for _, piece in sorted(stored, key=lambda pair: pair[0])]

    def _row_groups(
        self, table: str, manifest: Manifest, number: int, path: Path, *, with_journals: bool
    ) -> Iterator[tuple[int, Piece]]:
        """Each with the index of its journal, or with 0 where there is no journal to compare that with."""
        final_path = self._folder.part(table, manifest.process, number)
        if path == final_path:
            part = FinishedPart(manifest, table, path, number)
            try:
                groups: list[RowGroup] = part.row_groups()
                yield from [(part.journal_of(group.index) if with_journals else 0, group) for group in groups]
                return
            except DAMAGE as error:
                self.report_damage(path, error)
        try:
            framed = framed_row_groups(manifest, path, final_path)
        except DAMAGE as error:
            self.report_damage(path, error)
            return
        if path == final_path and len(framed) == 1 and framed[0].frame.end == path.stat().st_size:
            return  # the damaged footer is this group's own
        yield from ((group.frame.journal if with_journals else 0, group) for group in framed)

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
