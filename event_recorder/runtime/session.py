"""One recording while it is being made."""

import itertools
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from event_recorder.errors import RecorderError, say, warn
from event_recorder.interrupts import raise_if_interruption, tolerating
from event_recorder.runtime import faults
from event_recorder.runtime.lanes import local
from event_recorder.runtime.stream import Intervals, Sink, Site, stream
from event_recorder.schema import Channel, single_channels
from event_recorder.settings import DEFAULT_DIRECTORY, Settings
from event_recorder.storage import exit_status

if TYPE_CHECKING:  # it loads pyarrow, which waits until there is something to write
    from event_recorder.storage.manifest import Manifest
    from event_recorder.storage.writer import Writer

_blocks = itertools.count()


class Session:
    """This process's share of a recording. It touches no file until `start` is called."""

    is_printer = False

    def __init__(self, settings: Settings, *, whole_launch: bool, only_debugged: bool = False) -> None:
        self.settings = settings
        #: It is there for the engines of `engine.debug` alone.
        self.only_debugged = only_debugged
        #: The channels that `engine.debug` adds, by the engine's id.
        self.debugged: Mapping[int | None, Channel] = {}
        #: Prints what this records, on rank 0.
        self.printer: Sink | None = None
        #: The debugging aids that its settings ask for. This layer knows nothing else of them.
        self.observers: list[Any] = []
        #: Called at the end, while rows can still be written.
        self.finalizers: list[Callable[[], None]] = []
        self.path: Path | None = None
        #: Its manifest, once it has ended without a single row.
        self.left_no_rows: Manifest | None = None
        self._channels = dict.fromkeys(single_channels(settings.level), settings.every.number)
        self.every = settings.every
        #: Whether all processes of the launch share the run folder, and one of them names it at exit.
        self._whole_launch = whole_launch
        self._block = None if whole_launch else next(_blocks)
        self._family: str | None = None
        self._writer: Writer | None = None
        self._failed = self._announces = False

    def channels_for(self, engine_id: int | None) -> Intervals:
        if engine_id in self.debugged:
            return self._channels | dict.fromkeys(single_channels(self.debugged[engine_id]), 1)
        return {} if self.only_debugged else self._channels

    def wants(self, site: Site) -> bool:
        return local.lane.scope.records(site, self)

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and not self._failed

    @property
    def rank(self) -> int:
        return 0 if self._writer is None else self._writer.manifest.global_rank

    @property
    def process(self) -> str:
        return "" if self._writer is None else self._writer.manifest.process

    def folder_for(self, purpose: str) -> Path:
        """A folder in the run for files other than tables. Later attempts and other ranks get one of their own."""
        assert self._writer is not None
        attempt = self._writer.manifest.attempt
        folder = self._writer.folder.path / purpose / (f"attempt{attempt}" if attempt else "")
        folder /= f"rank{self.rank}" if self.rank else ""
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def widen(self, channels: Channel) -> None:
        """State in the manifest that some engine is recorded with these channels."""
        self.settings = replace(self.settings, level=self.settings.level | channels)
        if self._writer is not None:
            self._writer.manifest.settings = self.settings.describe()

    def start(self) -> None:
        if self._failed:
            return
        try:
            from event_recorder.storage.launch import joining, launchers
            from event_recorder.storage.writer import Writer

            if self._writer is not None:
                self._writer.update_ranks(*launchers.ranks())
                return
            self._family = self._family or joining.family_key(self._block)  # a forked child keeps it
            manifest = joining.describe_process(self.settings, self._family, self._block)
            with joining.join(self.settings.folder_of_runs, self.settings.run, manifest) as (folder, is_first):
                self.path, self._announces = folder.path, is_first and self._whole_launch
                self._announces &= self.settings.replay is None
                self._writer = Writer(folder, manifest, stream.declarations, self.settings.max_size)
        except Exception as error:
            self._announces = self._announces and self._writer is not None
            self._fail(f"cannot record into {self.settings.directory or DEFAULT_DIRECTORY}", error)

    def append(self, record: bytes) -> None:
        if self._writer is not None:
            try:
                self._writer.append(record)
            except Exception as error:
                raise_if_interruption(error)
                self._writer.give_up(str(error))
                self._fail(f"cannot go on recording into {self.path}", error)

    def shortcut(self) -> Callable[[bytes], object] | None:
        if self._writer is None or self._failed or self.only_debugged:
            return None
        return self._writer.shortcut()

    def note_incomplete(self, reason: str) -> None:
        if self._writer is not None:
            self._writer.note_incomplete(reason)

    def note_uncaught(self, number: int) -> None:
        if self._writer is not None and number not in self._writer.manifest.uncaught:
            self._writer.manifest.uncaught.append(number)
            with tolerating(OSError):
                self._writer.manifest.write(self._writer.folder)

    def _fail(self, what: str, error: Exception) -> None:
        raise_if_interruption(error)
        if not self._failed:
            self._failed = True
            if faults.strict:
                raise RecorderError(f"{what}: {error}") from error
            warn(f"{what}: {error}. Training is not affected, but the recording is incomplete.")

    def wind_up(self) -> None:
        for finalizer in self.finalizers if self.is_writing else ():
            finalizer()

    def close(self, ended: str, *, at_exit: bool) -> None:
        writer, self._writer = self._writer, None
        if writer is None:
            return
        if not at_exit and ended == "finished":
            writer.manifest.exit_status = 0
        try:
            writer.close(ended)
            if writer.ended_empty and writer.manifest.world_size > 1 and not writer.manifest.incomplete:
                self.left_no_rows = writer.manifest
            if at_exit and ended == "finished" and "errors" in writer.manifest.parts:
                # Whether the program got over its error shows only in how it exits.
                exit_status.write_at_exit(writer.folder.exit_status(writer.manifest.process))
        except Exception as error:
            self._fail(f"cannot finish the recording in {self.path}", error)
        if self._announces and self.path is not None and self.path.exists():
            shown = str(self.path)
            with tolerating(OSError, ValueError):  # it lies elsewhere, or the working folder is gone
                shown = str(self.path.relative_to(os.getcwd()))
            say(f"recorded in {shown}; next: event-recorder show {shlex.quote(shown)}")

    def forget_files(self) -> None:
        if self._writer is not None:
            self._writer.abandon()
        self._writer, self._announces = None, False
