"""What one process has on disk at one moment, whether it is running, finished or dead."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa

from event_recorder.schema import STORED
from event_recorder.storage import exit_status
from event_recorder.storage.folder import Listing, RunFolder
from event_recorder.storage.journal.columns import tables_of
from event_recorder.storage.journal.decode import Journal
from event_recorder.storage.journal.position import Position, position_in
from event_recorder.storage.journal.scan import scan
from event_recorder.storage.locks import Lock, boot_id, lock_state
from event_recorder.storage.manifest import UNREADABLE, Manifest

T = TypeVar("T")
State = Literal["alive", "ended", "dead"]

# Checksums stop accidents; these are what well-formed nonsense can still cause in the decoder.
_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, pa.ArrowException)
_IS_CALL = np.array([table.is_call for table in STORED.values()])


@dataclass
class JournalRows:
    tables: dict[str, pa.Table] = field(default_factory=dict)
    damage: str | None = None
    #: By `seq`, the timestamps of the rows whose numbers are still to come, as from a device.
    drafts: dict[int, int] = field(default_factory=dict)


class Process:
    """Its state is that of the moment at which it is made. Its journals are read when they are first needed."""

    def __init__(self, folder: RunFolder, manifest: Manifest, listing: Listing) -> None:
        self.folder = folder
        self._listing = listing
        #: The time of its latest record, once `position` has looked.
        self.written_ns = 0
        lock = folder.lock(manifest.process)
        self._lock = Lock.FREE if manifest.ended else lock_state(lock)
        if self._lock is not Lock.HELD and not manifest.ended:  # it may have ended since the manifest was read
            with suppress(*UNREADABLE):
                manifest = Manifest.read(folder.manifest(manifest.process))
        if not (manifest.incomplete and manifest.ended):
            with suppress(OSError):
                manifest.take_note(lock.read_bytes())
        if manifest.ended and manifest.exit_status < 0 and "errors" in manifest.parts:
            manifest.exit_status = exit_status.read(folder.exit_status(manifest.process))
        self.manifest = manifest
        self.state: State = "ended" if manifest.ended else "dead"
        if self._lock is Lock.HELD:
            self.state = "alive"

    def may_be_writing(self) -> bool:
        """A free lock proves a death only on the writer's own host, as some file systems hide it from the others."""
        if self.state != "dead":
            return self.state == "alive"
        ran_here = self.manifest.host == socket.gethostname() and self.manifest.boot_id in ("", boot_id())
        return self._lock is Lock.UNKNOWN or not self.manifest.locked or not ran_here

    @cached_property
    def journals(self) -> dict[int, JournalRows]:
        contents = self._reading(lambda paths: {index: path.read_bytes() for index, path in paths.items()})
        newest = max(contents, default=-1)
        return {index: self._decode(index, content, last=index == newest) for index, content in contents.items()}

    def _decode(self, index: int, content: bytes, *, last: bool) -> JournalRows:
        rows = read_journal(content, last=last, growing=self.state == "alive")
        if rows.damage and self.may_be_writing():
            with suppress(OSError):
                if self.folder.journal(self.manifest.process, index).read_bytes() != content:
                    return read_journal(content, last=last, growing=True)
        return rows

    def position(self) -> Position | None:
        """Far quicker than reading its tables. None if only they can tell."""
        with suppress(*_NONSENSE):
            if self.manifest.position:
                return Position(**self.manifest.position)
            content = self._reading(lambda paths: paths[max(paths)].read_bytes() if paths else b"")
            records = scan(content, verify=False)
            self.written_ns = int(records.clock.view(np.float64).max() * 1e9) + records.object(0)["clock_offset"]
            return position_in(records)
        return None

    def _reading(self, read: Callable[[dict[int, Path]], T]) -> T:
        name = self.manifest.process
        paths = self._listing.journals(name)
        if not paths and self.state != "ended":  # a listing can miss both a journal that goes and the one that comes
            paths = self.folder.journals(name)
        while True:
            try:
                return read(paths)
            except FileNotFoundError:  # it has become Parquet since the listing, and has a successor
                paths, earlier = self.folder.journals(name), paths
                if paths == earlier:
                    raise


def read_journal(content: bytes, *, last: bool, growing: bool = False) -> JournalRows:
    """Decode what can be decoded. A `growing` file is copied front to back, so its copy may have a gap."""
    try:
        records = scan(content)
        with np.errstate(all="ignore"):
            journal = Journal(records)
        damage = None if growing else records.damage
        if len(content) < journal.header["size"]:
            damage = f"it is cut short at byte {len(content):,}"
        tables = tables_of(journal, last=last)
        for table in tables.values():
            table.validate(full=True)
        is_draft = journal.unfinished & (journal.count > 0) & ~_IS_CALL[journal.table]
        written = journal.clock[is_draft] + journal.header["clock_offset"]
    except _NONSENSE as error:
        return JournalRows(damage=str(error) or type(error).__name__)
    return JournalRows(tables, damage, dict(zip(journal.seq[is_draft].tolist(), written.tolist(), strict=True)))
