"""Every patch, whichever probe makes it, leaves its function as good as it was."""

import copy
import inspect
import multiprocessing
import pickle
import re
import sys
import warnings
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import pytest
import torch
from ignite.engine import Engine
from ignite.handlers import EarlyStopping  # noqa: F401 (some patches wait for an import)
from ignite.metrics import MeanSquaredError
from torch import nn

import event_recorder as er
from event_recorder.runtime.active import active
from event_recorder.runtime.patching import Patches
from tests.support import needs

needs_harmless_compile = needs("torch", "2.3", "`compile` leaves the optimizers' hooks in place")


def patched():
    """The owner and name of each function that a recording patches."""
    with er.record():
        return list(active.patches.functions)


def function_of(owner, name):
    found = getattr(owner, name)
    return found.fget if isinstance(found, property) else found


def outcome(attempt, *arguments):
    """What it gives, or None if it raises."""
    try:
        with warnings.catch_warnings(record=True):
            return attempt(*arguments)
    except Exception:
        return None


def compiled(function):
    """How the compiler takes a call that has a stand-in for each argument."""
    required = [one for one in inspect.signature(function).parameters.values() if one.default is one.empty]
    arguments = [torch.ones(1) for one in required if one.kind is one.POSITIONAL_OR_KEYWORD]
    torch._dynamo.reset()
    torch.compile(lambda: function(*arguments), backend="eager", fullgraph=True)()
    return True


def scripted(function):
    return torch.jit._builtins._find_builtin(function) or torch.jit.script(function).code


TRIALS = {
    "pickle": lambda function: pickle.loads(pickle.dumps(function)) is function,
    "cloudpickle": lambda function: pickle.dumps(function) and b"event_recorder" in cloudpickle.dumps(function),
    "deepcopy": lambda function: copy.deepcopy(function) is function,
    "signature": lambda function: (
        inspect.signature(function),
        "_original_" in inspect.getfullargspec(function).kwonlyargs,
    ),
    "source": inspect.getsource,
    "autospec": lambda function: inspect.signature(mock.create_autospec(function)),
    "torchscript": scripted,
    "fullgraph": pytest.param(compiled, marks=needs_harmless_compile),
}


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
def test_a_patched_function_survives_whatever_the_original_does(trial):
    bound_earlier = {place: function_of(*place) for place in patched()}
    expected = {place: outcome(trial, function) for place, function in bound_earlier.items()}
    with er.record():
        assert all(function_of(*place) is function for place, function in bound_earlier.items())
        assert {place: outcome(trial, function) for place, function in bound_earlier.items()} == expected


@needs_harmless_compile
def test_the_compiler_never_meets_a_wrapper():
    """Few patched functions can be compiled with stand-ins, so this shows it for the mechanism that they share."""

    def breaking(original, values):
        torch._dynamo.graph_break()
        return original(values) + 100

    def double(values):
        return values * 2

    patches = Patches()
    patches.wrap(SimpleNamespace(double=double), "double", breaking)
    assert torch.compile(lambda values: double(values), backend="eager", fullgraph=True)(torch.ones(())) == 2
    assert double(torch.ones(())) == 102


def test_patched_functions_reach_a_spawned_worker():
    functions = [function_of(*place) for place in patched()]
    functions = [function for function in functions if outcome(TRIALS["pickle"], function) is True]
    with er.record(), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(attrgetter("__qualname__"), functions) == [each.__qualname__ for each in functions] != []


def test_undoing_restores_code_defaults_and_attributes():
    def state():
        return [(each.__code__, each.__kwdefaults__, dict(vars(each))) for each in functions]

    functions = [function_of(*place) for place in patched()]
    before = state()
    with er.record():
        assert all(now[0] is not then[0] for now, then in zip(state(), before, strict=True))
    assert state() == before


def test_nothing_is_replaced_in_a_library_but_its_hooks():
    """A patch that does not go through `Patches.wrap` would escape the trials above."""

    def everything():
        modules = [module for name, module in sys.modules.items() if re.match(LIBRARIES, name)]
        classes = [kind for module in modules for kind in vars(module).values() if type(kind) is type]
        return {(id(owner), name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}

    patched()
    before = everything()
    with er.record():
        Engine(lambda engine, batch: MeanSquaredError()).run([0])
        after = everything()
    assert {key[1] for key, value in before.items() if callable(value) and after[key] is not value} == {"excepthook"}


LIBRARIES = r"(torch|ignite|numpy|random|sys|threading|warnings)\b"


def test_the_docs_list_every_patch():
    page = (Path(__file__).parents[2] / "docs" / "guarantees.md").read_text("utf-8")
    table = page.partition("## What is patched")[2].partition("\n## ")[0]
    assert [name for _, name in patched() if not re.search(rf"[`.]{name}`", table)] == []


def test_an_early_import_of_a_function_is_recorded_too(tmp_path):
    from torch import save

    with er.record() as recording:
        save(nn.Linear(2, 2).state_dict(), tmp_path / "early.pt")
    assert recording.checkpoints.file.tolist() == ["early.pt"]


@needs_harmless_compile
def test_patched_calls_inside_compiled_code_give_no_break_and_no_warning(recording):
    model, target, metric = nn.Linear(2, 2), nn.Linear(2, 2), MeanSquaredError()
    update = torch.compile(lambda inputs: metric.update((model(inputs), inputs)), backend="eager", fullgraph=True)
    sync = torch.compile(lambda: target.load_state_dict(model.state_dict()), backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Engine(lambda engine, batch: (update(batch), sync())).run([torch.ones(3, 2)])
    assert metric.compute() > 0


def test_coverage_can_report_on_a_recorded_script(script, tmp_path):
    script("from ignite.engine import Engine\nEngine(lambda *_: 0).run([1])", launcher=["-m", "coverage", "run"])
    report = pytest.importorskip("coverage").Coverage(tmp_path / ".coverage")
    report.load()
    missing = [file for file in report.get_data().measured_files() if not Path(file).exists()]
    assert [file for file in missing if "_remote_module" not in file] == []  # older torch makes and removes that one
