"""What this process is recording. Every change goes through here, and leaves the probes and the stream to match."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from event_recorder.runtime import lanes
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.session import Session
from event_recorder.runtime.stream import Sink, stream
from event_recorder.schema import Channel


@dataclass(frozen=True)
class Debugged:
    """What `engine.debug` has asked for."""

    channels: Channel
    printer: Sink


class Active:
    def __init__(self) -> None:
        #: Outermost first.
        self.sessions: list[Session] = []
        #: By the engine's id.
        self.debugged: dict[int | None, Debugged] = {}
        #: The recording that `IGNITE_DEV_DEBUG` asked for.
        self.from_environment: Session | None = None
        #: Puts the probes in place. This layer knows nothing else of them.
        self.install_probes: Callable[[Patches], None] = lambda patches: None
        #: Told of the exception that ends these recordings, with the program or a `record` block. A probe sets it.
        self.note_uncaught: Callable[[BaseException, Sequence[Session]], None] = lambda error, sessions: None
        self.patches: Patches | None = None
        #: Rows from while the script was setting up. They wait, as a process that runs no engine writes nothing.
        self._backlog: deque[Callable[[], None]] = deque(maxlen=4096)
        self._exit_hook_pid: int | None = None

    def begin(self, session: Session) -> None:
        """The session touches no file until `start_writing`."""
        with stream.lock:
            self.sessions.append(session)
            self._update()

    def end(self, session: Session, ended: str = "finished", *, at_exit: bool = False) -> None:
        with stream.lock:
            if session not in self.sessions:
                return
            try:
                contained(session.wind_up)()
            finally:
                self.sessions.remove(session)
                self._update()
                session.close(ended, at_exit=at_exit)

    def debug(self, engine_id: int, debugged: Debugged | None) -> None:
        """Record and print more of one engine, or with None, stop that."""
        with stream.lock:
            self.debugged.pop(engine_id, None)
            if debugged is not None:
                self.debugged[engine_id] = debugged
            self._update()
            if debugged is not None:
                self.start_writing()

    def start_writing(self) -> None:
        """Open the files, now that there is something to record. DataLoader workers never do."""
        data = sys.modules.get("torch.utils.data")
        if data is not None and data.get_worker_info() is not None:
            return
        with stream.lock:
            for session in self.sessions:
                session.start()
            if stream.sinks != self._sinks():
                self._update()
                self._close_at_exit()
            if stream.sinks:
                self._flush_backlog()

    def when_writing(self, write: Callable[[], None]) -> None:
        """Write some rows now, or as soon as there are files."""
        self._backlog.append(write)
        if stream.sinks:
            self._flush_backlog()

    @contained
    def _flush_backlog(self) -> None:
        with stream.lock:
            while self._backlog:
                self._backlog.popleft()()

    def _sinks(self) -> tuple[Sink, ...]:
        writing = [session for session in self.sessions if session.is_writing]
        traces = [session.printer for session in writing if session.printer and session.rank == 0]
        return (*writing, *traces, *(debugged.printer for debugged in self.debugged.values()))

    def _update(self) -> None:
        for session in self.sessions:
            session.debugged = {engine: debugged.channels for engine, debugged in self.debugged.items()}
        lanes.connect(self._sinks())
        needed = bool(self.sessions or self.debugged)
        if needed and self.patches is None:
            self.patches = Patches()
            self.install_probes(self.patches)
        elif not needed and self.patches is not None:
            patches, self.patches = self.patches, None
            self._backlog.clear()
            patches.undo()

    def _close_at_exit(self) -> None:
        if self._exit_hook_pid == os.getpid():
            return
        import multiprocessing.util

        if multiprocessing.parent_process() is None:
            atexit.unregister(self._end_all)
            atexit.register(self._end_all)
        else:  # a forked child of multiprocessing skips atexit before Python 3.13
            multiprocessing.util.Finalize(None, self._end_all, exitpriority=-100)
        self._exit_hook_pid = os.getpid()

    def _end_all(self) -> None:
        # At a prompt, or under pytest, `last_value` is merely the last error that was shown.
        interactive = hasattr(sys, "ps1") or "_pytest" in sys.modules
        crashed = getattr(sys, "last_value", None) is not None and not interactive
        if crashed and sys.last_value is not None:
            self.note_uncaught(sys.last_value, self.sessions)
        for session in reversed(self.sessions.copy()):
            self.end(session, "exception" if crashed else "finished", at_exit=True)

    def _after_fork(self) -> None:
        stream.lock = threading.RLock()
        for session in self.sessions:
            session.forget_files()
        lanes.connect([])


active = Active()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=active._after_fork)
