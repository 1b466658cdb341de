"""Where things lie in a run folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from event_recorder.storage.files import names_in, scratch_name

#: File names by process and suffix, and then by number.
_Names = dict[tuple[str, str], dict[int, str]]
_MANIFEST = re.compile(r"manifest-(.*)\.json")
_NUMBERED = re.compile(r"(?P<process>[^.].*)-(?P<number>\d{6,18})(?P<suffix>\.[\w.]+)")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def journal_folder(self) -> Path:
        """Holds all that is not finished Parquet. Spark and pyarrow pass over its leading underscore."""
        return self.path / "_journals"

    def manifest(self, process: str) -> Path:
        return self.path / f"manifest-{process}.json"

    def manifests(self) -> list[Path]:
        return [self.manifest(process) for process in self.process_names()]

    def process_names(self) -> list[str]:
        return sorted(match[1] for name in names_in(self.path) if (match := _MANIFEST.fullmatch(name)))

    def exit_status(self, process: str) -> Path:
        return self.path / f"exit-{process}"

    @property
    def roster(self) -> Path:
        return self.path / ".roster"

    def lock(self, process: str) -> Path:
        return self.journal_folder / f"{process}.lock"

    def journal(self, process: str, index: int) -> Path:
        return self.journal_folder / f"{process}-{index:06d}.journal"

    def journals(self, process: str) -> dict[int, Path]:
        return Listing(self, process).journals(process)

    def open_part(self, table: str, process: str, number: int) -> Path:
        return self.journal_folder / f"{process}-{number:06d}.{table}.open"

    def part(self, table: str, process: str, number: int) -> Path:
        return self.path / table / f"{process}-{number:06d}.parquet"

    def copy(self, table: str, process: str) -> Path:
        """Where `compact` puts the unfinished rows of a process that may still be alive. Only other tools read it."""
        return self.path / table / f"{process}-copy.parquet"

    def copy_marker(self, process: str) -> Path:
        """Tells that process that it has copies to remove."""
        return self.journal_folder / f"{process}.copied"


class Listing:
    """The numbered files of a run, of all its processes or of one. Each folder is listed once, when first needed."""

    def __init__(self, folder: RunFolder, process: str = "") -> None:
        self._folder, self._prefix = folder, process
        self._tables: dict[str, _Names] = {}

    def journals(self, process: str) -> dict[int, Path]:
        return _paths(self._folder.journal_folder, self._unfinished.get((process, ".journal"), {}))

    def open_parts(self, table: str, process: str) -> dict[int, Path]:
        return _paths(self._folder.journal_folder, self._unfinished.get((process, f".{table}.open"), {}))

    def parts(self, table: str, process: str) -> dict[int, Path]:
        if table not in self._tables:
            self._tables[table] = self._list(self._folder.path / table)
        return _paths(self._folder.path / table, self._tables[table].get((process, ".parquet"), {}))

    @cached_property
    def _unfinished(self) -> _Names:
        return self._list(self._folder.journal_folder)

    def _list(self, folder: Path) -> _Names:
        found: _Names = {}
        for name in names_in(folder):
            if name.startswith(self._prefix) and (match := _NUMBERED.fullmatch(name)):
                found.setdefault((match["process"], match["suffix"]), {})[int(match["number"])] = name
        return found


def _paths(folder: Path, names: dict[int, str]) -> dict[int, Path]:
    return {number: folder / names[number] for number in sorted(names)}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch name that becomes `path` once it is complete."""
    scratch = scratch_name(path)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()
