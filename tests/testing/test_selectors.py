import enum
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EarlyStopping, ModelCheckpoint, Timer
from ignite.metrics import Accuracy, Metric, Precision

import event_recorder as er
from event_recorder.testing import handler, optimizer_step, state_change, step
from tests.support import ProgressBar, idle, recorded


@pytest.fixture(scope="module")
def twenty_steps():
    return recorded(lambda: Engine(idle).run(range(4), 5))


numbers = st.integers(-3, 25)
ranges = st.builds(range, numbers, numbers, st.sampled_from([-2, -1, 1, 2, 3])).filter(len)


@settings(max_examples=30)
@given(chosen=st.lists(numbers | ranges, min_size=1, max_size=3))
def test_lists_and_ranges_choose_what_python_would(twenty_steps, chosen):
    expected = {number for item in chosen for number in (item if isinstance(item, range) else [item])}
    assert twenty_steps.count(step(iteration=chosen)) == len(expected & set(range(1, 21)))


@pytest.mark.parametrize(
    ("epoch", "steps"), [(range(2, 10**30), 16), ("1, 4-5", 12), ({1, 2}, 8), (np.arange(3), 8), (np.int64(2), 4)]
)
def test_epochs_as_people_give_them(twenty_steps, epoch, steps):
    assert twenty_steps.count(step(epoch=epoch)) == steps


@pytest.mark.parametrize("epoch", [[], range(3, 1), 1.5, "first", [1, None]], ids=repr)
def test_epochs_that_could_match_nothing_are_refused(epoch):
    with pytest.raises(er.SettingError, match="epoch"):
        step(epoch=epoch)


def test_an_attached_object_stands_for_its_own_handlers(recording, capsys):
    evaluator = Engine(lambda engine, batch: (torch.eye(2), torch.arange(2)))
    accuracy, other, unused, timer, bar = Accuracy(), Accuracy(), Accuracy(), Timer(), ProgressBar()
    accuracy.attach(evaluator, "accuracy")
    other.attach(evaluator, "other")
    timer.attach(evaluator, step=Events.ITERATION_COMPLETED)
    bar.attach(evaluator)
    evaluator.run(range(3))

    recording.assert_count(handler(accuracy), 1 + 3 + 1)
    recording.assert_count(handler(timer, event=Events.ITERATION_COMPLETED), 3)
    recording.assert_count(handler(bar, event=Events.ITERATION_COMPLETED), 3)
    last = Events.EPOCH_COMPLETED
    recording.assert_order(handler(accuracy, event=last), handler(other, event=last), handler(bar, event=last))
    with pytest.raises(AssertionError, match=r"(?s)came before.*Accuracy\.completed: attached at"):
        recording.assert_order(handler(other, event=last), handler(accuracy, event=last))
    with pytest.raises(AssertionError, match="This Accuracy is not in the recording, though another"):
        recording.assert_never(handler(unused))


def test_a_class_stands_for_all_its_instances_even_when_they_are_gone(tmp_path):
    def program():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine = Engine(lambda engine, batch: optimizer.step() or (torch.eye(2), torch.arange(2)))
        for name, metric in {"first": Accuracy(), "second": Accuracy(), "precision": Precision()}.items():
            metric.attach(engine, name)
        engine.add_event_handler(Events.COMPLETED, Checkpoint({"model": model}, tmp_path / "a"))
        engine.add_event_handler(Events.COMPLETED, ModelCheckpoint(tmp_path / "b"), {"model": model})
        engine.run(range(3))

    recording = recorded(program)
    recording.assert_count(handler(Checkpoint), 2)
    recording.assert_count(handler(ModelCheckpoint), 1)
    recording.assert_count(handler(Accuracy, event=Events.ITERATION_COMPLETED), 2, each="iteration")
    recording.assert_count(handler(Metric, event=Events.EPOCH_COMPLETED), 3)
    recording.assert_count(optimizer_step(torch.optim.Optimizer), 3)
    with pytest.raises(AssertionError, match=r"(?s)came before.*ModelCheckpoint: attached at"):
        recording.assert_order(handler(Checkpoint), handler(Metric))
    with pytest.raises(AssertionError, match="no handler called 'EarlyStopping'"):
        recording.assert_never(handler(EarlyStopping))
    with pytest.raises(er.SettingError, match="give the object itself"):
        handler(ProgressBar)


Phase = enum.Enum("Phase", "WARMUP DECAY")
Split = enum.Enum("Split", {"TRAIN": "train", "TEST": "test"}, type=str)
#: A value that the state is given, a value that equals it, and a value that does not.
VALUES = {
    "flag": (True, True, False),
    "numpy_flag": (np.True_, True, False),
    "count": (10**7, np.int64(10**7), 10**7 + 1),
    "rate": (0.1 * 0.1, 0.01, 0.0100001),
    "score": (torch.tensor(0.1), 0.1, 0),
    "zero": (0, 0.0, 1e-30),
    "best": (math.inf, math.inf, -math.inf),
    "loss": (torch.tensor(math.nan), math.nan, math.inf),
    "stage": ("it's 1", "it's 1", "it's"),
    "digit": ("1", "1", 1),
    "nothing": (None, None, "None"),
    "phase": (Phase.WARMUP, Phase.WARMUP, Phase.DECAY),
    "split": (Split.TRAIN, Split.TRAIN, "test"),
}
SUMMARISED = {"api_key": "hunter2", "note": "long " * 50, "output": "a sample"}


@pytest.fixture(scope="module")
def values_set():
    def program():
        engine = Engine(idle)
        values = {key: given for key, (given, _, _) in VALUES.items()} | SUMMARISED
        engine.add_event_handler(Events.COMPLETED, lambda: vars(engine.state).update(values))
        engine.run([0])

    return recorded(program)


@pytest.mark.parametrize("key", VALUES)
def test_a_change_to_a_value(values_set, key):
    _, equal, other = VALUES[key]
    values_set.assert_count(state_change(key, to=equal), 1)
    values_set.assert_never(state_change(key, to=other))


def test_a_change_to_another_value_fails_with_the_values_that_were_taken(values_set):
    with pytest.raises(AssertionError, match=r"state_change\(phase, to=DECAY\) 1 time.*\nphase changed to WARMUP\."):
        values_set.assert_count(state_change("phase", to=Phase.DECAY), 1)


@pytest.mark.parametrize("key", SUMMARISED)
def test_a_value_that_was_not_recorded_whole_proves_nothing(values_set, key):
    with pytest.raises(AssertionError, match="was recorded only as"):
        values_set.assert_never(state_change(key, to=SUMMARISED[key]))


@pytest.mark.parametrize("value", [[1], torch.ones(2), object()], ids=["list", "tensor", "object"])
def test_a_value_that_cannot_be_compared_is_refused(value):
    with pytest.raises(er.SettingError, match="to must be a number"):
        state_change("best", to=value)


def test_state_changes(recording):
    trainer, evaluator = Engine(idle), Engine(idle)
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(2, lambda engine: 0.0, trainer))

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        trainer.state.metrics["score"] = min(trainer.state.epoch, 2)
        evaluator.run([0])

    trainer.run([0], 9)
    recording.assert_count(state_change("metrics.score"), 2)
    recording.assert_never(state_change("state.metrics.score", epoch=3))
    recording.assert_count(state_change("should_terminate", engine=trainer, epoch=3), 1)
    recording.assert_never(state_change("should_terminate", engine=evaluator))
    recording.assert_order(handler(validate), state_change("metrics.score"), state_change("should_terminate"))
    with pytest.raises(AssertionError, match=r">     should_terminate = True"):
        recording.assert_never(state_change("should_terminate"))
    with pytest.raises(AssertionError, match=r"no state key called 'score'. Did you mean metrics\.score"):
        recording.assert_never(state_change("score"))


@pytest.mark.parametrize("epochs", [2, 120])
@pytest.mark.parametrize("each", [None, "epoch"])
def test_an_order_keeps_to_its_engine_however_often_that_ran(recording, epochs, each):
    trainer, validator, tester = Engine(idle), Engine(idle), Engine(idle)
    log_validation = validator.on(Events.EPOCH_COMPLETED)(lambda: None)
    log_test = tester.on(Events.EPOCH_COMPLETED)(lambda: None)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: (validator.run([0]), tester.run([0])))
    trainer.run([0], epochs)

    recording.assert_order(handler(log_validation), handler(log_test), engine=trainer, each=each)
    with pytest.raises(AssertionError, match="did not occur after"):
        recording.assert_order(handler(log_validation), handler(log_test), engine=validator, each=each)


def test_a_handler_that_raised_was_not_never_called(recording):
    def upload():
        raise ConnectionError

    trainer = Engine(idle)
    trainer.add_event_handler(Events.COMPLETED, upload)
    with pytest.raises(ConnectionError):
        trainer.run([0])
    recording.assert_count(handler(upload), 0)
    with pytest.raises(AssertionError, match=r"handler\(upload, status=raised\) never, but found it 1 time"):
        recording.assert_never(handler(upload))


@pytest.mark.parametrize(("inner_epochs", "expected"), [(1, [0, 1, 1]), (2, [2, 2, 0])])
def test_an_evaluator_is_in_its_trainers_epoch_and_an_inner_training_in_its_own(recording, inner_epochs, expected):
    def save():
        pass

    trainer, inner = Engine(idle), Engine(idle)
    inner.add_event_handler(Events.EPOCH_COMPLETED, save)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(after=1), lambda: inner.run([0], inner_epochs))
    trainer.run([0], 3)
    assert [recording.count(handler(save, epoch=epoch)) for epoch in (1, 2, 3)] == expected
    assert [recording.count(step(engine=inner, epoch=epoch)) for epoch in (1, 2, 3)] == expected


def test_a_function_selects_its_partials(recording):
    def log(tag):
        pass

    trainer = Engine(idle)
    for tag in "ab":
        trainer.add_event_handler(Events.COMPLETED, functools.partial(log, tag=tag))
    trainer.run([0])
    recording.assert_count(handler(log), 2)
