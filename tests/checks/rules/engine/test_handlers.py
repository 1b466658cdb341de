import io

import torch
from ignite.engine import EventEnum, Events
from ignite.handlers import Checkpoint

from event_recorder.checks.rules.engine import handlers
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Lab, batches


@twins(handlers.handler_is_attached_again, subject="Trainer.validate", iteration=12)
def test_a_subclass_attaches_what_its_base_has(faulty):
    class Trainer(Lab):
        def setup(self):
            return self.each_epoch(self.validate)

    (Trainer().setup().setup() if faulty else Trainer().setup()).fit()


@healthy(handlers.handler_is_attached_again)
def test_two_validation_sets():
    lab = Lab()
    for data in (batches(8, seed=1), batches(8, seed=2)):
        lab.add_event_handler(Events.EPOCH_COMPLETED, lambda data: lab.validator.run(data), data)
    lab.fit()


@healthy(handlers.handler_misses_its_moment)
def test_a_long_interval_and_an_error_handler():
    lab = Lab()
    lab.add_event_handler(Events.ITERATION_COMPLETED(every=1000), lambda: None)
    lab.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    lab.fit()


@twins(handlers.handler_is_attached_again, subject="log", iteration=12)
def test_a_cell_that_is_run_twice(faulty):
    scope = {"lab": Lab(), "Events": Events}
    for number in range(1 + faulty):
        cell = "@lab.on(Events.EPOCH_COMPLETED)\ndef log(engine):\n    return [str(key) for key in engine.state.times]"
        exec(compile(cell, f"<cell {number}>", "exec"), scope)
    scope["lab"].fit()


@twins(handlers.handler_is_attached_again, subject="store")
def test_a_handler_that_is_attached_for_each_validation(faulty):
    def store(results):
        results.append(None)

    def validate():
        handle = lab.validator.add_event_handler(Events.COMPLETED, store, [])  # fault
        lab.validate()
        if not faulty:
            handle.remove()

    lab = Lab()
    lab.each_epoch(validate).fit()


@twins(handlers.filter_counts_from_zero_in_each_run, subject="f", severity="warning")
def test_every_second_epoch_of_an_evaluator(faulty):
    def f():
        pass

    lab = Lab()
    lab.each_epoch(lab.validate)
    (lab.validator if faulty else lab).add_event_handler(Events.EPOCH_COMPLETED(every=2), f)  # fault
    lab.fit()


@twins(handlers.handler_misses_its_moment, subject="tick", says="nothing else saves")
def test_the_only_save_never_comes_whatever_it_is_called(faulty):
    def tick():
        torch.save(lab.net.state_dict(), io.BytesIO())

    lab = Lab()
    lab.add_event_handler(Events.EPOCH_COMPLETED(every=10), tick)
    if not faulty:
        lab.add_event_handler(Events.COMPLETED, lambda: torch.save(lab.net.state_dict(), io.BytesIO()))
    lab.fit(2)


@healthy(handlers.handler_misses_its_moment)
def test_a_rare_logger_that_sounds_essential():
    def log_checkpoint_and_validation_times():
        print("...")

    lab = Lab()
    lab.add_event_handler(Events.EPOCH_COMPLETED(every=10), log_checkpoint_and_validation_times)
    lab.fit(2)


@twins(handlers.handler_misses_its_moment, subject="Checkpoint", says="its engine never ran")
def test_a_saver_on_an_evaluator_that_is_not_run(faulty):
    lab = Lab()
    lab.validator.add_event_handler(Events.COMPLETED, Checkpoint({"net": lab.net}, lambda *_: None, n_saved=None))
    lab.each_epoch(*[] if faulty else [lab.validate]).fit(1)


@twins(handlers.handler_misses_its_moment, subject="set_up")
def test_a_handler_of_the_start_that_is_attached_later(faulty):
    def set_up():
        pass

    def attach():
        lab.add_event_handler(Events.STARTED if faulty else Events.COMPLETED, set_up)

    lab = Lab()
    lab.add_event_handler(Events.EPOCH_STARTED(once=1), attach)
    lab.fit(1)


@healthy(handlers.handler_misses_its_moment)
def test_a_base_class_attaches_to_an_optional_event():
    class Stage(EventEnum):
        PREDICTED = "predicted"

    class Workflow(Lab):
        def __init__(self):
            super().__init__()
            self.register_events(*Stage)
            self.add_event_handler(Stage.PREDICTED, lambda: None)

    class Supervised(Workflow):
        pass

    Supervised().fit(1)


@faulty(handlers.filter_counts_from_zero_in_each_run, subject="Checkpoint")
def test_a_saver_waits_for_an_evaluators_tenth_iteration():
    lab = Lab()
    saver = Checkpoint({"net": lab.net}, lambda *_: None, n_saved=None)
    lab.validator.add_event_handler(Events.ITERATION_COMPLETED(once=10), saver)
    lab.each_epoch(lab.validate).fit()


@twins(handlers.handler_misses_its_moment, subject="thaw")
def test_a_moment_that_came_before_the_resume(faulty):
    def thaw():
        pass

    lab = Lab()
    lab.add_event_handler(Events.EPOCH_STARTED(once=9 if faulty else 2), thaw)
    if not faulty:
        lab.load_state_dict({"iteration": 36, "epoch_length": 12, "max_epochs": 6})
    lab.fit(6)
