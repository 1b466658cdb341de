from contextlib import suppress

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Loss
from torch.utils.data import DataLoader

import event_recorder as er
from event_recorder.checks.rules.engine import failures
from tests.checks.cases import faulty, healthy, twins
from tests.checks.lab import Batch, Lab, batches
from tests.support import TRAINING, posix_only, recorded


@twins(failures.handler_swallows_exception, subject="Alerts", iteration=5)
def test_an_alerting_object_that_returns(faulty):
    class Alerts:
        def __call__(self, engine, error):
            pass

    data, lab = batches(), Lab()
    data[4] = Batch(data[4].x[:, : 3 if faulty else 4], data[4].y)
    lab.add_event_handler(Events.EXCEPTION_RAISED, Alerts())
    lab.fit(data=data)


@healthy(failures.handler_swallows_exception)
def test_caught_by_the_step_itself():
    class Skipping(Lab):
        def iterate(self, engine, batch):
            try:
                return super().iterate(engine, batch)
            except RuntimeError:
                return None

    Skipping().fit(data=[*batches(), Batch(torch.ones(3), torch.ones(3))])


class Failing(Lab):
    def __init__(self, error):
        super().__init__()
        self.errors = [error]

    def loss(self, batch):
        if self.state.iteration == 5 and self.errors:
            raise self.errors.pop()
        return super().loss(batch)


def ended_by(*errors, body):
    """The recording of a block that one of these errors may leave."""
    with suppress(*errors), er.record() as recording:
        body()
    return recording


@twins(failures.exception_ends_the_run, subject="RuntimeError", iteration=5, says="shapes cannot be multiplied")
def test_a_batch_of_the_wrong_width(faulty):
    class Trainer(Lab):
        def loss(self, batch):
            return (batch.x @ self.net.body.weight.T).square().mean() * 0 + super().loss(batch)  # fault

    data = batches()
    data[4] = Batch(data[4].x[:, : 3 if faulty else 4], data[4].y)
    return ended_by(RuntimeError, body=lambda: Trainer().fit(data=data))


@faulty(failures.run_is_interrupted_or_recovers, subject="ValueError", severity="note")
def test_a_trial_that_is_pruned():
    with suppress(ValueError):
        Failing(ValueError("pruned")).fit()


@twins(failures.exception_ends_the_run, subject="SystemExit")
def test_an_exit_with_a_status(faulty):
    return ended_by(SystemExit, body=Failing(SystemExit(3 if faulty else 0)).fit)


@twins(failures.run_is_interrupted_or_recovers, subject="KeyboardInterrupt", severity="note")
def test_ctrl_c(faulty):
    with suppress(KeyboardInterrupt):
        (Failing(KeyboardInterrupt()) if faulty else Lab()).fit()


@faulty(failures.run_is_interrupted_or_recovers, subject="MemoryError", severity="note")
def test_a_retry_that_trains_on():
    lab = Failing(MemoryError())
    try:
        lab.fit()
    except MemoryError:
        Lab().fit()


@faulty(failures.run_is_interrupted_or_recovers, subject="ZeroDivisionError", severity="note")
def test_a_handler_that_catches_its_evaluator():
    def validate():
        with suppress(ZeroDivisionError):
            Engine(lambda engine, batch: 1 / batch).run([0])

    Lab().each_epoch(validate).fit()


@twins(failures.exception_ends_the_run)
def test_an_exception_whose_details_were_not_recorded(faulty):
    recording = recorded(Lab().fit)
    if faulty:
        (path,) = recording.path.glob("manifest-*.json")
        path.write_text(path.read_text().replace('"finished"', '"exception"'))
    return er.load(recording.path).check()


@twins(failures.process_is_killed, subject="killed", iteration=7, severity="error", says="inside handler die")
def test_a_kill_inside_a_handler(faulty, script):
    source = f"""
@trainer.on(Events.ITERATION_COMPLETED(once=7))
def die():
    {faulty} and os.kill(os.getpid(), 9)
trainer.run(loader, 2)
"""
    script(TRAINING + source, status=-9 if faulty else 0)


def test_no_failed_run_passes(cli):
    recording = ended_by(ValueError, body=Failing(ValueError("bad label")).fit)
    status, out, _ = cli("check", recording.path)
    assert (status, "checks ran" in out) == (1, False)
    with pytest.raises(AssertionError, match="ValueError: bad label"):
        recording.assert_healthy()


@faulty(failures.exception_ends_the_run, subject="FileNotFoundError", says="The program ended with")
def test_an_exception_after_the_training(script):
    script(TRAINING + "trainer.run(loader)\nopen('absent/model.pt', 'w')", status=1)


def test_an_exception_that_leaves_a_block_is_written_once():
    def leave(body):
        return ended_by(ValueError, KeyboardInterrupt, body=body)

    def interrupt_after_training():
        Lab().fit(1)
        raise KeyboardInterrupt

    assert leave(Failing(ValueError()).fit).errors.engine.tolist() == ["lab"]
    assert [(one.kind, one.severity) for one in leave(interrupt_after_training).check()] == [("run-failed", "note")]


@faulty(failures.handler_swallows_exception, says="data set: 8, 9, 10, 11.")
def test_a_long_error_that_a_lambda_swallows_keeps_its_indices():
    def step(engine, batch):
        if engine.state.iteration == 3:
            raise ValueError("long " * 100)

    engine = Engine(step)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    engine.run(DataLoader(range(16), 4))


def failure_in(recording):
    findings = [each for cause in recording.check() for each in (cause, *cause.effects)]
    return next(finding.message for finding in findings if finding.kind == "run-failed")


def test_a_bad_label_in_a_metric_gives_the_evaluators_own_iteration_and_its_batch():
    def train():
        samples = [(torch.zeros(2), 7 * (index == 5)) for index in range(8)]
        evaluator = Engine(lambda engine, batch: batch)
        Loss(torch.nn.functional.cross_entropy).attach(evaluator, "loss")
        Lab().each_epoch(lambda: evaluator.run(DataLoader(samples, 2))).fit(1)

    with pytest.raises(IndexError), er.record() as recording:
        train()
    message = failure_in(recording)
    assert message.startswith("evaluator's run, in its own iteration 3, ended with IndexError")
    assert message.endswith("indices of the loader's data set: 4, 5.")


@posix_only
def test_a_workers_error_is_given_without_its_traceback(script, tmp_path):
    source = """
class Truncated(list):
    def __getitem__(self, index):
        raise OSError("truncated image")
trainer.run(torch.utils.data.DataLoader(Truncated([0]), num_workers=1, multiprocessing_context="fork"))
"""
    script(TRAINING + source, status=1)
    assert "in DataLoader worker process 0. OSError: truncated image." in failure_in(er.load(tmp_path / "ignite_debug"))
