"""Inspecting a step changes nothing in it."""

import bdb
import cProfile
import gc
import pstats
import sys
import weakref

import pytest
import torch
from ignite.engine import Engine
from torch import nn
from torch.nn import functional as F

import event_recorder as er
from event_recorder.introspect.python import tracing
from tests.support import needs, needs_torchscript, recorded, rows, run_steps


@pytest.fixture(autouse=True)
def _no_outer_hook():
    """Such as a coverage tool's."""
    outer = sys.gettrace()
    sys.settrace(None)
    yield
    sys.settrace(outer)


def train_and_evaluate():
    """Attention takes a fast path in evaluation, which function modes and hooks would switch off."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.ModuleList([nn.TransformerEncoder(layer, 2), nn.LSTM(8, 8, batch_first=True)])
    optimizer = torch.optim.Adam(model.parameters())
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    results = []

    def predict(x):
        return model[1](model[0](x, src_key_padding_mask=padding))[0]

    def train(engine, x):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=engine.state.iteration == 2):
            hidden = model[0](x)
        (F.mse_loss(predict(x), x).sqrt() + hidden.float().exp().mean()).backward()
        optimizer.step()

    data = torch.randn(6, 3, 5, 8)
    Engine(train).run(data)
    model.eval()
    Engine(torch.inference_mode()(lambda engine, x: results.append(predict(x)))).run(data)
    return [*results, *model.parameters(), torch.get_rng_state()]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("inspect", [None, "1-6"])
def test_results_are_identical_to_the_bit(inspect):
    results = []
    recording = recorded(lambda: results.extend(train_and_evaluate()), inspect=inspect)
    assert all(torch.equal(a, b) for a, b in zip(results, train_and_evaluate(), strict=True))
    assert {"MultiheadAttention", "LSTM"} <= set(recording.table("layers").type)
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


COMPILED = """
import sys, torch
from ignite.engine import Engine
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
torch._dynamo.config.error_on_recompile = True
def backend(graph, inputs):
    print("compiled")
    return aot_eager(graph, inputs)
model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend=backend, fullgraph=True)
def step(engine, x):
    nn.functional.mse_loss(model(x), x).backward()
Engine(step).run(torch.randn(4, 2, 4))
sys.settrace(lambda *event: None)  # which leaves the profile hook
Engine(step).run(torch.randn(2, 2, 4))
"""


def test_a_compiled_model_is_compiled_once_and_its_loss_is_still_seen(script, tmp_path):
    assert script(COMPILED).stdout == "compiled\n"
    recording = er.load(tmp_path / "ignite_debug")
    assert set(recording.table("layers").type) == {"Sequential"}
    assert rows(recording.table("losses"), "iteration") == [2, 3, 4, 1, 2]
    assert ("layers and losses", tracing.COMPILED) in rows(recording.table("blind_spots"), "what", "reason")


def tiny_step():
    model = nn.Linear(2, 1)

    def step():
        prediction = model(torch.ones(3, 2))
        F.mse_loss(prediction, torch.zeros(3, 1)).backward()

    return step


def test_a_profiler_counts_every_call_and_layers_are_seen_too():
    profile = cProfile.Profile()
    recording = profile.runcall(run_steps, tiny_step(), 5)
    calls = {name: counts[0] for (_, _, name), counts in pstats.Stats(profile).stats.items()}
    assert calls["mse_loss"] == len(recording.table("layers")) == 5


@needs("torch", "2.4", "the profiler lists Python calls as events")
def test_torchs_profiler_keeps_its_python_stacks():
    step = tiny_step()
    with er.record() as recording, torch.profiler.profile(with_stack=True) as profile:
        Engine(lambda engine, batch: step()).run(range(2))
    python_calls = [event for event in profile.events() if event.name.endswith(": mse_loss")]
    assert len(python_calls) == len(recording.table("losses")) == 2


class Debugger(bdb.Bdb):
    """Steps over the lines of `step`."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def user_line(self, frame):
        if frame.f_code.co_name == "step" and frame.f_code.co_filename == __file__:
            self.lines.append(frame.f_lineno - frame.f_code.co_firstlineno)
        self.set_next(frame)


def test_a_debugger_that_starts_inside_an_inspected_step_is_left_in_place():
    debugger, hooks = Debugger(), []
    model = nn.Linear(2, 1)

    def step():
        debugger.set_trace()
        model(torch.ones(2)).sum().backward()
        hooks.append(sys.gettrace())
        debugger.set_continue()

    run_steps(step, 2)
    assert hooks == [debugger.trace_dispatch] * 2
    assert [line for line in debugger.lines if line > 1] == [2, 3, 4] * 2


def test_under_a_debugger_the_profile_hook_serves_and_under_both_the_gap_is_stated():
    lines = []

    def debugger(frame, event, argument):
        if frame.f_code is not step.__code__:
            return None
        lines.append(event)
        return debugger

    step = tiny_step()
    sys.settrace(debugger)
    seen = run_steps(step, 2)
    sys.setprofile(lambda *event: None)
    unseen = run_steps(step, 2)
    sys.setprofile(None)
    assert (sys.gettrace(), lines) == (debugger, ["call", "line", "line", "return"] * 4)
    assert rows(seen.table("losses"), "location") == [f"{__file__}:{step.__code__.co_firstlineno + 2}"] * 2
    assert (len(unseen.table("layers")), rows(unseen.table("blind_spots"), "reason")) == (0, [tracing.HOOKS_TAKEN])


def test_an_activation_is_freed_as_soon_as_the_step_lets_go_of_it():
    model, alive = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []

    @torch.no_grad()
    def step():
        hidden = model(torch.ones(2, 2))
        reference = weakref.ref(hidden)
        output = model(hidden)
        del hidden
        alive.append(reference() is not None)
        return output

    gc.disable()
    try:
        run_steps(step, 2)
    finally:
        gc.enable()
    assert alive == [False, False]


def test_a_step_of_very_many_calls_is_let_go(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_EVENTS", 500)
    hooks = []

    def step():
        for _ in range(1000):
            pass
        hooks.append(sys.gettrace())

    assert rows(run_steps(step, 1).table("blind_spots"), "reason") == [tracing.TOO_LONG]
    assert hooks == [None]


def test_an_interrupted_step_leaves_no_hook():
    def step():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_steps(step)
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_tracing_a_model_inside_a_step_records_none_of_our_operations():
    model, graphs = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []

    def step():
        traced = torch.jit.trace(model, torch.ones(2, 2), check_trace=False)
        graphs.append([node.kind() for node in traced.inlined_graph.nodes()])

    step()
    run_steps(step, 1)
    assert graphs[0] == graphs[1]
