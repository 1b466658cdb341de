"""The status with which a process exits. Python tells that to none of its own hooks, but glibc does."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path


def write_at_exit(path: Path) -> None:
    """Have the C library write the status to a file, as one byte. Other libraries than glibc write nothing."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "on_exit"):
        return
    libc.fopen.restype = ctypes.c_void_p
    if file := libc.fopen(os.fsencode(path), b"wb"):
        # It calls `fputc(status, file)`, and then flushes all files. Python has shut down by then.
        libc.on_exit(libc.fputc, ctypes.c_void_p(file))


def read(path: Path) -> int:
    """-1 if no status was written."""
    with suppress(OSError, IndexError):
        return path.read_bytes()[-1]
    return -1
