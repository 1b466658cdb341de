"""Files as they were before a replay."""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from event_recorder.storage.folder import RunFolder

#: A run's outputs are sought among so many files, and copied from the smallest up to so many bytes in all.
_MOST_FILES, _MOST_BYTES = 20_000, 256 * 10**6


class Backups:
    """Of the files that the script's processes are seen to be about to change. The command puts them back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._list = folder / "backups.jsonl"

    def keep(self, path: Path) -> None:
        self._note(path, str(shutil.copy2(path, self._folder / uuid.uuid4().hex, follow_symlinks=False)))

    def note_new(self, path: Path) -> None:
        self._note(path, None)

    def _note(self, path: Path, copy: str | None) -> None:
        with self._list.open("a") as file:
            print(json.dumps([str(path), copy]), file=file)

    def put_back(self) -> None:
        """From the last to the first, so that a file's earliest state wins."""
        lines = self._list.read_text().splitlines() if self._list.exists() else []
        for name, copy in map(json.loads, reversed(lines)):
            path = Path(name)
            # An ordinary file is written in place, as another process may have it open.
            if copy is None or path.is_symlink() or Path(copy).is_symlink():
                path.unlink(missing_ok=True)
            if copy is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)


class Outputs:
    """Copies of the files that a run may have written. Native code and subprocesses can write over them, unseen.

    They are never put back: another program may be the one that changes them.
    """

    def __init__(self, folders: Iterable[Path], since_ns: int, scratch: Path) -> None:
        sizes = {}
        for path in islice(_files_in(folders), _MOST_FILES):
            with suppress(OSError):
                if (status := path.lstat()).st_mtime_ns >= since_ns and stat.S_ISREG(status.st_mode):
                    sizes[path] = status.st_size
        self._copies: dict[Path, Path] = {}
        room = _MOST_BYTES
        for path in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[path]) >= 0:
                with suppress(OSError):
                    self._copies[path] = Path(shutil.copy2(path, scratch / uuid.uuid4().hex))

    def keep_what_is_lost(self, folder: Path) -> list[Path]:
        """Move the copies of those that have changed, other than by growing, into `folder`. Returns the originals."""
        lost = [path for path, copy in self._copies.items() if not _begins_with(path, copy.read_bytes())]
        top = os.path.commonpath([path.parent for path in lost]) if lost else ""
        for path in lost:
            kept = folder / path.relative_to(top)
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._copies[path], kept)
        return lost


def _begins_with(path: Path, content: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(content)) == content
    return False


def _files_in(folders: Iterable[Path]) -> Iterator[Path]:
    """Breadth first, as logs lie nearer the top than data. Hidden folders and recordings are left out."""
    pending = list(dict.fromkeys(folders))
    for folder in islice(pending, _MOST_FILES):
        _, inner, names = next(os.walk(folder), (None, [], []))
        if not RunFolder(folder).process_names():
            yield from (folder / name for name in names)
            pending += [folder / name for name in inner if not name.startswith((".", "__"))]
