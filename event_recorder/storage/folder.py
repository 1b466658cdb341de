"""Where things lie in a run folder, and how files get there whole."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_NUMBERED = re.compile(r"(?P<process>[^.].*)-(?P<index>\d{6,18})")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def journal_folder(self) -> Path:
        return self.path / "_journals"

    def manifest(self, process: str) -> Path:
        return self.path / f"manifest-{process}.json"

    def manifests(self) -> list[Path]:
        return sorted(self.path.glob("manifest-*.json"))

    def lock(self, process: str) -> Path:
        return self.journal_folder / f"{process}.lock"

    def journal(self, process: str, index: int) -> Path:
        return self.journal_folder / f"{process}-{index:06d}.journal"

    def journals(self, process: str) -> dict[int, Path]:
        return _numbered(self.journal_folder, ".journal").get(process, {})

    def part(self, table: str, process: str, index: int) -> Path:
        return self.path / table / f"{process}-{index:06d}.parquet"

    def parts(self, table: str) -> dict[str, dict[int, Path]]:
        return _numbered(self.path / table, ".parquet")


def _numbered(folder: Path, suffix: str) -> dict[str, dict[int, Path]]:
    found: dict[str, dict[int, Path]] = {}
    for path in sorted(folder.glob(f"*{suffix}")):
        if match := _NUMBERED.fullmatch(path.stem):
            found.setdefault(match["process"], {})[int(match["index"])] = path
    return found


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch name that becomes `path` once it is complete. Parquet readers pass over its leading dot."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def hold(descriptor: int) -> None:
    """Lock a file until it is closed or the process dies. File systems without locks go without."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def is_held(path: Path) -> bool:
    if sys.platform != "win32":
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Take turns with the other processes that change this folder."""
    with (folder / ".lock").open("ab") as file:
        hold(file.fileno())
        yield
