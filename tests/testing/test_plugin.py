"""The fixture, the assertions and their failure texts, through real pytest runs."""

import re
import runpy
from pathlib import Path

import pytest

import event_recorder as er

SETUP = """
import pytest, torch
from ignite.engine import Engine, Events
from torch import nn
from event_recorder.testing import *

def train(late_in_epoch=None, poisoned=False):
    model = nn.ModuleDict({"used": nn.Linear(2, 1), "spare": nn.Linear(2, 1)})
    optimizer = torch.optim.SGD([{"params": part.parameters()} for part in model.values()], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    def update(engine, batch):
        optimizer.zero_grad()
        (model.used(torch.ones(2)) / (not (poisoned and engine.state.iteration == 5))).backward()
        optimizer.step()
    trainer, evaluator = Engine(update), Engine(lambda engine, batch: None)
    def save():
        pass
    def validate():
        evaluator.run(range(2))
        scheduler.step()
    def attach(engine):
        for each in (save, validate):
            if engine.has_event_handler(each):
                engine.remove_event_handler(each, Events.EPOCH_COMPLETED)
        for each in (save, validate) if engine.state.epoch == late_in_epoch else (validate, save):
            engine.add_event_handler(Events.EPOCH_COMPLETED, each)
    def rarely():
        pass
    trainer.add_event_handler(Events.EPOCH_STARTED, attach)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=9), rarely)
    trainer.run(range(3), max_epochs=3)
    return trainer, optimizer, save
"""

PASSING = [
    "r.assert_order(handler('validate'), handler(save), each='epoch')",
    "r.assert_order(event('COMPLETED', engine='evaluator'), handler(save), each='epoch', engine=trainer)",
    "r.assert_order(dataloader('next'), step(), backward(), optimizer_step(optimizer), each='iteration')",
    "r.assert_order(Events.STARTED, step(), Events.COMPLETED, engine='evaluator')",
    "r.assert_order(Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.EPOCH_STARTED)",
    "r.assert_count(step(engine=trainer, epoch=2), 3)",
    "r.assert_count(optimizer_step(), 9); r.assert_count(scheduler_step('StepLR'), 3)",
    "r.assert_never(handler('rarely')); r.assert_count(handler('rarely', status='filtered'), 3)",
    "r.assert_never(Events.TERMINATE)",
    "r.assert_count(optimizer_step(), 3, each='epoch'); r.assert_followed_by(backward(), optimizer_step())",
    "r.assert_gradients_finite(); r.assert_gradients_flow('used.*', 'used')",
    "r.assert_healthy(ignore='detached-graph:spare*')",
    "assert r.count(event(Events.ITERATION_COMPLETED, iteration=1)) == 4",
    "assert r.sequence('evaluator')[:3] == ['STARTED', 'EPOCH_STARTED', 'GET_BATCH_STARTED']",
]

#: The arguments of `train`, the assertion, and what its failure says.
FAILING = [
    (
        "late_in_epoch=2",
        "r.assert_order(handler('validate'), handler('save'), each='epoch')",
        [
            "*Expected handler(validate), then handler(save) in every epoch.",
            "*It first broke in epoch 2 of trainer: handler(save) came before handler(validate), at*iteration 6 *",
            "*>   handler save (ran) *epoch 2, iteration 6 of trainer",
            "*save: attached at *test_it.py:*, on trainer EPOCH_COMPLETED",
        ],
    ),
    (
        "",
        "r.assert_order(step(), scheduler_step(), each='iteration')",
        ["*first broke in epoch 1, iteration 1 of trainer: scheduler_step() did not occur after step()."],
    ),
    ("", "r.assert_order(step(), handler('rarely'))", ["*handler(rarely) did not occur*", "*(every=9)"]),
    ("", "r.assert_count(handler(save), 2)", ["*2 times, but found it 3 times.", "*too many was at epoch 3, iter*"]),
    (
        "",
        "r.assert_count(handler('rarely'), 1)",
        ["*but found it 0 times.", "*rarely has the status 'filtered' in 3 calls."],
    ),
    (
        "",
        "r.assert_count(step(), 3, each='epoch')",
        [
            "*Expected step() 3 times in every epoch.",
            "*It first broke in epoch 1 of trainer: it occurred 5 times. The count is wrong in 3 of 3 epochs.",
            "*By epoch: 2 in epoch 1 of evaluator, 3 in epoch 1 of trainer.",
            "*>   step *epoch 1, iteration 1 of evaluator",
        ],
    ),
    (
        "late_in_epoch=3",
        "r.assert_followed_by(handler('validate'), handler('save'))",
        [
            "*Expected every handler(validate) to be followed by handler(save) before the next.",
            "*1 of 3 times, first at epoch 3, iteration 9 of trainer: handler(save) did not occur before the rec*",
            "*>   handler validate (ran) *epoch 3, iteration 9 of trainer",
            "*save: attached at *test_it.py:*, on trainer EPOCH_COMPLETED",
        ],
    ),
    ("", "r.assert_followed_by(handler('rarely'), step())", ["*nothing to look at: handler(rarely)*", "*(every=9)"]),
    ("", "r.assert_never(handler('valid'))", ["*no handler called 'valid'. Did you mean validate?"]),
    ("", "r.assert_never('EPOCH_COMPLETE')", ["*no event called*Did you mean EPOCH_COMPLETED*"]),
    ("", "r.assert_never(step(engine='train'))", ["*no engine called 'train'. Did you mean trainer?"]),
    ("", "r.assert_never(step(engine=Engine(train)))", ["*not an engine of this recording*"]),
    ("", "r.assert_never(handler(lambda: None))", ["*no handler called '<lambda>'*"]),
    ("poisoned=True", "r.assert_gradients_finite()", ["*at epoch 2, iteration 5 of trainer, in used.weight (2 of 2*"]),
    ("", "r.assert_gradients_flow()", ["*spare.weight: its gradient was None in all 9 steps*"]),
    ("", "r.assert_gradients_flow('usde.*')", ["*matching 'usde.?'. Did you mean used*"]),
    ("", "r.assert_healthy()", ["*Expected healthy training.", "*warning: detached-graph: spare.weight*"]),
]


@pytest.fixture
def run(pytester):
    """In this process: a new one for each case would import torch anew."""

    def run_test(body, marker=""):
        pytester.makepyfile(test_it=f"{SETUP}\n{marker}\ndef test_it(recording):\n    r = recording\n    {body}\n")
        return pytester.runpytest_inprocess("-p", "no:cacheprovider")

    return run_test


@pytest.fixture(autouse=True, scope="module")
def _imported_before_pytester_takes_its_snapshot_of_modules():
    scope = {}
    exec(SETUP, scope)
    with er.record() as recording:
        scope["train"]()
    recording.check()


@pytest.mark.parametrize("assertion", PASSING)
def test_passes(run, assertion):
    run(f"trainer, optimizer, save = train(); {assertion}").assert_outcomes(passed=1)


@pytest.mark.parametrize(("arguments", "assertion", "text"), FAILING, ids=[case[1] for case in FAILING])
def test_fails_with_a_diagnosis_and_keeps_the_recording(run, arguments, assertion, text):
    result = run(f"trainer, optimizer, save = train({arguments}); {assertion}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(text)
    assert "event_recorder/" not in result.stdout.str()
    assert len(er.load(re.search("Kept in (.*)", result.stdout.str())[1]).steps) == 15


@pytest.mark.parametrize(
    "assertion",
    [
        "assert_order(Events.STARTED, Events.COMPLETED)",
        "assert_order(step(), Events.EPOCH_COMPLETED, each='epoch')",
        "assert_count(step(), 0, each='epoch')",
        "assert_followed_by(step(), Events.COMPLETED)",
        "assert_gradients_finite()",
        "assert_gradients_flow()",
        "assert_healthy()",
    ],
)
def test_with_nothing_to_look_at_an_assertion_fails(run, assertion):
    run(f"r.{assertion}").stdout.fnmatch_lines(["E*nothing to look at*"])


@pytest.mark.parametrize(
    ("assertion", "channel"), [("assert_gradients_finite()", "grads"), ("count(backward())", "optim")]
)
def test_a_channel_that_was_not_recorded_is_named(run, assertion, channel):
    result = run(f"train(); r.{assertion}", "@pytest.mark.recording(level='events')")
    result.stdout.fnmatch_lines([f"E*needs the '{channel}' channel, which was not recorded*"])


def test_each_test_has_a_recording_of_its_own_under_xdist_and_the_variable(pytester, monkeypatch):
    monkeypatch.setenv("IGNITE_DEV_DEBUG", "1")
    source = """
        import pytest
        from ignite.engine import Engine
        @pytest.mark.parametrize("count", [1, 2, 3, 4])
        def test_it(recording, count):
            Engine(lambda engine, batch: None).run(range(count))
            assert len(recording.steps) == count
    """
    pytester.makepyfile(source)
    pytester.runpytest_subprocess("-n", "2").assert_outcomes(passed=4)
    assert sum(len(er.load(run).steps) for run in Path("ignite_debug").glob("2*")) == 10


def test_a_test_that_does_not_ask_loads_nothing(pytester):
    source = """
        import sys
        from event_recorder.testing import handler
        def test_it():
            assert not {"torch", "pandas", "pyarrow", "numpy", "event_recorder.runtime.stream"} & set(sys.modules)
    """
    pytester.makepyfile(source)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_plugin_loads_without_the_names_that_pytest_6_lacks(monkeypatch):
    with monkeypatch.context() as older:
        for name in ("StashKey", "Stash", "Config", "CallInfo", "ExceptionInfo", "FixtureRequest", "TempPathFactory"):
            older.delattr(pytest, name)
        plugin = runpy.run_path(Path(er.__file__).with_name("testing") / "plugin.py")
    assert "recording" in plugin
