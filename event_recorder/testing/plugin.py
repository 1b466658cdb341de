"""The pytest plugin: the `recording` fixture, and short tracebacks. Until a test asks, it loads nothing heavy.

Every pytest in the environment loads this module, so it uses no name that pytest 6 lacks, other than in annotations.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import pytest

if TYPE_CHECKING:
    from event_recorder.recording import Recording

_run_folders: WeakKeyDictionary[pytest.Item, Path] = WeakKeyDictionary()
_failed: WeakSet[pytest.Item] = WeakSet()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "recording(**options): arguments of event_recorder.record for the fixture")


@pytest.fixture
def recording(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Recording]:
    """A live recording of this test alone. It is kept if the test fails, and a fault of the recorder's own raises."""
    from event_recorder import record
    from event_recorder.runtime import faults

    marker = request.node.get_closest_marker("recording")
    folder = tmp_path_factory.mktemp("recording")
    was_strict, faults.strict = faults.strict, True
    try:
        with record(**{"directory": folder, **(marker.kwargs if marker else {})}) as made:
            _run_folders[request.node] = made.path
            yield made
    finally:
        faults.strict = was_strict
    if request.node not in _failed:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    tracebacks, full = sys.modules.get("event_recorder.live.tracebacks"), call.excinfo
    if full is not None and tracebacks is not None and tracebacks.are_short() and not item.config.option.fulltrace:
        with tracebacks.shortened(full.value):
            call.excinfo = type(full).from_exc_info((full.type, full.value, full.value.__traceback__ or full.tb))
            outcome = yield
        call.excinfo = full  # for --pdb
    else:
        outcome = yield
    report = outcome.get_result()
    if report.failed and item in _run_folders and call.when != "teardown":
        _failed.add(item)
        path = _run_folders[item]
        section = "event recording", f"Kept in {path}\nLook at it with: event-recorder trace {path}"
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection(*section)
        else:
            report.sections.append(section)
