"""The moments at which a probe is called."""

import contextlib
from dataclasses import fields

import pytest
import torch
from ignite.engine import Engine

import event_recorder as er
from event_recorder.probes.hooks import Probe, register
from event_recorder.probes.moments import Moments
from event_recorder.runtime.active import active
from event_recorder.schema import Channel


def listener(heard, channel=Channel.OPTIM):
    def method(moment):
        return lambda self, *_: heard.append(moment)

    return type("Listener", (Probe,), {"channel": channel, **{m.name: method(m.name) for m in fields(Moments)}})


def train(fails=False):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(engine, batch):
        weight.sum().backward()
        optimizer.step()
        return 1 / (not fails)

    with contextlib.suppress(ZeroDivisionError):
        return Engine(step).run([0]).output


@pytest.mark.parametrize("fails", [False, True])
def test_moments_come_in_the_order_of_the_run(recording, fails):
    register(active.patches, listener(heard := []))
    train(fails)
    left_out = {"after_step", "epoch_ended", "run_completed"} if fails else {"step_failed", "incident"}
    left_out.add("fetch_failed")
    assert heard == [moment.name for moment in fields(Moments) if moment.name not in left_out]


def test_a_probe_whose_channel_is_off_hears_nothing(recording):
    register(active.patches, listener(heard := [], Channel.UPDATES))
    train()
    assert heard == []


def test_a_failing_probe_stops_neither_training_nor_the_others(monkeypatch, capsys):
    class Broken(Probe):
        channel = Channel.OPTIM

        def before_step(self, batch):
            raise KeyError("broken")

    monkeypatch.setattr("event_recorder.runtime.faults.strict", False)
    with er.record() as recording:
        register(active.patches, Broken)
        register(active.patches, listener(heard := []))
        assert train() == 1
    assert "before_step" in heard
    assert "Broken.before_step failed at iteration 1" in capsys.readouterr().err
    assert len(recording.gaps()) == 1
