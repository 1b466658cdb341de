"""An asynchronous device, simulated on the steady clock. No GPU has run this code."""

import time

import pytest
from ignite.engine import Events

import event_recorder as er
from event_recorder import analysis
from event_recorder.introspect.torch import devices
from event_recorder.probes import emit
from event_recorder.probes.engine import device_times
from tests.checks.lab import Lab, batches


class Device:
    """Work is queued at once, unless the queue is full, and done in order."""

    def __init__(self):
        self.done_at = 0.0
        self.events = 0

    def launch(self, seconds):
        time.sleep(max(self.done_at - device_times.perf_counter() - 0.15, 0))
        self.done_at = max(self.done_at, device_times.perf_counter()) + seconds

    def wait(self):
        time.sleep(max(self.done_at - device_times.perf_counter(), 0))

    def record_event(self):
        self.events += 1
        self.launch(0)
        return Event(self.done_at)


class Event:
    def __init__(self, at):
        self.at = at

    def query(self):
        return device_times.perf_counter() >= self.at

    def elapsed_time(self, later):
        assert all([self.query(), later.query()]), "CUDA raises here"
        return (later.at - self.at) * 1000


@pytest.fixture
def device(steady_clock, monkeypatch):
    with er.record():  # so that no probe is first imported while a test has replaced a name that it takes
        device = Device()
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    monkeypatch.setattr(devices, "has_started_cuda", lambda: True)
    monkeypatch.setattr(devices, "timing_events", lambda _: device.record_event)
    return device


def train(device, *, on_device=0.09, on_host=0.003, handler=None, fetch=lambda: None):
    """A third of the step's time is its forward pass, and the rest its backward pass."""

    def work(share):
        time.sleep(share * on_host)
        device.launch(share * on_device)

    lab = Lab()
    lab.net.register_forward_hook(lambda *_: work(1 / 3))
    lab.net.head.weight.register_hook(lambda _: work(2 / 3))
    lab.add_event_handler(Events.ITERATION_COMPLETED, handler or (lambda: None))
    with er.record() as recording:
        lab.fit(1, (fetch() or batch for batch in batches(40)))
    return recording


@pytest.mark.parametrize("waiter", ["handler", "fetch"])
def test_a_wait_for_the_device_is_the_steps_time(device, waiter):
    recording = train(device, **{waiter: lambda: device.wait()})
    assert not recording.check().problems
    steps = recording.device_times.dropna(subset="step_ns")
    assert len(steps) >= 39
    assert (steps.step_ns[1:] / 1e9).tolist() == pytest.approx([0.09] * (len(steps) - 1), rel=0.02)
    assert (steps.backward_ns / 1e9).tolist() == pytest.approx([0.06] * len(steps), rel=0.02)
    for frame in (analysis.time_breakdown(recording), analysis.iterations(recording)):
        assert frame.step_s.sum() > 15 * (frame.handlers_s.sum() + frame.data_s.sum())
    assert analysis.handler_times(recording).total_s.sum() < 0.1
    assert "The GPU is the limit" in recording.show()


@pytest.mark.parametrize(("waiter", "kind"), [("handler", "slow-handler"), ("fetch", "slow-data")])
def test_work_that_leaves_the_device_idle_is_still_found(device, waiter, kind):
    recording = train(device, **{waiter: lambda: device.wait() or time.sleep(0.2)})
    assert [(finding.kind, finding.severity) for finding in recording.check().problems] == [(kind, "warning")]
    assert "idle for 7." in recording.show()


def test_a_slow_loader_that_the_device_hides_is_no_fault(device):
    assert not train(device, fetch=lambda: time.sleep(0.05)).check().problems


def test_a_device_that_keeps_up(device):
    assert (
        "The host is the limit" in train(device, on_device=0.001, on_host=0.02, fetch=lambda: time.sleep(0.002)).show()
    )


def test_no_event_is_recorded_while_a_graph_is_captured(device, monkeypatch):
    monkeypatch.setattr(emit, "can_measure", lambda: False)
    assert train(device).device_times.empty
    assert device.events == 0
