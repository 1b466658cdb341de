import sys
import time

import pytest
import torch
from ignite.engine import Engine, Events

import event_recorder as er
from tests.support import idle, needs, rows, validated_training


def test_disabled_it_does_nothing():
    recorder = er.get_recorder()
    assert recorder.track_event("x") is recorder.track_load_dataloader_call("train", [[1]]) is None
    assert (recorder.enabled, recorder.events, recorder.train_dataloader_calls, recorder.count_events("x")) == (
        False,
        [],
        [],
        0,
    )


def test_enabled_only_gates_any_method():
    class Tool:
        enabled = False

        @er.enabled_only
        def work(self, n):
            return n + 1

    tool = Tool()
    assert tool.work(1) is None
    tool.enabled = True
    assert tool.work(1) == 2


@needs("torch", "2.3", "`torch.compiler.is_compiling`")
def test_inside_a_compiled_function_it_is_disabled(recording):
    recorder = er.get_recorder()

    def total(values):
        recorder.track_event("summed")
        recorder.track_load_dataloader_call("train", [[1]])
        return values.sum(), recorder.enabled

    assert torch.compile(total, backend="eager", fullgraph=True)(torch.ones(2)) == (2, False)
    assert total(torch.ones(2)) == (2, True)
    assert (recorder.count_events("summed"), len(recorder.train_dataloader_calls)) == (1, 1)


def test_tracked_values_come_back_decoded(recording):
    class Broken:
        def __repr__(self):
            raise RuntimeError

    recorder, value = er.get_recorder(), {"a": [1, 2.5, None]}
    recorder.track_event("swap", value, global_rank=3, comment="new \udc80teacher")
    value["a"].clear()
    for other in ("3", Broken(), list(range(10**6)), 0):
        recorder.track_event("swap_back", other)
    first, text, broken, long, zero = recorder.events
    assert first.pop("timestamp") == pytest.approx(time.time(), abs=60)
    assert first == {
        "event": "swap",
        "value": {"a": [1, 2.5, None]},
        "global_rank": 3,
        "local_rank": 0,
        "comment": "new \\udc80teacher",
    }
    assert (text["value"], zero["value"], long["value"]) == ("3", 0, "[0, 1, 2, 3, 4, 5, ...]")
    assert "Broken" in broken["value"]
    recorder.events.clear()
    assert (recorder.count_events("swap"), recorder.count_events("swa"), len(recording.events)) == (1, 0, 5)


def test_dataloader_lists(recording):
    recorder, test_evaluator, evaluator = er.get_recorder(), Engine(idle), Engine(idle)
    recorder.track_load_dataloader_call("Val_test_loader", [[1, 2], iter([])])
    recorder.track_load_dataloader_call("pretrain", range(7))
    test_evaluator.run([1])
    evaluator.run([1, 2, 3])
    assert recorder.val_dataloader_calls == [
        {"global_step": 0, "epoch": None, "num_loaders": 2, "lengths": [2, -1], "name": "Val_test_loader"},
        {"global_step": 0, "epoch": 0, "num_loaders": 1, "lengths": [3], "name": "evaluator"},
    ]
    assert [call["name"] for call in recorder.test_dataloader_calls] == ["test_evaluator"]
    assert [call["lengths"] for call in recorder.train_dataloader_calls] == [[7]]
    assert len(recorder.dataloader_sequence_calls) == 4
    assert recorder.count_events(Events.ITERATION_COMPLETED) == 4


def test_nested_recordings_each_get_their_own_channels():
    recorder = er.get_recorder()
    with er.record(level="events") as outer:
        recorder.track_event("before")
        with er.record(level=" Grads, DATA ") as inner:
            validated_training(epochs=1)
            assert recorder.count_events("before") == 0
        assert recorder.count_events("before") == 1
    assert outer.sequence() == ["before", *inner.sequence()]
    assert rows(outer.handlers, "handler", "iteration") == rows(inner.handlers, "handler", "iteration")
    assert (len(outer.grad_stats), len(inner.grad_stats), set(inner.tensors.source)) == (0, 32, {"batch"})


def test_record_undoes_every_patch():
    owners = [
        Engine,
        torch.autograd,
        torch.optim.Optimizer,
        torch.optim.lr_scheduler.StepLR,
        torch.optim.lr_scheduler.LRScheduler,
        getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler,
    ]
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks

    def everything():
        # A patch's route stays among its module's globals, as another thread may be about to read it.
        names = [
            {key: value for key, value in vars(owner).items() if "_event_recorder_" not in key} for owner in owners
        ]
        return names, dict(hooks), sys.excepthook, list(sys.meta_path)

    validated_training()
    before = everything()
    with pytest.raises(KeyError), er.record():  # noqa: PT012
        validated_training()
        assert everything() != before
        raise KeyError
    assert everything() == before


def test_temporary_storage_lasts_as_long_as_the_recording():
    with er.record() as recording:
        Engine(idle).run([0])
    path = recording.path
    assert len(recording.steps) == 1
    del recording
    assert not path.exists()


def test_each_block_gets_a_new_run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for count in (1, 2):
        with er.record("~/my runs") as recording:
            Engine(idle).run(range(count))
    assert len(list((tmp_path / "my runs").glob("*/steps"))) == 2
    assert er.load("~/my runs").path == recording.path


@pytest.mark.parametrize("options", [{"level": "gradz"}, {"level": 4}, {"every": 0}, {"skip": "a#x"}])
def test_bad_arguments_raise(options):
    with pytest.raises(er.SettingError, match="such as"), er.record(**options):
        pytest.fail("the block ran")


def test_a_fault_of_the_recorder_warns_once_or_raises(monkeypatch, capsys):
    from event_recorder.probes.data import tensors
    from event_recorder.runtime import faults

    monkeypatch.setattr(tensors, "walk", lambda *_: 1 / 0)
    with pytest.raises(er.RecorderError, match="ZeroDivisionError"), er.record():
        Engine(idle).run(["a"])
    monkeypatch.setattr(faults, "strict", False)
    capsys.readouterr()
    with er.record() as recording:
        assert Engine(idle).run("abc").iteration == 3
    assert capsys.readouterr().err.count("warning") == 1
    assert len(recording.steps) == 3
    assert "incomplete: summarising the batch failed at iteration 1" in recording.gaps()[0]
