"""One process's share of a recording, while it is being written.

A signal handler may run at any instruction here. It may write records of its own, and it may raise. So no flag is set
that a `finally` would have to clear, and whatever an exception cuts short is taken up again by the next call.
"""

import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from types import FrameType

from event_recorder.interrupts import is_interruption, raise_if_interruption, tolerating
from event_recorder.schema import FORMAT_VERSION, TABLES
from event_recorder.storage.files import make_folder, remove, write_whole
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.journal import records
from event_recorder.storage.journal.decode import Carry, Journal
from event_recorder.storage.journal.position import position_in
from event_recorder.storage.journal.scan import scan
from event_recorder.storage.locks import hold
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.write.archive import Archive

#: Journals double up to this size, which bounds both memory and the pause in which one becomes Parquet.
JOURNAL_BYTES = 2 << 20
FIRST_JOURNAL_BYTES = 512 << 10
#: How many full journals share a part in each table. Clusters have quotas on the number of files.
JOURNALS_PER_PART = 64
_SPARE_BYTES = 64 << 10
_MEASURED = {name: [column.name for column in table.measured] for name, table in TABLES.items() if table.measured}


@dataclass
class _JournalFile:
    index: int
    #: The length of what it began with.
    start: int
    mapping: mmap.mmap | None = None
    #: Its content, once it is full.
    decoded: Journal | None = None
    iterations: tuple[int, int] = (0, 0)
    #: The next one, from the moment at which that may be on the disk.
    successor: "_JournalFile | None" = None


class Writer:
    """Appends records to a mapped file, where they outlive the process, and turns each full one into Parquet."""

    def __init__(
        self, folder: RunFolder, manifest: Manifest, declarations: Callable[[], bytes], max_size: int | None
    ) -> None:
        self.folder, self.manifest = folder, manifest
        self._declarations = declarations
        #: Under a size limit, neither a journal nor a part may take much of it.
        self._largest_file = sys.maxsize if max_size is None else max_size // 8
        span_bytes = min(JOURNALS_PER_PART * JOURNAL_BYTES, self._largest_file)
        self._archive = Archive(folder, manifest, span_bytes, max_size)
        self._clock_offset = time.time_ns() - round(time.perf_counter() * 1e9)
        self._mutex = threading.RLock()
        #: Records that are waiting for room.
        self._backlog: deque[bytes] = deque()
        self._iteration = 0
        self._closed = self._gave_up = self.ended_empty = False

        make_folder(folder.journal_folder)
        # Held while the process lives. Its bytes are room for a last note, on a disk that has none left.
        self._lock = folder.lock(manifest.process).open("wb", buffering=0)
        try:
            manifest.locked = hold(self._lock.fileno())
            self._lock.write(manifest.note())
            manifest.write(folder)
            content, start = self._new_content(0, Carry())
            #: The last is being written. Any before it are waiting to become Parquet.
            self._journals = [_JournalFile(0, start)]
            write_whole(folder.journal(manifest.process, 0), content)
            self._map(self._journals[0])
        except BaseException as error:
            if is_interruption(error):  # leave no trace, or this would pass for a process that was killed
                remove(folder.manifest(manifest.process))
            else:
                self.give_up(str(error))
            self._lock.close()
            raise

    @property
    def _mapping(self) -> mmap.mmap:
        mapping = self._journals[-1].mapping
        assert mapping is not None
        return mapping

    def shortcut(self) -> Callable[[bytes], object] | None:
        """A faster `append`, atomic under the GIL, that raises `ValueError` instead of making room."""
        return None if self._closed or self._backlog else self._mapping.write

    def append(self, record: bytes) -> None:
        with self._mutex:
            if self._closed or (not self._backlog and self._write(record)):
                return
            self._backlog.append(record)
            if not _is_interrupting_a_writer():
                self._catch_up()

    def _write(self, record: bytes) -> bool:
        try:
            self._mapping.write(record)
        except ValueError as error:
            raise_if_interruption(error)
            return False
        return True

    def _catch_up(self, *, closing: bool = False) -> None:
        """Write the backlog, with new journals as needed, and turn the full ones into Parquet."""
        while not self._closed and (self._backlog or len(self._journals) > 1):
            if self._backlog:
                record = self._backlog.popleft()
                if not self._write(record):
                    self._backlog.appendleft(record)
                    self._begin_next_journal()
            else:
                self._convert(self._journals[0], last=False)
                del self._journals[0]
        if closing:
            self._convert_last_journal()

    def _begin_next_journal(self) -> None:
        full = self._journals[-1]
        carry = self._seal(full).carry()
        path = self.folder.journal(self.manifest.process, full.index + 1)
        if full.successor is None or path not in self.folder.journals(self.manifest.process).values():
            content, start = self._new_content(full.index + 1, carry)
            full.successor = _JournalFile(full.index + 1, start)
            write_whole(path, content)
        self._map(full.successor)
        self._journals.append(full.successor)

    def _new_content(self, index: int, carry: Carry) -> tuple[bytes, int]:
        """The bytes of a new journal, and how many of them are in use."""
        body = self._constants() + self._declarations() + carry.records
        size = min(JOURNAL_BYTES, FIRST_JOURNAL_BYTES << min(index, 8), self._largest_file)
        size = max(size, 2 * (len(body) + sum(map(len, list(self._backlog)))) + _SPARE_BYTES)
        size += -size % records.CELL + len(records.MAGIC)
        header = {
            "format_version": FORMAT_VERSION,
            "layout": records.LAYOUT,
            "measured": _MEASURED,
            "size": size,
            "clock_offset": self._clock_offset,
            "first_seq": carry.first_seq,
            "identities": carry.identities,
        }
        start = records.MAGIC + records.with_json(0, 0, records.HEADER, header) + body
        # Real zeros, not a sparse file: a full disk must fail here, not as SIGBUS in the middle of training.
        return start.ljust(size, b"\0"), len(start)

    def _map(self, journal: _JournalFile) -> None:
        if journal.mapping is None:
            with self.folder.journal(self.manifest.process, journal.index).open("r+b", buffering=0) as file:
                journal.mapping = mmap.mmap(file.fileno(), 0)
        journal.mapping.seek(journal.start)

    def _seal(self, journal: _JournalFile) -> Journal:
        if journal.decoded is None:
            assert journal.mapping is not None
            journal.mapping.seek(0, os.SEEK_END)  # from here on, other threads find no room and wait their turn
            decoded = Journal(scan(journal.mapping[:], verify=False))
            journal.iterations = decoded.iterations() or (self._iteration, self._iteration)
            self._iteration = journal.iterations[1]
            journal.decoded = decoded
        return journal.decoded

    def _convert(self, journal: _JournalFile, *, last: bool) -> None:
        decoded = self._seal(journal)
        assert journal.mapping is not None
        journal.mapping.close()
        self._archive.add(journal.index, decoded, journal.iterations, last=last)

    def update_ranks(self, global_rank: int, local_rank: int, world_size: int) -> None:
        """A process may learn its rank after its first row. It then holds for the whole of the present journal."""
        manifest, ranks = self.manifest, (global_rank, local_rank, world_size)
        if world_size > 1 and ranks != (manifest.global_rank, manifest.local_rank, manifest.world_size):
            self.append(self._constants(global_rank=global_rank, local_rank=local_rank))
            manifest.global_rank, manifest.local_rank, manifest.world_size = ranks
            manifest.write(self.folder)

    def _constants(self, **changes: int) -> bytes:
        values = {name: getattr(self.manifest, name) for name in ("process", "attempt", "global_rank", "local_rank")}
        return records.with_json(0, 0, records.CONSTANTS, values | changes)

    def note_incomplete(self, reason: str) -> None:
        self.manifest.incomplete = self.manifest.incomplete or reason
        with tolerating(OSError, ValueError):
            self._lock.seek(0)
            self._lock.write(self.manifest.note())
        with tolerating(OSError):
            self.manifest.write(self.folder)

    def give_up(self, cause: str) -> None:
        """Stop for good after a failed write. The journals and open parts stay as they are, and stay readable."""
        self._closed = self._gave_up = True
        self.note_incomplete(f"recording stopped after iteration {self._iteration:,}: {cause}")

    def close(self, ended: str) -> None:
        """Nobody calls this twice, so it sees its work through after one interruption. A second one ends it."""
        try:
            self._close(ended)
        except BaseException as error:
            if is_interruption(error):
                with tolerating(OSError):
                    self._close(ended)
            raise

    def _close(self, ended: str) -> None:
        with self._mutex:
            try:
                if not self._gave_up and not _is_interrupting_a_writer():
                    self._catch_up(closing=True)
                self._closed = True
                self.manifest.ended, self.manifest.ended_ns = ended, time.time_ns()
                if self._gave_up:
                    self.note_incomplete(self.manifest.incomplete)
                else:
                    self.manifest.write(self.folder)
            except Exception as error:
                raise_if_interruption(error)
                self.manifest.ended, self.manifest.ended_ns = ended, time.time_ns()
                self._closed = self._gave_up = True
                self.note_incomplete(f"the last rows could not be turned into Parquet: {error}")
                self._release()
                raise
            self._release()

    def _convert_last_journal(self) -> None:
        if not self._closed and self._journals[-1].successor is not None:  # it was begun, and then interrupted
            self._begin_next_journal()
            self._catch_up()
        self._closed = True
        position = position_in(self._seal(self._journals[-1]).scan)
        self.manifest.position = {} if position is None else asdict(position)
        self._convert(self._journals[-1], last=True)
        self._archive.close()
        self.ended_empty = not self._archive.has_rows

    def _release(self) -> None:
        self._lock.close()
        for journal in self._journals:
            if journal.mapping is not None:
                journal.mapping.close()
        if not self._gave_up:  # its note may be the only one that fitted on the disk
            remove(self.folder.lock(self.manifest.process))

    def abandon(self) -> None:
        """In a forked child: let go of the parent's files without touching them."""
        self._closed = self._gave_up = True
        self._mutex = threading.RLock()
        self._release()


def _is_interrupting_a_writer() -> bool:
    """Whether this is a signal handler or a finaliser that runs in the middle of `_catch_up`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Writer._catch_up.__code__:
        frame = frame.f_back
    return frame is not None
