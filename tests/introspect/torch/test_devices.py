"""There is no accelerator here, so its module in torch is replaced, and asked about devices by name."""

from types import SimpleNamespace

import torch

from event_recorder.introspect.torch.devices import accelerators_of, memory_of, rng_state_of


def on(name):
    return SimpleNamespace(is_cpu=False, device=torch.device(name))


def test_the_devices_of_a_model():
    tensors = [torch.ones(1), on("cuda:2"), torch.ones(1, device="meta"), on("cuda:1"), on("cuda:2")]
    assert accelerators_of(tensors) == [torch.device("cuda:2"), torch.device("cuda:1")]


def test_memory_is_that_of_the_named_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10**device.index)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 2 * 10**device.index)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 7)
    assert memory_of(map(torch.device, ["cuda:1", "cuda:2"])) == (110, 220)
    assert memory_of([torch.device("mps")]) == (7, None)
    assert memory_of([torch.device("xla:0")]) is memory_of([]) is None


def test_rng_state_is_that_of_the_named_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.ByteTensor([device.index]))
    assert rng_state_of(torch.device("cuda:3")) == b"\x03"
    assert rng_state_of(torch.device("xla:0")) is None
    before = rng_state_of(torch.device("cpu"))
    assert rng_state_of(torch.device("cpu")) == before
    torch.rand(1)
    assert rng_state_of(torch.device("cpu")) != before
