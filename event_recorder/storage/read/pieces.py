"""Pieces: the rows that one journal gave to one table, wherever they lie now. All reading is done piece by piece."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from event_recorder.storage.manifest import Manifest
from event_recorder.storage.parts import Frame, footer_of, frames_of

#: What a damaged Parquet file raises. A name in its footer that is no longer UTF-8 gives a `ValueError`.
DAMAGE = (pa.ArrowException, OSError, ValueError)
#: The text columns to leave dictionary-encoded.
Coded = tuple[str, ...]

_FILE_SYSTEM = LocalFileSystem()


@cache
def _parquet_format(coded: Coded) -> ds.ParquetFileFormat:
    checked = ds.ParquetFragmentScanOptions(page_checksum_verification=True, pre_buffer=False)
    return ds.ParquetFileFormat(ds.ParquetReadOptions(list(coded)), checked)


@dataclass
class Piece(ABC):
    #: Of the process that wrote it.
    manifest: Manifest
    path: Path
    num_rows: int
    #: The index of the journal that its rows came from.
    journal: int

    @abstractmethod
    def read(self, schema: pa.Schema, coded: Coded, columns: list[str] | None, where: ds.Expression | None) -> pa.Table:
        """A column that the piece lacks is null."""


@dataclass
class JournalPiece(Piece):
    rows: pa.Table

    def read(self, schema: pa.Schema, coded: Coded, columns: list[str] | None, where: ds.Expression | None) -> pa.Table:
        return narrowed(self.rows.cast(schema), columns, where)


@dataclass
class RowGroup(Piece):
    """Of a finished part, found by the part's footer."""

    part: "FinishedPart"
    index: int

    def read(self, schema: pa.Schema, coded: Coded, columns: list[str] | None, where: ds.Expression | None) -> pa.Table:
        fragment = self.part.fragment(coded)
        if fragment.num_row_groups > 1:
            fragment = fragment.subset(row_group_ids=[self.index])
        return fragment.to_table(schema, columns=columns, filter=where, use_threads=False)


@dataclass
class FramedRowGroup(Piece):
    """Found by its frame, as its part has no sound footer, or none yet."""

    #: Where an open part goes once it is finished, which may happen at any moment.
    final_path: Path
    frame: Frame

    def read(self, schema: pa.Schema, coded: Coded, columns: list[str] | None, where: ds.Expression | None) -> pa.Table:
        # The group's footer states offsets from the file's beginning. What lies before the group is never touched.
        content = pa.allocate_buffer(self.frame.end)
        with _open_either(self.path, self.final_path) as file:
            file.seek(self.frame.start)
            file.readinto(memoryview(content)[self.frame.start :])  # type: ignore[attr-defined]
        fragment = _parquet_format(coded).make_fragment(content)
        return fragment.to_table(schema, columns=columns, filter=where, use_threads=False)


class FinishedPart:
    """Its footer is parsed once, however many row groups and queries there are."""

    def __init__(self, manifest: Manifest, table: str, path: Path, number: int) -> None:
        self._manifest = manifest
        self._table = table
        self.path = path
        self._number = number
        self._fragments: dict[Coded, ds.ParquetFileFragment] = {}

    def fragment(self, coded: Coded = ()) -> ds.ParquetFileFragment:
        if coded not in self._fragments:
            fragment = _parquet_format(coded).make_fragment(str(self.path), _FILE_SYSTEM)
            fragment.ensure_complete_metadata()
            self._fragments[coded] = fragment
        return self._fragments[coded]

    def row_groups(self) -> list[RowGroup]:
        fragment = self.fragment()
        found = set(fragment.physical_schema.names)
        expected = self._manifest.columns_of(self._table)
        if found - expected and expected - found:
            raise ValueError(f"its footer has lost the column {min(expected - found)}")
        footer = fragment.metadata
        sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
        if sum(sizes) != footer.num_rows:
            raise ValueError("its footer miscounts its rows")
        return [
            RowGroup(self._manifest, self.path, size, self.journal_of(at), self, at) for at, size in enumerate(sizes)
        ]

    @cached_property
    def _frames(self) -> list[Frame]:
        with self.path.open("rb") as file:
            return frames_of(file)

    def journal_of(self, index: int) -> int:
        """Which journal a row group came from. The first release made a part of each journal, without frames."""
        return self._frames[index].journal if index < len(self._frames) else self._number


def framed_row_groups(manifest: Manifest, path: Path, final_path: Path) -> Iterator[FramedRowGroup]:
    """The newest first. A group's footer is read only when the caller gets that far."""
    with _open_either(path, final_path) as file:
        for frame in reversed(frames_of(file)):
            yield FramedRowGroup(manifest, path, footer_of(file, frame).num_rows, frame.journal, final_path, frame)


def narrowed(rows: pa.Table, columns: list[str] | None, where: ds.Expression | None) -> pa.Table:
    if where is None:
        return rows if columns is None else rows.select(columns)
    return ds.dataset(rows).to_table(columns=columns, filter=where, use_threads=False)


def _open_either(path: Path, final_path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return final_path.open("rb")
