from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.testing import handler, step
from tests.support import idle, needs, recorded, validated_training


@needs("pytorch-ignite", "0.5.1", "no GET_BATCH events without data")
def test_loops_and_patterns_are_folded(recording):
    trainer, evaluator = Engine(idle), Engine(idle)

    @trainer.on(Events.ITERATION_COMPLETED(every=10))
    def log():
        pass

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        evaluator.run(epoch_length=4)

    trainer.run(max_epochs=3, epoch_length=100)
    assert (
        recording.outline()
        == """\
trainer
  STARTED
  epoch x 3
    EPOCH_STARTED
    repeat x 10
      iteration x 9
        ITERATION_STARTED
        step
        ITERATION_COMPLETED
      iteration
        ITERATION_STARTED
        step
        ITERATION_COMPLETED
          log
    EPOCH_COMPLETED
      validate
        evaluator
          STARTED
          epoch
            EPOCH_STARTED
            iteration x 4
              ITERATION_STARTED
              step
              ITERATION_COMPLETED
            EPOCH_COMPLETED
          COMPLETED
  COMPLETED
"""
    )


def test_a_loaded_recording_answers_as_the_live_one():
    live, other = recorded(validated_training), recorded(validated_training)
    loaded = er.load(live.path)
    assert loaded.outline() == live.outline() == other.outline() != recorded(validated_training, 3).outline()
    assert loaded.count(step(engine="trainer")) == 16
    loaded.assert_order(step(engine="trainer"), handler("validate"), each="epoch")


def test_an_object_selects_itself_and_a_name_all_its_namesakes(recording):
    class Logger:
        def __call__(self):
            pass

    trainer, first, second = Engine(idle), Logger(), Logger()
    trainer.add_event_handler(Events.ITERATION_COMPLETED, first)
    trainer.add_event_handler(Events.COMPLETED, second)
    trainer.run(range(3))
    assert [recording.count(handler(each)) for each in (first, second, "Logger")] == [3, 1, 4]
