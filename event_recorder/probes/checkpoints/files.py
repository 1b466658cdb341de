"""The `checkpoints` table: `torch.save`, `torch.load`, and Ignite's savers, on which MONAI's are built."""

import io
import itertools
import os
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from ignite.handlers.checkpoint import Checkpoint, DiskSaver

from event_recorder.identity import ByIdentity, Numbering, is_a
from event_recorder.interrupts import tolerating
from event_recorder.introspect.ignite.checkpoints import Part, kept_by, named_weights, parts_of_checkpoint
from event_recorder.introspect.ignite.handlers import definition
from event_recorder.introspect.python.frames import is_users, user_location
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.tensors import fetched_number
from event_recorder.masking import mask_text
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.metrics.scores import source_of
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel, Row
from event_recorder.stats.weights import weights_fingerprint
from event_recorder.text import shorten

_MAX_WATCHED = 64
_ROLE_ORDER = ("model", "optimizer", "scheduler", "scaler", "engine", "saver", "counter")


class Read(NamedTuple):
    number: int
    file: str | None
    roles: frozenset[str]
    weights: tuple[str, ...]


@dataclass
class _SaverCall:
    saver: Checkpoint
    engine: Any
    #: The columns of the score, if the saver has weighed one against those of its files.
    weighed: Row | None = None
    #: What it kept before this call.
    kept: list[tuple[Any, str]] = field(default_factory=list)
    is_recorded: bool = False


class _Thread(threading.local):
    call: _SaverCall | None = None
    #: Where a `DiskSaver` is writing. It hands `torch.save` a temporary file.
    path: str | None = None


_thread = _Thread()
_saver_ids = Numbering()
_made_at: ByIdentity[str | None] = ByIdentity()
_read_numbers = itertools.count(1)
#: The latest files with training state that were read.
reads: deque[Read] = deque(maxlen=16)
#: The latest files that `torch.save` wrote, each with what it can be known by after a rename.
_watched: dict[str, tuple[int, ...]] = {}


def install(patches: Patches) -> None:
    register(patches, MovedFiles)
    for name, wrapper in (("save", _save), ("load", _load)):
        # Both names must give one object, or the function could no longer be pickled.
        patches.set(torch.serialization, name, patches.wrap(torch, name, wrapper))
    patches.wrap(Checkpoint, "__init__", _make_saver)
    patches.wrap(Checkpoint, "__call__", _call_saver)
    patches.wrap(Checkpoint, "_compare_fn", _weigh)
    patches.wrap(DiskSaver, "__call__", _save_to_disk)
    patches.wrap(DiskSaver, "remove", _remove_from_disk)
    patches.on_undo(reads.clear)
    patches.on_undo(_watched.clear)


def _write(action: str, path: str | None, **columns: object) -> None:
    if path is not None:
        folder, file = os.path.split(mask_text(path))
        columns |= {"file": file, "folder": folder or None}
    active.when_writing(partial(write_row, "checkpoints", {"action": action, **columns}))


def _path_of(file: Any) -> str | None:
    if type(file) in (io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO):
        file = file.name
    return os.path.abspath(file) if type(file) is str or is_a(file, PurePath) else None


def _contents(parts: list[Part]) -> Row:
    models = (named_weights(part.value).values() for part in parts if part.role == "model")
    return {
        "holds": ", ".join(role for role in _ROLE_ORDER if any(part.role == role for part in parts)),
        "keys": shorten(", ".join(part.key for part in parts), 400),
        "weights": " ".join(filter(None, map(weights_fingerprint, models))),
    }


# torch


def _save(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
    _note_saved(given.get("obj"), given.get("f"))
    return result


@contained
def _note_saved(checkpoint: object, file: object) -> None:
    call, parts = _thread.call, parts_of_checkpoint(checkpoint)
    if _thread.path is not None:
        is_savers = call is not None and not call.is_recorded
        saver = _saver_columns(call) if call and is_savers else {"saver": "DiskSaver", "location": user_location()}
        _write("saved", _thread.path, **saver, **_contents(parts))
    elif parts and (call is None or call.is_recorded):  # else it is the doing of a saver's own save handler
        path = _path_of(file)
        _look_for_moves(overwritten=path)
        _write("saved", path, saver="torch.save", location=user_location(), **_contents(parts))
        if path is not None and (type(file) is str or is_a(file, PurePath)):
            _watch(path)


def _load(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    checkpoint = original(*args, **kwargs)
    _note_read(checkpoint, args[0] if args else kwargs.get("f"))
    return checkpoint


@contained
def _note_read(checkpoint: object, file: object) -> None:
    if parts := parts_of_checkpoint(checkpoint):
        path, contents = _path_of(file), _contents(parts)
        name = path and os.path.basename(mask_text(path))
        roles = frozenset(part.role for part in parts)
        reads.append(Read(next(_read_numbers), name, roles, tuple(contents["weights"].split())))
        _write("read", path, location=user_location(), **contents)


# Files that the user's own code removes or renames


class MovedFiles(Probe):
    channel = Channel.EVENTS

    def run_ended(self, outcome: str) -> None:
        if self.run.outermost is None:
            _look_for_moves()


def _mark(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _watch(path: str) -> None:
    with tolerating(OSError):
        _watched[path] = _mark(path)
    if len(_watched) > _MAX_WATCHED:
        del _watched[next(iter(_watched))]


def _look_for_moves(overwritten: str | None = None) -> None:
    """Note what has become of the files that `torch.save` wrote. Only their folders are read.

    A temporary name is written again after each rename, so the file that last had it is looked for as well.
    """
    for path, mark in list(_watched.items()):
        if path != overwritten and os.path.exists(path):
            continue
        del _watched[path]
        if (new_path := _renamed_to(path, mark)) is not None:
            _watched[new_path] = mark
            _write("renamed", new_path, old_file=os.path.basename(mask_text(path)))
        elif path != overwritten:
            _write("removed", path)


def _renamed_to(path: str, mark: tuple[int, ...]) -> str | None:
    with tolerating(OSError), os.scandir(os.path.dirname(path)) as entries:
        for entry in itertools.islice(entries, 1000):
            if entry.path != path and entry.inode() == mark[0] and _mark(entry.path) == mark:
                return entry.path
    return None


# Ignite


def _make_saver(original: Original, saver: Checkpoint, /, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    original(saver, *args, **kwargs)
    _made_at.put(saver, contained(user_location)())


def _call_saver(original: Original, saver: Checkpoint, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    outer = _thread.call
    try:
        call = _thread.call = _SaverCall(saver, args[0] if args else kwargs.get("engine"), kept=kept_by(saver))
        result = original(saver, *args, **kwargs)
    finally:
        _thread.call = outer
    _note_decision(call)
    return result


def _weigh(original: Original, saver: Checkpoint, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (call := _thread.call) is not None and call.saver is saver:
        call.weighed = contained(_score_columns)(call, next(iter((*args, *kwargs.values())), None))
    return original(saver, *args, **kwargs)


def _added(call: _SaverCall) -> tuple[Any, str] | None:
    return next((item for item in kept_by(call.saver) if not any(item is old for old in call.kept)), None)


@contained
def _note_decision(call: _SaverCall) -> None:
    """What no `DiskSaver` has shown: that nothing was saved, or what another kind of save handler was given."""
    own, added = attributes(call.saver), _added(call)
    if call.is_recorded:
        return
    if added is None:
        _write("declined", None, **_saver_columns(call))
    elif not is_a(own.get("save_handler"), DiskSaver):
        for _, name in (item for item in call.kept if not any(item is kept for kept in kept_by(call.saver))):
            _write("removed", name)
        _write("saved", added[1], **_saver_columns(call), **_contents(parts_of_checkpoint(own.get("to_save"))))


def _saver_columns(call: _SaverCall) -> Row:
    saver, added = call.saver, _added(call)
    call.is_recorded = True
    return {
        "saver": type(saver).__name__,
        "saver_id": _saver_ids(saver),
        "location": _made_at.get(saver) or user_location(),
        **(call.weighed or _score_columns(call, added and added[0])),
    }


def _score_columns(call: _SaverCall, priority: object) -> Row:
    own = attributes(call.saver)
    score, name = fetched_number(priority), own.get("score_name")  # the saver has compared it
    if own.get("score_function") is None or score is None:
        return {}
    defined = definition(own["score_function"])
    return {
        "score": score,
        "score_name": name if type(name) is str else None,
        "score_location": defined if defined and is_users(defined.rpartition(":")[0]) else None,
        **source_of(score, call.engine),
    }


def _disk_path(saver: DiskSaver, name: object) -> str | None:
    folder = _path_of(attributes(saver).get("dirname"))
    return os.path.join(folder, name) if folder is not None and type(name) is str else None


def _save_to_disk(original: Original, saver: DiskSaver, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    outer = _thread.path
    try:
        _thread.path = _disk_path(saver, args[1] if len(args) > 1 else kwargs.get("filename"))
        return original(saver, *args, **kwargs)
    finally:
        _thread.path = outer


def _remove_from_disk(original: Original, saver: DiskSaver, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(saver, *args, **kwargs)
    _note_removed(saver, args[0] if args else kwargs.get("filename"))
    return result


@contained
def _note_removed(saver: DiskSaver, name: object) -> None:
    import ignite.distributed as idist

    # Asking Ignite for the rank starts no collective here, as `remove` has just done the same.
    if idist.get_rank() == attributes(saver).get("save_on_rank", 0):
        _write("removed", _disk_path(saver, name))
