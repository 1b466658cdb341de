"""A clock for tests of what is concluded from times.

With torch loaded, one garbage collection takes 0.2 s, and a busy machine stalls for longer. On this clock, only
sleeping takes time.
"""

import subprocess
import time
from types import SimpleNamespace

import pytest

_READERS = (
    "runtime.stream.perf_counter",
    "runtime.lanes.perf_counter",
    "runtime.rows.perf_counter",
    "probes.engine.dispatch.perf_counter",
    "probes.engine.device_times.perf_counter",
)


@pytest.fixture
def steady_clock(monkeypatch):
    """`time.sleep` returns at once, and moves the recorder's clock on by exactly that much."""
    now = time.perf_counter()

    def sleep(seconds):
        nonlocal now
        now += seconds

    def read():
        sleep(1e-6)  # no two readings are equal
        return now

    for reader in _READERS:
        monkeypatch.setattr(f"event_recorder.{reader}", read)
    monkeypatch.setattr(subprocess, "time", SimpleNamespace(sleep=time.sleep))  # it waits for real processes
    monkeypatch.setattr(time, "sleep", sleep)
