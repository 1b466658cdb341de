"""Numbers on their way from a device. CPU tensors stand in for the device's, and fakes for its events."""

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping

import event_recorder as er
from event_recorder.probes import emit
from event_recorder.probes.data import tensors
from tests.support import rows

ASSERT = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"


class Device:
    """Its copies arrive when the test says so, and it learns of that late, as the host does."""

    def __init__(self):
        self.copies, self.has_failed, self.waits = [], False, 0

    def start_copy(self, source):
        self.query()
        target = torch.full_like(source, emit._NOT_YET)
        self.copies.append((target, source))
        return emit._Copy(target, self)

    def deliver(self):
        for target, source in self.copies:
            target.copy_(source)

    def query(self):
        if self.has_failed:
            raise RuntimeError(ASSERT)
        return False

    def synchronize(self):
        self.query()
        self.waits += 1
        self.deliver()


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr("event_recorder.introspect.torch.tensors.HOST_DEVICES", set())
    monkeypatch.setattr(emit, "_start_copy", device.start_copy)
    return device


def test_nothing_waits_for_a_slow_device_until_the_run_ends(device, recording):
    waits = []
    Engine(lambda engine, batch: waits.append(device.waits)).run(torch.arange(8.0).view(4, 2))
    assert waits == [0] * 4
    assert rows(recording.tensors, "max") == [1, 3, 5, 7]


def test_after_a_device_side_assert_what_had_arrived_is_kept(device, capsys, recwarn):
    def step(engine, batch):
        if engine.state.iteration == 3:
            device.deliver()
        if engine.state.iteration == 4:
            device.has_failed = True
            raise RuntimeError(ASSERT)

    with er.record() as recording, pytest.raises(RuntimeError, match="device-side assert"):
        Engine(step).run(torch.arange(8.0).view(4, 2))
    assert rows(recording.tensors, "iteration", "max") == [(1, 1), (2, 3), (3, None), (4, None)]
    said = capsys.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert "the device failed at iteration 4 or before: CUDA error: device-side assert triggered" in said
    assert "goes on" not in said


def test_metrics_and_scores_that_live_on_a_device_get_their_numbers(device, recording):
    trainer = Engine(lambda engine, batch: None)

    @trainer.on(Events.EPOCH_COMPLETED)
    def measure(engine):
        engine.state.metrics["loss"] = torch.tensor(8.0) / 2**engine.state.epoch

    trainer.add_event_handler(Events.EPOCH_COMPLETED, EarlyStopping(2, lambda e: e.state.metrics["loss"], trainer))
    trainer.run([0], max_epochs=9)
    assert rows(recording.state_changes.query("key == 'metrics.loss'"), "after_number") == [4, 2, 1]
    assert rows(recording.metrics, "value") == [4, 2, 1]
    assert rows(recording.stopping_scores, "score", "score_source") == [(n, "metrics.loss") for n in (4, 2, 1)]


@pytest.fixture
def reads(monkeypatch):
    """Notes each read of a batch of 100 values or more, while an accelerator is in use."""
    noted, measure = [], tensors.measure

    def noting(items, columns):
        noted.extend("read" for item in items if torch.is_tensor(item) and item.numel() >= 100)
        return measure(items, columns)

    monkeypatch.setattr(emit, "has_used_device", True)
    monkeypatch.setattr(tensors, "LARGE", 100)
    monkeypatch.setattr(tensors, "measure", noting)
    tensors._plan.cache_clear()
    yield noted
    tensors._plan.cache_clear()


def test_a_large_batch_is_read_once_the_device_has_work(reads, recording):
    weight = torch.ones(1, requires_grad=True)

    def step(engine, batch):
        reads.append("forward")
        (weight * 2).backward()
        reads.append("item")

    Engine(step).run([(torch.arange(100.0) + n, torch.tensor([n, n])) for n in range(3)])
    assert reads == ["read", "forward", "item", *["forward", "read", "item"] * 2]
    assert rows(recording.tensors, "iteration", "max") == [(1, 99), (1, 0), (2, 100), (2, 1), (3, 101), (3, 2)]


@pytest.mark.parametrize(("first_changed", "means"), [(1, [1, 1, 1, 1]), (3, [1, 1, None, 1])])
def test_a_batch_that_the_step_changes_never_shows_the_changed_values(reads, recording, first_changed, means):
    def step(engine, batch):
        if engine.state.iteration >= first_changed:
            batch.div_(255)

    Engine(step).run([torch.ones(100) for _ in range(4)])
    assert rows(recording.tensors, "mean") == means


def test_tensors_on_a_lazy_device_are_left_alone(script, tmp_path):
    source = """
        import torch, torch._lazy.metrics, torch._lazy.ts_backend
        from ignite.engine import Engine
        torch._lazy.ts_backend.init()
        Engine(lambda engine, batch: (batch.to("lazy") * 2).sum()).run([torch.ones(3)] * 3)
        print(sorted(torch._lazy.metrics.counter_names()))
    """
    assert script(source).stdout == script(source, on=None).stdout
    recording = er.load(tmp_path / "ignite_debug")
    assert rows(recording.tensors.query("source == 'output'"), "device", "mean") == [("lazy:0", None)] * 3
    assert "tensors on XLA" in rows(recording.blind_spots, "what")
