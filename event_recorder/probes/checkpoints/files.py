"""The `checkpoints` table: `torch.save`, `torch.load`, and Ignite's savers, on which MONAI's are built."""

import itertools
import os
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ignite.distributed as idist
import torch
from ignite.handlers.checkpoint import Checkpoint, DiskSaver
from torch.utils.data import get_worker_info

from event_recorder.identity import Numbering, is_a
from event_recorder.introspect.ignite.checkpoints import Part, kept_by, named_weights, parts_of_checkpoint
from event_recorder.introspect.ignite.handlers import definition
from event_recorder.introspect.python.frames import is_users, user_location
from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.tensors import fetched_number
from event_recorder.masking import mask_text
from event_recorder.probes.checkpoints.kept import kept_files, path_of, write_file_row
from event_recorder.probes.construction import made_at, note_made
from event_recorder.probes.metrics.scores import source_of
from event_recorder.probes.run import current_run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.schema import Row
from event_recorder.stats.weights import weights_fingerprint
from event_recorder.text import shorten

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
_read_numbers = itertools.count(1)
#: The latest files with training state that were read.
reads: deque[Read] = deque(maxlen=16)


def install(patches: Patches) -> None:
    patches.before(torch.serialization, "save", _note_saving)
    patches.after(torch.serialization, "save", _note_saved)
    patches.after(torch.serialization, "load", _note_read)
    patches.after(Checkpoint, "__init__", note_made)
    patches.wrap(Checkpoint, "__call__", _call_saver)
    patches.before(Checkpoint, "_compare_fn", _note_weighed)
    patches.wrap(DiskSaver, "__call__", _save_to_disk)
    patches.after(DiskSaver, "remove", _note_removed)
    patches.on_undo(reads.clear)


def _contents(parts: list[Part]) -> Row:
    models = (named_weights(part.value).values() for part in parts if part.role == "model")
    return {
        "holds": ", ".join(role for role in _ROLE_ORDER if any(part.role == role for part in parts)),
        "keys": shorten(", ".join(part.key for part in parts), 400),
        "weights": " ".join(filter(None, map(weights_fingerprint, models))),
    }


# torch


def _note_saving(checkpoint: object, file: object, /, *args: object, **kwargs: object) -> None:
    if not _is_loading_samples():
        kept_files.look(overwriting=path_of(file))


def _note_saved(result: None, checkpoint: object, file: object, /, *args: object, **kwargs: object) -> None:
    if _is_loading_samples():
        return
    call, parts = _thread.call, parts_of_checkpoint(checkpoint)
    if _thread.path is not None:
        is_savers = call is not None and not call.is_recorded
        saver = _saver_columns(call) if call and is_savers else {"saver": "DiskSaver", "location": user_location()}
        write_file_row("saved", _thread.path, **saver, **_contents(parts))
    elif parts and (call is None or call.is_recorded):  # else it is the doing of a saver's own save handler
        write_file_row("saved", path_of(file), saver="torch.save", location=user_location(), **_contents(parts))
        kept_files.add(path_of(file))


def _is_loading_samples() -> bool:
    """A file that is read or cached in a fetch is a sample, whatever it holds, and its name may be a person's."""
    run = current_run()
    return get_worker_info() is not None or (run is not None and run.doing == "fetch")


def _note_read(checkpoint: object, file: object, /, *args: object, **kwargs: object) -> None:
    if not _is_loading_samples() and (parts := parts_of_checkpoint(checkpoint)):
        path, contents = path_of(file), _contents(parts)
        name = path and os.path.basename(mask_text(path))
        roles = frozenset(part.role for part in parts)
        reads.append(Read(next(_read_numbers), name, roles, tuple(contents["weights"].split())))
        write_file_row("read", path, location=user_location(), **contents)


# Ignite


def _call_saver(original: Original, saver: Checkpoint, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    outer = _thread.call
    try:
        call = _thread.call = _SaverCall(saver, args[0], kept=kept_by(saver))
        result = original(saver, *args, **kwargs)
    finally:
        _thread.call = outer
    _note_decision(call)
    return result


def _note_weighed(saver: Checkpoint, priority: object) -> None:
    if (call := _thread.call) is not None and call.saver is saver:
        call.weighed = _score_columns(call, priority)


def _added(call: _SaverCall) -> tuple[Any, str] | None:
    return next((item for item in kept_by(call.saver) if not any(item is old for old in call.kept)), None)


@contained
def _note_decision(call: _SaverCall) -> None:
    """What no `DiskSaver` has shown: that nothing was saved, or what another kind of save handler was given."""
    own, added = attributes(call.saver), _added(call)
    if call.is_recorded:
        return
    if added is None:
        write_file_row("declined", None, **_saver_columns(call))
    elif not is_a(own.get("save_handler"), DiskSaver):
        for _, name in (item for item in call.kept if not any(item is kept for kept in kept_by(call.saver))):
            write_file_row("removed", name)
        write_file_row("saved", added[1], **_saver_columns(call), **_contents(parts_of_checkpoint(own.get("to_save"))))


def _saver_columns(call: _SaverCall) -> Row:
    saver, added = call.saver, _added(call)
    call.is_recorded = True
    return {
        "saver": type(saver).__name__,
        "saver_id": _saver_ids(saver),
        "location": made_at.get(saver) or user_location(),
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
    folder = path_of(attributes(saver).get("dirname"))
    return os.path.join(folder, name) if folder is not None and type(name) is str else None


def _save_to_disk(original: Original, saver: DiskSaver, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    outer = _thread.path
    try:
        _thread.path = _disk_path(saver, args[1])
        result = original(saver, *args, **kwargs)
        kept_files.add(_thread.path)
    finally:
        _thread.path = outer
    return result


def _note_removed(result: None, saver: DiskSaver, name: object) -> None:
    # Asking Ignite for the rank starts no collective here, as `remove` has just done the same.
    if idist.get_rank() == attributes(saver).get("save_on_rank", 0):
        kept_files.forget(_disk_path(saver, name))
        write_file_row("removed", _disk_path(saver, name))
