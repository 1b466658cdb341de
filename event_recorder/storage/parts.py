"""Parquet parts, which grow by one row group for each journal and can be read wherever a kill leaves them.

    PAR1  frame, row group, its footer  frame, row group, its footer  ...  the footer of them all

A frame says from which journal its row group came and where it ends, and is written once both are complete. Parquet
readers go by the last footer's offsets, so they never see the frames or the earlier footers.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from event_recorder.interrupts import tolerating
from event_recorder.schema import STORED, TABLES
from event_recorder.storage.files import make_folder, names_in, patiently, remove, write_whole
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.journal.arrays import arrow_schema

EMPTY_PART = "empty.parquet"
_MAGIC = b"PAR1"
#: The journal's index, the offset of the footer's end, and a mark. The mark comes last, so a torn frame has none.
_FRAME = struct.Struct("<QQ4s")
_MARK = b"ROWS"
#: A Parquet footer ends in its own length, and the magic bytes.
_TRAILER = struct.Struct("<I4s")
#: Readers skip row groups by these. Statistics of other columns would only cost time.
_SEARCHED = ["seq", "iteration", "root_iteration"]
_NEVER_NULL = ("process", "seq", "timestamp", "global_rank", "local_rank", "attempt")


@dataclass(frozen=True)
class Frame:
    journal: int
    #: The offsets between which the row group and its footer lie.
    start: int
    end: int


class OpenPart:
    """A part that is being written. Each method may be cut short anywhere, and then be called again."""

    def __init__(self, table: str, path: Path, final_path: Path) -> None:
        self.table, self.path, self.final_path = table, path, final_path
        #: With their numbers of rows. Their footers stay on the disk, or memory would grow with the part.
        self._groups: list[tuple[Frame, int]] = []
        self._final_size: int | None = None

    @classmethod
    def new(cls, folder: RunFolder, table: str, process: str, number: int) -> "OpenPart":
        return cls(table, folder.open_part(table, process, number), folder.part(table, process, number))

    @classmethod
    def resumed(cls, folder: RunFolder, table: str, process: str, number: int) -> "OpenPart":
        """Take over from a dead process, after its last complete row group."""
        part = cls.new(folder, table, process, number)
        with tolerating(FileNotFoundError), part.path.open("r+b") as file:
            part._groups = [(frame, footer_of(file, frame).num_rows) for frame in frames_of(file)]
            file.truncate(part._end)
        return part

    @property
    def journals(self) -> list[int]:
        return [frame.journal for frame, _ in self._groups]

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self._groups)

    @property
    def size(self) -> int:
        return self._final_size or self._end

    @property
    def _end(self) -> int:
        return self._groups[-1][0].end if self._groups else len(_MAGIC)

    def add(self, journal: int, rows: pa.Table) -> None:
        if self._groups and self._groups[-1][0].journal >= journal:
            return
        start = self._end
        pieces = encode(self.table, rows, start + _FRAME.size)
        with self.path.open("r+b" if self._groups else "wb") as file:
            file.write(_MAGIC)
            file.seek(start + _FRAME.size)
            file.writelines(pieces)
            frame = Frame(journal, start + _FRAME.size, file.tell())
            file.seek(start)  # this flushes the rows, so the frame cannot reach the file before them
            file.write(_FRAME.pack(frame.journal, frame.end, _MARK))
        self._groups.append((frame, len(rows)))

    def finish(self) -> bool:
        """Make it a Parquet file in its table's folder. False if it is in use and cannot be moved yet."""
        if self._final_size is None:
            # The footer of a single row group is the file's already.
            footer = b""
            if len(self._groups) > 1:
                with self.path.open("r+b") as file:
                    footer = _joint_footer(footer_of(file, frame) for frame, _ in self._groups)
                    file.seek(self._end)
                    file.write(footer)
            self._final_size = self._end + len(footer)
        make_folder(self.final_path.parent)
        with tolerating(PermissionError):
            with tolerating(FileNotFoundError):
                patiently(lambda: self.path.replace(self.final_path))
            self.final_path.stat()  # an earlier call may have moved it; if not, it is lost
            return True
        return False


class _ParquetWriter(pq.ParquetWriter):  # type: ignore[misc]
    # Python drops an exception that lands in a `__del__` written in Python. This writer has no file to close.
    __del__ = tuple


def encode(table: str, rows: pa.Table | None, offset: int = len(_MAGIC)) -> list[bytes]:
    """The rows as one row group and a footer, as they must be to lie at `offset` in a file."""
    columns = STORED[table].columns
    rows = pa.Table.from_batches([], arrow_schema(STORED[table])) if rows is None else rows
    schema = pa.schema([field.with_nullable(field.name not in _NEVER_NULL) for field in rows.schema])
    pieces: list[bytes] = []
    sink = pa.PythonFile(SimpleNamespace(write=pieces.append, closed=False, close=tuple), "w")
    writer = _ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=[column.name for column in columns if column.kind == "text"],
        # Floats stay plain: Spark 3 cannot read BYTE_STREAM_SPLIT.
        column_encoding={column.name: "DELTA_BINARY_PACKED" for column in columns if column.kind in ("int", "time")},
        write_statistics=_SEARCHED,
        write_batch_size=16384,
        write_page_checksum=True,
        store_schema=False,  # or text would come back as categories
    )
    # This stands for what the file holds so far. It is only counted, so its memory is never touched.
    sink.write(pa.py_buffer(np.empty(offset - len(_MAGIC), np.uint8)))
    pieces.clear()
    if len(rows):
        writer.write_table(pa.Table.from_arrays(rows.columns, schema=schema), row_group_size=len(rows))
    writer.close()
    return pieces


def _joint_footer(footers: Iterator[pq.FileMetaData]) -> bytes:
    joint = next(footers)
    for footer in footers:
        joint.append_row_groups(footer)
    sink = pa.BufferOutputStream()
    joint.write_metadata_file(sink)
    return bytes(sink.getvalue())[len(_MAGIC) :]


def frames_of(file: BinaryIO) -> list[Frame]:
    """One for each complete row group. The first release's parts have none."""
    frames = []
    start, size = len(_MAGIC), file.seek(0, 2)
    while start + _FRAME.size <= size:
        file.seek(start)
        journal, end, mark = _FRAME.unpack(file.read(_FRAME.size))
        if mark != _MARK or not start + _FRAME.size < end <= size:
            break
        frames.append(Frame(journal, start + _FRAME.size, end))
        start = end
    return frames


def footer_of(file: BinaryIO, frame: Frame) -> pq.FileMetaData:
    file.seek(frame.end - _TRAILER.size)
    length, _ = _TRAILER.unpack(file.read(_TRAILER.size))
    start = file.seek(max(frame.start, frame.end - _TRAILER.size - length))
    return pq.read_metadata(pa.BufferReader(_MAGIC + file.read(frame.end - start)))


def write_empty_tables(folder: RunFolder, known_to_have_parts: frozenset[str] = frozenset()) -> None:
    """Give a part to every table that has none, so that pandas finds its columns."""
    for table in TABLES:
        path = folder.path / table
        if table not in known_to_have_parts and not [name for name in names_in(path) if name.endswith(".parquet")]:
            make_folder(path)
            with tolerating(PermissionError, FileNotFoundError):  # another rank, or `compact`, is writing it too
                write_whole(path / EMPTY_PART, _empty_part(table))


@cache
def _empty_part(table: str) -> bytes:
    return b"".join([_MAGIC, *encode(table, None)])


def remove_copies(folder: RunFolder, process: str) -> None:
    """Take back what `compact` copied while it could not tell whether the process lived."""
    marker = folder.copy_marker(process)
    with tolerating(FileNotFoundError):
        marker.stat()
        removed = [remove(folder.copy(table, process)) for table in STORED]
        if all(removed):
            remove(marker)
