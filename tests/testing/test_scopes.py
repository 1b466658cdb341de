"""`assert_followed_by` and `assert_count(each=)`, against what plain Python says of the same sequence."""

import re
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.testing import handler, step
from tests.support import idle, recorded


def tracked(batches):
    """One iteration for each string, which tracks an event for each letter."""

    def track(engine, letters):
        for letter in letters:
            er.get_recorder().track_event(letter)

    return recorded(lambda: Engine(track).run(batches), level="events")


def outcome(holds, failure):
    return nullcontext() if holds else pytest.raises(AssertionError, match=failure)


@settings(max_examples=25)
@given(st.lists(st.text("ab", max_size=3), max_size=3), st.permutations("ab"), st.integers(0, 2))
def test_assertions_agree_with_the_sequence(batches, both, n):
    batches = [*batches, "".join(both)]
    recording = tracked(batches)
    alone = re.findall("a(?!b)", "".join(batches))
    with outcome(not alone, f"It broke {len(alone)} of"):
        recording.assert_followed_by("a", "b")
    wrong = [iteration for iteration, letters in enumerate(batches, 1) if letters.count("a") != n]
    with outcome(not wrong, rf"first broke in epoch 1, iteration {min(wrong, default=0)} .* wrong in {len(wrong)} of"):
        recording.assert_count("a", n, each="iteration")


def test_a_count_in_each_epoch_is_not_a_total(recording):
    trainer, evaluator = Engine(idle), Engine(idle)
    validate = trainer.on(Events.EPOCH_COMPLETED(once=1) | Events.EPOCH_STARTED(once=1))(lambda: evaluator.run([0]))
    trainer.run(range(3), 2)

    recording.assert_count(handler(validate), 2)
    with pytest.raises(AssertionError, match="first broke in epoch 1 of trainer: it occurred 2 times"):
        recording.assert_count(handler(validate), 1, each=" Epoch")
    with pytest.raises(AssertionError, match="first broke in epoch 2 of trainer: it occurred 0 times"):
        recording.assert_count(handler(validate), 2, each="epoch")
    recording.assert_count(step(), 1, each="epoch", engine=evaluator)
    with pytest.raises(er.SettingError, match="give it to the selector"):
        recording.assert_count(step(), 2, engine=evaluator)
    with pytest.raises(er.SettingError, match="each must be"):
        recording.assert_count(step(), 2, each="step")


def test_each_rank_is_judged_alone(job, tmp_path):
    source = """
        import os
        from ignite.engine import Engine, Events
        trainer = Engine(lambda engine, batch: None)
        def save():
            pass
        if os.environ["RANK"] == "0":
            trainer.add_event_handler(Events.EPOCH_COMPLETED, save)
        trainer.run(range(3), 2)
    """
    job(source)
    recording = er.load(tmp_path / "ignite_debug")
    recording.assert_count(step(), 3, each="epoch")
    recording.assert_followed_by(handler("save", epoch=2), Events.COMPLETED)
    with pytest.raises(AssertionError, match=r"On rank 1:\nIt first broke in epoch 1"):
        recording.assert_count(handler("save"), 1, each="epoch")
    with pytest.raises(AssertionError, match=r"On rank 1:\n.*before the next event\(EPOCH_COMPLETED\), at epoch 2"):
        recording.assert_followed_by(Events.EPOCH_COMPLETED, handler("save"))
