import os

import pytest

from event_recorder.stats import kernel


@pytest.fixture
def compiled():
    """Without the kernel the test is skipped, except in CI."""
    if not kernel.is_available and not os.environ.get("CI"):
        pytest.skip("the kernel is not built: run `python hatch_build.py`")
    assert kernel.is_available


@pytest.fixture(params=["kernel", "numpy", "device"])
def path(request, monkeypatch):
    """Runs a test on each way of computing statistics. CPU tensors stand in for a device's."""
    if request.param == "kernel":
        request.getfixturevalue("compiled")
    elif request.param == "numpy":
        monkeypatch.setattr(kernel, "is_available", False)
    else:
        monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    return request.param
