"""`record` and `get_recorder`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from event_recorder.api import activation
from event_recorder.interrupts import tolerating
from event_recorder.recorder import EventRecorder
from event_recorder.runtime.active import active
from event_recorder.runtime.session import Session
from event_recorder.schema import Channel
from event_recorder.selection import Handlers, Ranges
from event_recorder.settings import Settings, parse_directory, parse_every, parse_level, parse_run, parse_tags
from event_recorder.storage.folder import RunFolder

if TYPE_CHECKING:
    from event_recorder.recording import Recording
    from event_recorder.storage.manifest import Manifest

_recorder = EventRecorder()


def get_recorder() -> EventRecorder:
    """The process's recorder. Its `enabled` says whether anything is being recorded just now."""
    activation.start_from_environment()
    return _recorder


@contextmanager
def record(
    directory: str | os.PathLike[str] | None = None,
    level: str | int | Channel | None = None,
    every: int | str = 1,
    *,
    name: str | None = None,
    tags: Mapping[str, object] | Iterable[str] | str | None = None,
    dump_before: str | None = None,
    dump_after: str | None = None,
    skip: str | None = None,
    stop_after: str | None = None,
    inspect: str | int | None = None,
) -> Iterator["Recording"]:
    """Record all engines, on all threads, for the length of the block.

    `directory` receives a new run folder; without it, the files last as long as the `Recording`. `name` is that
    folder's. The other arguments are as the `IGNITE_DEV_DEBUG_*` variables of the same names, which have no effect
    here.
    """
    from event_recorder.recording import Recording

    chosen = {"dump_before": dump_before, "dump_after": dump_after, "skip": skip, "stop_after": stop_after}
    options: dict[str, object] = {option: Handlers.parse(text) for option, text in chosen.items() if text is not None}
    options["inspect"] = None if inspect is None else Ranges.parse(str(inspect))
    run = None if name is None else parse_run(str(name))
    labels = {} if tags is None else parse_tags(tags)
    channels, interval = Settings.level if level is None else parse_level(level), parse_every(every)
    root = Path(tempfile.mkdtemp(prefix="event-recorder-")) if directory is None else parse_directory(directory)
    settings = Settings(directory=root, run=run, tags=labels, level=channels, every=interval, **options)  # type: ignore[arg-type]
    block = Session(settings, whole_launch=False)

    activation.start_from_environment()
    ended = "exception"
    recording = None
    try:
        activation.begin(block)
        active.start_writing()
        recording = Recording(block.path or root)
        if run is not None and block.path is not None:  # it stays this block's if the name is used again
            recording = Recording(block.path, recording.manifests[0].attempt)
        if directory is None:
            weakref.finalize(recording, _remove, root, os.getpid())
        yield recording
        ended = "finished"
    except BaseException as error:
        active.note_uncaught(error, [block])
        raise
    finally:
        active.end(block, ended)
        if directory is not None and recording is not None and block.left_no_rows is not None:
            _take_back(recording, block.left_no_rows)


def _take_back(recording: "Recording", manifest: "Manifest") -> None:
    """A job's rank that recorded nothing leaves no trace. Its `Recording` stays readable, from a temporary folder."""
    folder = recording.folder
    root = Path(tempfile.mkdtemp(prefix="event-recorder-"))
    weakref.finalize(recording, _remove, root, os.getpid())
    with tolerating(OSError):
        (root / folder.path.name).mkdir()
        shutil.move(folder.manifest(manifest.process), root / folder.path.name)
        recording.folder = RunFolder(root / folder.path.name)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)
