"""The user's files while a script is replayed: no checkpoint changes, and what else is written over is put back."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from ignite.handlers.checkpoint import Checkpoint, DiskSaver

from event_recorder.runtime.patching import Original, Patches
from event_recorder.storage.backups import Backups

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
_WRITING = os.O_WRONLY | os.O_RDWR


class FileGuard:
    def __init__(self, scratch: Path, protected: list[str], stop: Callable[[str], NoReturn]) -> None:
        self._scratch = scratch
        self._backups = Backups(scratch)
        self._protected = list(map(Path, protected))
        self._stop = stop
        #: The files that this replay has made, or has a backup of; and those of them that a saver wrote.
        self._free: set[Path] = set()
        self._saved: set[Path] = set()

    def install(self, patches: Patches) -> None:
        def save(original: Original, value: object, file: object, /, *args: object, **kwargs: object) -> None:
            if not isinstance(file, str | os.PathLike) or self._may_save(_absolute(file)):
                original(value, file, *args, **kwargs)

        def disarm_safetensors() -> None:
            patches.wrap(sys.modules["safetensors.torch"], "save_file", save)

        # These write from native code, which no audit hook sees.
        patches.wrap(torch.serialization, "save", save)
        patches.when_imported("safetensors.torch", disarm_safetensors)
        if hasattr(torch.jit, "RecursiveScriptModule"):
            patches.wrap(torch.jit.RecursiveScriptModule, "save", save)
        patches.wrap(DiskSaver, "_check_and_setup", _do_nothing)
        for owner, name in ((Checkpoint, "__call__"), (DiskSaver, "__call__"), (DiskSaver, "remove")):
            patches.wrap(owner, name, _do_nothing)
        sys.addaudithook(self._audit)

    def _may_save(self, path: Path) -> bool:
        """The set-up may load a new file again, so that is written, and removed afterwards."""
        if path in self._free or not os.path.lexists(path):
            self._note_saved(path)
        return path in self._saved

    def _note_saved(self, path: Path) -> None:
        self._saved.add(path)
        self._free.add(path)
        self._backups.note_new(path)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The script's own code may open, rename or remove a file with no saver involved."""
        if event == "open" and arguments[2] & _WRITING:
            for path in _paths(arguments[:1]):
                if not path.is_dir():  # opening a folder makes a temporary file in it
                    self._about_to_change(path, is_lost=False)  # a link stays as it is
                    self._about_to_change(path.resolve(), is_lost=bool(arguments[2] & os.O_TRUNC))
        elif event in ("shutil.rmtree", "os.rename"):
            named = list(_paths(arguments[:2]))
            if len(named) == 2 and named[0] in self._saved and not os.path.lexists(named[1]):
                self._note_saved(named[1])
            for top in named:
                for path in [top] if top.is_symlink() else [top, *top.rglob("*")]:
                    self._about_to_change(path)
        # With a folder's descriptor, as inside `rmtree`, a name tells no path.
        elif event == "os.truncate" or (event == "os.remove" and arguments[1] == -1):
            for path in _paths(arguments[:1]):
                self._about_to_change(path)

    def _about_to_change(self, path: Path, *, is_lost: bool = True) -> None:
        if path in self._free or path.is_relative_to(self._scratch) or "__pycache__" in path.parts:
            return
        if not os.path.lexists(path):
            self._free.add(path)
            return
        is_named_so = path.name.endswith(_CHECKPOINT_SUFFIXES)
        if is_named_so or any(kept.is_relative_to(path) for kept in self._protected):
            self._stop(
                f"the script was about to change {path}, which may be or hold a checkpoint, so it was stopped. "
                "Move that aside, and replay again"
            )
        if is_lost and (path.is_file() or path.is_symlink()):
            self._backups.keep(path)
            self._free.add(path)


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))


def _paths(arguments: tuple[Any, ...]) -> Iterator[Path]:
    return (_absolute(each) for each in arguments if isinstance(each, str | bytes | os.PathLike))


def _do_nothing(original: Original, /, *args: object, **kwargs: object) -> None:
    pass
