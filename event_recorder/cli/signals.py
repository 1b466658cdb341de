"""Running a program so that it gets each signal meant for the launcher, and gets it once."""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
_POLL_S = 0.05
#: How long a signal to the whole group may take to end the canary, on a busy machine.
_DELIVERY_S = 0.25


class Exit(NamedTuple):
    #: As a shell gives it: 128 and the number for a signal.
    status: int
    #: The signal that ended the program, if the launcher was sent it too.
    shared_signal: int | None


def run_to_end(command: Sequence[str], variables: Mapping[str, str], stdout: int | None = None) -> Exit:
    """The program stays in our process group, so that it keeps the terminal and a kill of the group reaches it."""
    received = set()
    with _catching_signals() as pending, closing(_Canary()) as canary:
        program = subprocess.Popen(command, env=variables, stdout=stdout, close_fds=False)
        while program.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                program.wait(_POLL_S)
            while pending:
                number = pending.popleft()
                received.add(number)
                if program.poll() is None and not canary.was_signalled_with(program):
                    program.send_signal(number)
    if program.returncode >= 0:
        return Exit(program.returncode, None)
    number = -program.returncode
    return Exit(128 + number, number if number in received else None)


def die_of(number: int) -> None:
    """A shell leaves a loop on Ctrl-C only if its child died of the signal."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def _catching_signals() -> Iterator[deque[int]]:
    pending: deque[int] = deque()
    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, must stay so for the program to inherit that.
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda caught, _: pending.append(caught)) for number in numbers}
    try:
        yield pending
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class _Canary:
    """An idle process in our group, which dies of any signal that the whole group is sent.

    Ctrl-C and batch schedulers signal the group, and `kill` the launcher alone. Passing on the first kind would give
    the program a second signal while it saves its checkpoint.
    """

    def __init__(self) -> None:
        self._process = None if sys.platform == "win32" else self._start()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={"PATH": os.defpath})

    def was_signalled_with(self, program: "subprocess.Popen[bytes]") -> bool:
        if self._process is None:  # a Windows console signals all its processes
            return True
        try:
            self._process.wait(_DELIVERY_S)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._process = self._start()
        return os.getpgid(program.pid) == os.getpgrp()

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()
