"""`engine.debug`, the live trace and progress lines."""

import logging
import re

import pytest
from ignite.engine import Engine, Events

import event_recorder as er
from tests.support import TRAINING, idle, recorded, rows, validated_training

VALIDATED = (
    TRAINING
    + """
evaluator = Engine(lambda engine, batch: batch[0].mean())
@trainer.on(Events.EPOCH_COMPLETED)
def validate():
    trainer.state.score = evaluator.run(loader[:4]).output.item()
"""
)


def test_the_live_trace_is_the_one_that_the_recording_gives(script, tmp_path, cli):
    live = script(VALIDATED + "trainer.run(loader, 2)", PRINT=" Trace", LEVEL="all").stderr.splitlines()[:-1]
    assert live == cli("trace", tmp_path / "ignite_debug")[1].splitlines()
    text = "\n".join(live)
    for expected in (
        r"^ITERATION_STARTED  trainer, epoch 1, iteration 1$",
        r"^    batch.0: float32\[8, 4\] cpu  -",
        r"^    SGD step  lr 0.05$",
        r"^    gradients  norm \d",
        r"^    updates  norm \d",
        r"^    output.loss: float = \d",
        r"^\.\.\. iterations 2-10 \(x 9\) like the one before$",
        r"^  validate  \(train.py:\d+\)\n(.*\n)+    STARTED  evaluator(.*\n)+    sets score: \(unset\) -> ",
    ):
        assert re.search(expected, text, re.MULTILINE), expected


def test_the_trace_is_chosen_by_engine_event_handler_and_iteration(cli):
    recording = recorded(validated_training)

    def trace(*options):
        return cli("trace", recording.path, *options)[1]

    assert trace("--all").count("ITERATION_COMPLETED") == 20 > 2 * trace().count("ITERATION_COMPLETED")
    assert set(re.findall(r"trainer, epoch 1, iteration (\d+)", trace("--iterations", "2, 4-5"))) == {"2", "4", "5"}
    assert "trainer," not in trace("--engine", "evaluator")
    assert trace("--engine", "evaluator").count("Accuracy.completed") == 2
    assert [line.split()[0] for line in trace("--event", "started").splitlines()] == ["STARTED"] * 3
    assert trace("--handler", "trainer:val*#16").splitlines()[0] == "EPOCH_COMPLETED  trainer, epoch 2, iteration 16"


def test_a_users_text_cannot_steer_the_terminal(recording, cli):
    er.get_recorder().track_event("a\x1b[2Jb", comment="one\ntwo")
    assert cli("trace", recording.path)[1] == "a\\x1b[2Jb  one\\ntwo\n"


def test_engine_debug_records_and_prints_one_engine_until_it_is_stopped(script, tmp_path):
    source = """
import event_recorder as er
assert not hasattr(Engine, "debug")
er.install()
trainer.debug(level=Engine.DEBUG_EVENTS | Engine.DEBUG_OUTPUT | Engine.DEBUG_GRADS)
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=12), lambda: trainer.debug(level=0))
trainer.run(loader, 2)
"""
    printed = script(VALIDATED + source, on=None).stderr
    assert (printed.count("output.loss"), printed.count("gradients  norm")) == (12, 12)
    assert not re.search("batch.0|SGD step|evaluator,|iteration 13", printed)
    recording = er.load(tmp_path / "ignite_debug")
    assert rows(recording.steps, "engine") == ["trainer"] * 12
    assert (len(recording.grad_stats), set(recording.tensors.source)) == (48, {"output"})


def test_debug_prints_through_the_engines_logger_into_the_active_recording(caplog):
    loud, quiet = Engine(lambda engine, batch: 2.5), Engine(lambda engine, batch: 2.5)
    loud.logger = logging.getLogger("experiment")
    with er.record(level="events") as recording:
        er.debug(loud, "output")
        loud.run([0])
        quiet.run([0])
        er.debug(loud, 0)
    assert [(r.name, r.message.strip()) for r in caplog.records if "output" in r.message] == [
        ("experiment", "output: float = 2.5")
    ]
    assert rows(recording.tensors, "engine", "mean") == [("loud", 2.5)]


def test_debug_refuses_what_is_no_engine_or_level():
    with pytest.raises(TypeError, match="needs an Ignite engine"):
        er.debug("trainer")
    with pytest.raises(er.SettingError, match="'grad' is not"):
        er.debug(Engine(idle), "grad")


def test_progress_counts_alike_in_every_epoch_and_without_a_length(script):
    source = """
trainer.state.tokens = 7
trainer.run(loader, 3)
streamer = Engine(lambda engine, batch: 1.5)
streamer.run(iter(range(6)))
"""
    printed = script(TRAINING + source, PRINT="progress:4", PRINT_STATE="tokens").stderr
    assert re.findall(r"trainer: Epoch \[(\d)/3\]  \[(\d+/10)\]", printed) == [
        (epoch, f"{done}/10") for epoch in "123" for done in (4, 8, 10)
    ]
    line = r"\[4/10\]:  ETA: 0:00:\d\d  lr: 0.05000  loss: \d\.\d{4}  tokens: 7  Iter time: \S+ s  Data prep time: "
    assert re.search(line, printed)
    assert (printed.count("Total time"), printed.count("run completed")) == (5, 1)
    assert re.findall(r"streamer: Epoch \[1/1\]  \[(\S+)\]", printed) == ["4/?", "6/6"]


def test_only_rank_0_prints(script):
    source = "from ignite.engine import Engine\nEngine(lambda engine, batch: 1).run(range(20))"
    printed = script(source, PRINT="trace,progress", env={"RANK": "1", "WORLD_SIZE": "2"}).stderr
    assert [line.split(":")[0] for line in printed.splitlines()] == ["event-recorder"]


def test_what_a_handler_changes_is_shown_under_it(recording, cli):
    trainer = Engine(idle)
    trainer.add_event_handler(Events.COMPLETED, lambda engine: engine.state.metrics.update(score=0.5))
    trainer.run([0])
    assert "\n    sets metrics.score: (unset) -> 0.5\n" in cli("trace", recording.path)[1]
