"""What becomes of saved files: the rows of `checkpoints` for those that the program renames, moves or removes."""

import io
import os
import threading
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from event_recorder.identity import is_a, is_one_of
from event_recorder.interrupts import tolerating
from event_recorder.introspect.python.objects import attributes
from event_recorder.masking import mask_text
from event_recorder.probes.hooks import Probe, register
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel

_MOST_FILES = 1024
#: A file that has gone is looked for among so many entries near its old place.
_MOST_SEARCHED = 2000


def install(patches: Patches) -> None:
    register(patches, MovedFiles)
    patches.on_undo(kept_files.clear)


def write_file_row(action: str, path: str | None, **columns: object) -> None:
    if path is not None:
        folder, file = os.path.split(mask_text(path))
        columns |= {"file": file, "folder": folder or None}
    active.when_writing(partial(write_row, "checkpoints", {"action": action, **columns}))


def path_of(file: Any) -> str | None:
    """The absolute path of what `torch.save` or `torch.load` was given, if it has one."""
    if is_one_of(file, io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO):
        file = file.name
    elif type(file).__module__ == "tempfile":
        file = attributes(file).get("name")
    if type(file) is int and os.path.exists(link := f"/proc/self/fd/{file}"):
        file = os.readlink(link)
    return os.path.abspath(file) if type(file) is str or is_a(file, PurePath) else None


class _Mark(NamedTuple):
    """What a file can be known by under another name. An inode alone is given out again."""

    inode: int
    size: int
    modified_ns: int


def _mark_of(path: str) -> _Mark | None:
    with tolerating(OSError):
        status = os.stat(path)
        return _Mark(status.st_ino, status.st_size, status.st_mtime_ns)
    return None


class _KeptFiles:
    """The latest files that were saved. Any thread may save one."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._marks: dict[str, _Mark] = {}
        self._lock = threading.RLock()
        #: One was saved since the last look, so the program may have gone on to rename it or to prune others.
        self.has_news = False

    @contained
    def add(self, path: str | None) -> None:
        if path is None or (mark := _mark_of(path)) is None:
            return
        with self._lock:
            self.forget(path)
            self._marks[path], self.has_news = mark, True
            if len(self._marks) > _MOST_FILES:
                self.forget(next(iter(self._marks)))
        for session in active.sessions:
            if self.look not in session.finalizers:
                session.finalizers.append(self.look)

    def forget(self, path: str | None) -> None:
        with self._lock:
            self._marks.pop(path or "", None)

    def look(self, overwriting: str | None = None) -> None:
        """Write a row for each file that is no longer where it was, and for one that is about to be written over."""
        with self._lock:
            self.has_news = False
            marks = self._marks.copy()
            places = {path: _place_of(path, mark) for path, mark in marks.items()}
            self._marks = {place: marks[path] for path, place in places.items() if place and place != overwriting}
            for path, place in places.items():
                if place is None and path != overwriting and path not in places.values():
                    write_file_row("removed", path)
                elif place not in (None, path):
                    folder, file = os.path.split(mask_text(path))
                    write_file_row("renamed", place, old_file=file, old_folder=folder)
            if overwriting is not None and (overwriting in places.values() or places.get(overwriting, "") is None):
                write_file_row("overwriting", overwriting)


def _place_of(path: str, mark: _Mark) -> str | None:
    """Where the file with this mark is now."""
    now = _mark_of(path)
    if now is not None and (now.inode, now.size) == (mark.inode, mark.size):
        return path
    for entry in islice(_entries_near(path), _MOST_SEARCHED):
        if entry.inode() == mark.inode and _mark_of(entry.path) == mark:
            return entry.path
    return None


def _entries_near(path: str) -> Iterator[os.DirEntry[str]]:
    """Those of its own folder first. Then those of its parent, the working directory, and the folders in all these."""
    folder = os.path.dirname(path)
    pending = [(start, 0) for start in dict.fromkeys([folder, os.path.dirname(folder), os.path.abspath("")])]
    for place, depth in pending:
        with tolerating(OSError), os.scandir(place) as entries:
            for entry in entries:
                if depth < 2 and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, depth + 1))
                yield entry


kept_files = _KeptFiles()


class MovedFiles(Probe):
    channel = Channel.EVENTS

    def before_step(self, batch: object) -> None:
        if kept_files.has_news:
            kept_files.look()

    def run_ended(self, outcome: str) -> None:
        if self.run.outermost is None:
            kept_files.look()
