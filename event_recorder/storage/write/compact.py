"""Making plain Parquet, for other tools, of what a process left in its journals and open parts.

A live writer is never harmed: only a process that is certainly dead has its files changed or removed.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa

from event_recorder.schema import STORED
from event_recorder.storage.files import make_folder, names_in, remove, scratch_name
from event_recorder.storage.folder import Listing, RunFolder
from event_recorder.storage.locks import exclusively
from event_recorder.storage.manifest import Manifest
from event_recorder.storage.parts import EMPTY_PART, OpenPart, remove_copies, write_empty_tables
from event_recorder.storage.read.pieces import DAMAGE, FinishedPart, FramedRowGroup, framed_row_groups
from event_recorder.storage.read.processes import Process
from event_recorder.storage.read.query import Query
from event_recorder.storage.reader import Reader


@dataclass
class Compaction:
    journals: int = 0
    rows: int = 0
    live_processes: list[str] = field(default_factory=list)
    #: They ran on another host and may be alive, so their rows were copied and their own files left alone.
    copied_processes: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


def compact(folder: RunFolder) -> Compaction:
    """Safe to kill and repeat: a journal goes only once its rows are in finished parts, and the oldest goes first."""
    done = Compaction()
    with exclusively(folder.path / ".lock"):
        processes = Reader(folder.path, attempt="all").processes()
        before = Listing(folder)
        while processes:
            process = processes.pop(0)  # or the decoded journals of all ranks would stay in memory
            name = process.manifest.process
            if process.state == "alive":
                done.live_processes.append(name)
                continue
            if not process.journals and not any(before.open_parts(table, name) for table in STORED):
                remove_copies(folder, name)
                continue
            if process.may_be_writing():
                _copy(process, Listing(folder, name))
                done.copied_processes.append(name)
            else:
                _convert(process, Listing(folder, name))
            for index, journal in process.journals.items():
                done.journals += 1
                done.rows += sum(table.num_rows for table in journal.tables.values())
                if journal.damage:
                    done.damaged.append(str(folder.journal(name, index)))
        for table in STORED:
            _remove_scratch(folder.path / table, f".{EMPTY_PART}.")
        write_empty_tables(folder)
    return done


def _convert(process: Process, listing: Listing) -> None:
    """Do what the writer would have done at its end."""
    folder, manifest, name = process.folder, process.manifest, process.manifest.process
    remove_copies(folder, name)
    for table in STORED:
        unused_number = 1 + max([manifest.dropped.get("last_part", -1), *listing.parts(table, name)])
        numbers = sorted(listing.open_parts(table, name)) or [unused_number]
        parts = [OpenPart.resumed(folder, table, name, number) for number in numbers]
        converted = _journals_in_parts(manifest, table, listing).union(*(part.journals for part in parts))
        for index, rows in _journal_rows(process, table).items():
            if index not in converted:
                parts[-1].add(index, rows)
        for part in parts:
            _require(part.finish() if part.rows else remove(part.path), part.path)
        _remove_scratch(folder.path / table, f".{name}-")

    _remove_scratch(folder.path, f".{folder.manifest(name).name}.")
    _note_in_manifest(process)
    for index, journal in sorted(process.journals.items()):
        path = folder.journal(name, index)
        if journal.damage:
            path.replace(path.with_suffix(".damaged"))
        else:
            _require(remove(path), path)
    _remove_scratch(folder.journal_folder, f".{name}-")


def _note_in_manifest(process: Process) -> None:
    """Keep what only the journals could tell."""
    manifest = process.manifest
    for index, journal in process.journals.items():
        if journal.damage and not manifest.incomplete:
            path = process.folder.journal(manifest.process, index)
            manifest.incomplete = f"{path.name} was damaged: {journal.damage}"
    if (position := process.position()) is not None:
        manifest.position = asdict(position)
    if manifest.started_ns:  # otherwise it stands in for a damaged one, which stays as it is
        manifest.write(process.folder)


def _copy(process: Process, listing: Listing) -> None:
    """Give each table one more file, with the unfinished rows. A writer that lives removes it with its next part."""
    folder, manifest, name = process.folder, process.manifest, process.manifest.process
    folder.copy_marker(name).touch()
    for table in STORED:
        pieces = _journal_rows(process, table)
        framed: dict[int, FramedRowGroup] = {}
        for number, path in listing.open_parts(table, name).items():
            groups = framed_row_groups(manifest, path, folder.part(table, name, number))
            framed |= {group.frame.journal: group for group in groups}
        wanted = sorted({*pieces, *framed} - _journals_in_parts(manifest, table, listing))
        copy = folder.copy(table, name)
        _remove_scratch(copy.parent, f".{copy.name}.")
        make_folder(copy.parent)
        part, read = OpenPart(table, scratch_name(copy), copy), Query(table, None, None)
        for index in wanted:
            part.add(index, pieces[index] if index in pieces else read(framed[index]))
        _require(part.finish() if wanted else remove(copy), copy)

    # A part that was finished in the meantime holds the same rows, and its writer may have looked for copies too early.
    now = Listing(folder, name)
    if any(now.parts(table, name) != listing.parts(table, name) for table in STORED):
        folder.copy_marker(name).touch()
        remove_copies(folder, name)


def _journal_rows(process: Process, table: str) -> dict[int, pa.Table]:
    journals = sorted(process.journals.items())
    return {index: journal.tables[table] for index, journal in journals if table in journal.tables}


def _journals_in_parts(manifest: Manifest, table: str, listing: Listing) -> set[int]:
    journals: set[int] = set()
    for number, path in listing.parts(table, manifest.process).items():
        with suppress(*DAMAGE):
            part = FinishedPart(manifest, table, path, number)
            journals.update(part.journal_of(group.index) for group in part.row_groups())
    return journals


def _require(succeeded: bool, path: Path) -> None:
    if not succeeded:
        raise PermissionError(f"{path} is in use; try again later")


def _remove_scratch(folder: Path, prefix: str) -> None:
    for name in names_in(folder):
        if name.startswith(prefix) and name.endswith(".tmp"):
            remove(folder / name)
