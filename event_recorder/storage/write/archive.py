"""The Parquet side of a writer: full journals go in, and parts come out.

A signal handler's exception may land at any instruction. So each step here can be repeated, and is noted as done by a
single assignment that comes last.
"""

from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from event_recorder.storage.files import remove
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.journal.columns import tables_of
from event_recorder.storage.journal.decode import Journal
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.parts import OpenPart, remove_copies, write_empty_tables

#: However slowly journals fill, other tools get to see their rows this often.
PART_SECONDS = 600


@dataclass
class _Span:
    """Consecutive journals whose rows share a part in each table."""

    number: int
    began: float
    parts: dict[str, OpenPart] = field(default_factory=dict)
    #: By the journal's index: its size, and the iterations at its beginning and its end.
    journals: dict[int, tuple[int, tuple[int, int]]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Finished:
    """What a size limit must know of a span."""

    number: int
    paths: list[Path]
    size: int
    rows: int
    iterations: tuple[int, int]


class Archive:
    def __init__(self, folder: RunFolder, manifest: Manifest, span_bytes: int, max_size: int | None) -> None:
        self._folder, self._manifest = folder, manifest
        self._span_bytes, self._max_size = span_bytes, max_size
        #: The last is being filled. Any before it are waiting to be finished.
        self._spans = [_Span(0, monotonic())]
        self._next_journal = 0
        self.has_rows = False
        #: Files that are no longer needed, until they could be removed.
        self._obsolete: set[Path] = set()
        #: Under a size limit, by number: the sizes of the spans that stay for good, and the spans that may go.
        self._beginning: dict[int, int] = {}
        self._recent: dict[int, _Finished] = {}

    def add(self, index: int, journal: Journal, iterations: tuple[int, int], *, last: bool) -> None:
        """Turn a journal into row groups and remove it. Until then, readers take each row from one of the two."""
        span = self._spans[-1]
        if index >= self._next_journal:
            for table, rows in tables_of(journal, last=last).items():
                if table not in span.parts:
                    span.parts[table] = OpenPart.new(self._folder, table, self._manifest.process, span.number)
                span.parts[table].add(index, rows)
                self.has_rows = True
            span.journals[index] = journal.header["size"], iterations
            self._next_journal = index + 1
        self._obsolete.add(self._folder.journal(self._manifest.process, index))

        filled = sum(size for size, _ in span.journals.values())
        if span.journals and (last or filled >= self._span_bytes or monotonic() - span.began >= PART_SECONDS):
            self._spans.append(_Span(span.number + 1, monotonic()))
        self._remove_obsolete()
        while len(self._spans) > 1 and self._finish(self._spans[0], journal.header["size"], last=last):
            del self._spans[0]
        self._remove_obsolete()

    def close(self) -> None:
        write_empty_tables(self._folder, frozenset(self._manifest.parts))
        remove_copies(self._folder, self._manifest.process)

    def _remove_obsolete(self) -> None:
        """In order, as readers take the newest journal that they find for the process's last."""
        for path in sorted(self._obsolete):
            if not remove(path):
                return
            self._obsolete.discard(path)

    def _finish(self, span: _Span, journal_size: int, *, last: bool) -> bool:
        if self._manifest.was_dropped(span.number):
            return True
        moved = [part.finish() for part in span.parts.values()]
        remove_copies(self._folder, self._manifest.process)
        if not all(moved):
            return False
        for table in span.parts:
            self._manifest.note_part(table, span.number)
        if self._max_size is not None and not last:
            self._keep_within(self._max_size, _summary(span), journal_size)
        return True

    def _keep_within(self, limit: int, newest: _Finished, journal_size: int) -> None:
        """Keep the first parts, up to a fifth of the limit, and as many of the last as leave room for two journals."""
        fits_beginning = newest.number == 0 or sum(self._beginning.values()) + newest.size <= limit // 5
        if newest.number in self._beginning or (not self._recent and fits_beginning):
            self._beginning[newest.number] = newest.size
            return
        self._recent[newest.number] = newest
        budget = limit - sum(self._beginning.values()) - 2 * journal_size - 2 * newest.size
        excess = sum(span.size for span in self._recent.values()) - budget
        for oldest in list(self._recent.values())[:-1]:
            if excess <= 0 and not self._manifest.was_dropped(oldest.number):
                break
            self._drop(oldest)
            excess -= oldest.size

    def _drop(self, span: _Finished) -> None:
        manifest = self._manifest
        if not manifest.was_dropped(span.number):
            dropped = manifest.dropped or {"first_part": span.number, "first_iteration": span.iterations[0], "rows": 0}
            end = {"last_part": span.number, "last_iteration": span.iterations[1], "rows": dropped["rows"] + span.rows}
            manifest.dropped = dropped | end
        manifest.write(self._folder)
        self._obsolete.update(span.paths)
        del self._recent[span.number]


def _summary(span: _Span) -> _Finished:
    parts = span.parts.values()
    iterations = [iterations for _, iterations in span.journals.values()]
    return _Finished(
        number=span.number,
        paths=[part.final_path for part in parts],
        size=sum(part.size for part in parts),
        rows=sum(part.rows for part in parts),
        iterations=(iterations[0][0], iterations[-1][1]),
    )
