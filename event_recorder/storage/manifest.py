"""A process's manifest: what ran, with which settings, and how it ended."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from event_recorder.errors import RecordingError
from event_recorder.interrupts import tolerating
from event_recorder.schema import FORMAT_VERSION
from event_recorder.storage.files import patiently, write_whole
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.releases import EVERY_TABLE, FIRST_RELEASE

#: What reading a damaged manifest raises.
UNREADABLE = (ValueError, OSError, RecursionError)
_NOTE_BYTES, _REASON_BYTES = 1024, 1008


@dataclass
class Manifest:
    process: str
    format_version: int = FORMAT_VERSION
    host: str = ""
    #: Tells hosts of one name apart.
    boot_id: str = ""
    pid: int = 0
    #: The same in all processes of a job.
    launch: str = ""
    #: The same in a process and its children.
    family: str = ""
    attempt: int = 0
    restart: int = 0
    global_rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    #: What `record(name=)` or `IGNITE_DEV_DEBUG_RUN` called the run.
    name: str = ""
    tags: dict[str, str | int | float | bool] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    #: The tables that the writing release knew, each with its own columns. Empty in the first release's manifests.
    tables: dict[str, str] = field(default_factory=dict)
    started_ns: int = 0
    ended_ns: int = 0
    #: `finished` or `exception`; empty while the process lives, and for ever if it was killed.
    ended: str = ""
    #: The process's exit status, or 0 for a `record` block that ended normally. -1 if it is not known.
    exit_status: int = -1
    #: The `number` of each error that ended the `record` block, the program, a thread or a notebook's cell.
    uncaught: list[int] = field(default_factory=list)
    #: Whether its file system let it take the lock that shows that it lives.
    locked: bool = True
    #: Where it was at its end, as a `Position`.
    position: dict[str, Any] = field(default_factory=dict)
    #: Why rows are missing, and from where.
    incomplete: str = ""
    #: The parts given up to a size limit: first_part, last_part, first_iteration, last_iteration, rows.
    dropped: dict[str, int] = field(default_factory=dict)
    #: The tables that each part has rows in, as runs of [first part, last part], so that a lost file is noticed.
    parts: dict[str, list[list[int]]] = field(default_factory=dict)

    def knows(self, table: str, column: str | None = None) -> bool:
        """Whether the writing release knew of this table, or of this column of it."""
        columns = self.columns_of(table)
        return bool(columns) if column is None else column in columns

    def columns_of(self, table: str) -> set[str]:
        tables = self.tables or FIRST_RELEASE
        return set(f"{tables.get(EVERY_TABLE)} {tables[table]}".split()) if table in tables else set()

    def write(self, folder: RunFolder) -> None:
        path, content = folder.manifest(self.process), json.dumps(vars(self), indent=1).encode()
        with tolerating(PermissionError):
            write_whole(path, content)
            return
        path.write_bytes(content)  # on Windows, a file that someone keeps open can be written but not replaced

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Raises `RecordingError` for a newer format, and one of `UNREADABLE` for a damaged file."""
        stored = json.loads(patiently(path.read_bytes))
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise ValueError("it states no format version")
        if stored["format_version"] > FORMAT_VERSION:
            raise RecordingError(
                f"{path.parent} has format version {stored['format_version']}, newer than the {FORMAT_VERSION} "
                "that this release reads; upgrade ignite-event-recorder"
            )
        manifest = cls(process=path.stem.removeprefix("manifest-"))
        for name in [item.name for item in fields(cls) if item.name in stored and item.name != "process"]:
            if type(stored[name]) is not type(getattr(manifest, name)):
                raise ValueError(f"its {name} has the wrong type")
            setattr(manifest, name, stored[name])
        return manifest

    def note(self) -> bytes:
        """What must be told even on a full disk, where only the bytes of the process's lock file can be written."""
        reason = self.incomplete.encode(errors="replace")[:_REASON_BYTES]
        return reason.ljust(_REASON_BYTES) + self.ended.encode().ljust(_NOTE_BYTES - _REASON_BYTES)

    def take_note(self, note: bytes) -> None:
        self.incomplete = self.incomplete or note[:_REASON_BYTES].decode(errors="replace").strip()
        if (ended := note[_REASON_BYTES:].strip()) in (b"finished", b"exception"):
            self.ended = self.ended or ended.decode()

    def note_part(self, table: str, index: int) -> None:
        runs = self.parts.setdefault(table, [])
        if runs and runs[-1][1] >= index - 1:
            runs[-1][1] = max(index, runs[-1][1])
        else:
            runs.append([index, index])

    def was_dropped(self, index: int) -> bool:
        return self.dropped.get("first_part", 0) <= index <= self.dropped.get("last_part", -1)
