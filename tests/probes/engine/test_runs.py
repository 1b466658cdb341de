"""How a run ended, and what tells it from its namesakes."""

import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import event_recorder as er
from tests.support import idle, needs, rows


def starts(recording, *columns):
    return rows(recording.runs.query("action == 'start'"), *columns)


def test_terminate_in_the_last_epoch_is_terminated(recording):
    trainer = Engine(idle)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), trainer.terminate)
    trainer.run(range(20))
    assert rows(recording.runs, "action") == ["start", "terminated"]


@needs("pytorch-ignite", "0.5.4", "max_iters")
def test_reaching_max_iters_is_completed(recording):
    Engine(idle).run(range(4), max_iters=6)
    assert rows(recording.runs, "action", "max_iters") == [("start", 6), ("completed", 6)]


def test_data_is_known_by_its_samples_and_named_by_what_holds_it(recording):
    dataset, batches = TensorDataset(torch.ones(8)), list(torch.ones(4, 2))
    loaders = {"train": DataLoader(dataset, sampler=SubsetRandomSampler(range(4)))}
    loaders["val"] = DataLoader(dataset, sampler=SubsetRandomSampler(range(4, 8)))
    evaluator = Engine(idle)
    for _ in range(2):
        for loader in loaders.values():
            evaluator.run(loader)
        evaluator.run(DataLoader(dataset, 2))
        evaluator.run(batches)
        evaluator.run(batches[2:])
        evaluator.run([1, 2])
    assert starts(recording, "data") == ["train", "val", None, "batches", None, None] * 2
    numbers = starts(recording, "data_id")
    assert numbers[:6] == numbers[6:]
    assert (len(set(numbers[:5])), numbers[5]) == (5, None)


def test_engines_in_a_dict_have_their_keys_as_aliases(recording):
    evaluators = {"student": Engine(idle), "teacher": Engine(idle)}
    for evaluator in evaluators.values():
        evaluator.run([0])
    assert starts(recording, "engine", "alias") == [("evaluator", "student"), ("evaluator", "teacher")]


def test_a_metric_has_a_row_for_each_class(recording):
    metrics = {"recall": torch.tensor([0.5, 1.0]), "dice": np.array([0.25, 0.75]), "confusion": torch.ones(2, 2)}
    Engine(lambda engine, batch: engine.state.metrics.update(metrics)).run([0])
    expected = [("recall[0]", 0.5), ("recall[1]", 1), ("dice[0]", 0.25), ("dice[1]", 0.75)]
    assert rows(recording.metrics, "name", "value") == expected


def fail():
    Engine(lambda engine, batch: 1 / 0).run([0])


def test_an_error_is_uncaught_only_for_the_block_that_it_leaves():
    with er.record() as outer, suppress(ZeroDivisionError), er.record() as inner:
        fail()
    assert (inner.manifests[0].uncaught, inner.manifests[0].exit_status) == (rows(inner.errors, "number"), -1)
    assert (outer.manifests[0].uncaught, outer.manifests[0].exit_status) == ([], 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_that_ends_its_thread_is_uncaught():
    with er.record() as recording:
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    assert recording.manifests[0].uncaught == rows(recording.errors, "number") != []


def test_an_error_that_a_notebook_shows_is_uncaught(script, tmp_path):
    pytest.importorskip("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("from ignite.engine import Engine; fail = lambda: Engine(lambda *_: 1 / 0).run([0])")
        shell.run_cell("try: fail()\\nexcept ZeroDivisionError: pass")
        shell.run_cell("fail()")
        shell.run_cell("typo")
    """
    script(source, env={"IPYTHONDIR": str(tmp_path)})
    recording = er.load(tmp_path / "ignite_debug")
    assert recording.manifests[0].uncaught == rows(recording.errors, "number")[1:] != []


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc tells the exit status")
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3)", 3), ("raise SystemExit('sorry')", 1)])
def test_the_exit_status_is_known_after_an_error(script, tmp_path, ending, status):
    source = f"""
        import sys
        from ignite.engine import Engine
        try:
            Engine(lambda engine, batch: 1 / 0).run([0])
        except ZeroDivisionError:
            pass
        {ending}
    """
    script(source, status=status)
    assert er.load(tmp_path / "ignite_debug").manifests[0].exit_status == status
