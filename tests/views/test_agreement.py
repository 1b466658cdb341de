"""Over random runs, every way of reading a recording gives the numbers that the script itself computed."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine, Events
from matplotlib.figure import Figure
from torch import nn

import event_recorder as er
from event_recorder import analysis
from event_recorder.checks import Evidence
from event_recorder.reports.learning import learning_rows

OUTPUTS = {
    "bare": lambda loss, accuracy: loss,
    "accuracy first": lambda loss, accuracy: {"accuracy": accuracy, "ce": loss},
    "misleading name": lambda loss, accuracy: {"loss": accuracy, "objective": torch.tensor(loss)},
    "tuple": lambda loss, accuracy: (accuracy, loss),
    "accuracy alone": lambda loss, accuracy: accuracy,
    "sum over the batch": lambda loss, accuracy: {"loss": loss * 8},
    "nothing": lambda loss, accuracy: None,
}
RETURN_THE_LOSS = ("bare", "accuracy first", "misleading name", "tuple")
OUTCOMES = {"complete": "completed", "terminate": "terminated", "caught": "interrupted", "uncaught": "failed"}


class Pruned(Exception):
    pass


@dataclass
class Plan:
    output: str
    accumulation: int
    scaled: bool
    schedule: str
    evaluation: str
    sets: int
    epochs: int
    length: int
    loop: bool
    ending: str


plans = st.builds(
    Plan,
    output=st.sampled_from(list(OUTPUTS)),
    accumulation=st.integers(1, 3),
    scaled=st.booleans() if hasattr(torch.amp, "GradScaler") and torch.__version__ >= "2.4" else st.just(False),
    schedule=st.sampled_from(["none", "iteration", "epoch"]),
    evaluation=st.sampled_from(["one evaluator", "namesakes", "fresh evaluator", "fresh data", "unknown data"]),
    sets=st.integers(0, 3),
    epochs=st.integers(1, 3),
    length=st.integers(4, 9),
    loop=st.booleans(),
    ending=st.sampled_from(list(OUTCOMES)),
)


@dataclass
class Truth:
    """What the script computed."""

    losses: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    #: For each set of data, the iterations done and the score at each evaluation.
    scores: dict = field(default_factory=dict)


def train(plan, truth):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=3) if plan.scaled else None
    batches = list(torch.randn(plan.length, 8, 4))
    held_out = [list(torch.randn(2, 8, 4)) for _ in range(plan.sets)]
    # A loop of the script's own is taken for one training from six runs on.
    epochs = plan.epochs + 5 if plan.loop else plan.epochs

    def step(engine, inputs):
        targets = (inputs[:, 0] > 0).long()
        scores = model(inputs)
        loss = nn.functional.cross_entropy(scores, targets)
        objective = loss / plan.accumulation
        (scaler.scale(objective) if scaler else objective).backward()
        truth.losses.append((loss if plan.output in RETURN_THE_LOSS else objective).item())
        truth.rates.append(optimizer.param_groups[0]["lr"])
        truth.norms.append(np.nan)
        if engine.state.iteration % plan.accumulation == 0 or engine.state.iteration % plan.length == 0:
            if scaler:
                scaler.unscale_(optimizer)
            truth.norms[-1] = torch.cat([one.grad.flatten() for one in model.parameters()]).norm().item()
            scaler.step(optimizer) if scaler else optimizer.step()
            if scaler:
                scaler.update()
            optimizer.zero_grad()
        return OUTPUTS[plan.output](loss.item(), (scores.argmax(1) == targets).float().mean().item())

    def score(engine, inputs):
        engine.state.metrics["score"] = model(inputs).mean().item()

    def new_evaluator():
        evaluator = Engine(score)
        return evaluator  # noqa: RET504 (the variable names it)

    evaluators = [new_evaluator() for _ in held_out]

    def validate():
        for number, data in enumerate(held_out):
            evaluator = evaluators[number if plan.evaluation == "namesakes" else 0]
            if plan.evaluation == "fresh evaluator":
                evaluator = new_evaluator()
            elif plan.evaluation == "fresh data":
                data = [inputs.clone() for inputs in data]
            elif plan.evaluation == "unknown data":
                data = iter(data)
            value = evaluator.run(data, epoch_length=2).metrics["score"]
            truth.scores.setdefault(number, []).append((len(truth.losses), value))

    def end(engine):
        if len(truth.losses) == epochs * plan.length and plan.ending != "complete":
            if plan.ending != "terminate":
                raise Pruned
            engine.terminate()

    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, end)
    if plan.schedule != "none":
        trainer.add_event_handler(Events[f"{plan.schedule.upper()}_COMPLETED"], lambda: scheduler.step())
    if plan.loop:
        for _ in range(epochs):
            trainer.run(batches)
            validate()
    else:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, validate)
        trainer.run(batches, epochs)


def record(plan):
    truth = Truth()
    caught = [Pruned] if plan.ending == "caught" else []
    with suppress(Pruned), er.record() as recording, suppress(*caught):
        train(plan, truth)
    return recording, truth


def close(values):
    return pytest.approx(values, rel=1e-5, nan_ok=True)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@settings(max_examples=15)
@given(plans)
def test_all_views_give_what_the_script_computed(cli, plan):
    recording, truth = record(plan)
    shown = json.loads(cli("show", recording.path, "--json")[1])
    (listed,) = json.loads(cli("list", recording.path, "--json", "--no-check")[1])
    compared = analysis.compare([recording], check=False).iloc[0]
    frame = analysis.iterations(recording, "trainer")
    evidence = Evidence(recording.pinned())
    positions = list(range(1, len(truth.losses) + 1))

    assert shown["outcome"] == listed["outcome"] == compared.outcome == OUTCOMES[plan.ending]
    failures = [found for found in shown["findings"] if (found["kind"], found["severity"]) == ("run-failed", "error")]
    assert bool(failures) == (plan.ending == "uncaught")

    (loss,) = shown["losses"]
    line = analysis.plot_loss(recording, Figure().subplots()).lines[0]
    assert frame.loss.tolist() == close(truth.losses)
    assert (list(line.get_xdata()), list(line.get_ydata())) == (positions, frame.loss.tolist())
    assert [value for run in evidence.trainings for value in evidence.loss(run).values] == frame.loss.tolist()
    assert [loss["first"], loss["last"]] == close([truth.losses[0], truth.losses[-1]])
    final = np.mean(truth.losses[-max(len(positions) // 10, 1) :])
    assert loss["last_mean"] == listed["loss"] == compared.loss == close(final)
    assert loss["last_iteration"] == listed["iterations"] == compared.iterations == positions[-1]

    assert frame.lr.tolist() == close(truth.rates)
    assert frame.grad_norm.tolist() == close(truth.norms)
    assert [norm for curve in evidence.gradient_norms.values() for norm in curve.values] == close(
        frame.grad_norm.dropna().tolist()
    )
    (rate,) = shown["learning_rates"]
    assert [rate["first"], rate["last"]] == close(frame.lr[frame.grad_norm.notna()].iloc[[0, -1]].tolist())

    scores = list(truth.scores.values())
    lines = analysis.plot_metrics(recording, ax=Figure().subplots()).lines
    assert [list(zip(line.get_xdata(), line.get_ydata(), strict=True)) for line in lines] == scores
    highest = [max(own, key=lambda pair: pair[1]) for own in scores]
    assert [(metric["highest_iteration"], metric["highest"]) for metric in shown["metrics"]] == highest
    latest = [own[-1][1] for own in scores]
    assert list(listed["metrics"].values()) == compared[list(listed["metrics"])].tolist() == latest
    assert [series.curve.values[-1] for series in evidence.metric_series] == latest
    assert len({metric["label"] for metric in shown["metrics"]}) == len(scores)


def test_the_report_the_timeline_and_diff_agree_with_show(cli, tmp_path):
    plan = Plan("accuracy first", 2, False, "epoch", "one evaluator", 2, 3, 6, False, "complete")
    recording, truth = record(plan)
    page = str(recording.report()).replace("&gt;", ">")
    for _, label, values, remark in learning_rows(json.loads(cli("show", recording.path, "--json")[1])):
        assert f'<td>{label}</td><td><b>{values}</b></td><td class="quiet">{remark}</td>' in page

    cli("export", recording.path, "-o", tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [entry["args"]["value"] for entry in entries if entry["name"] == "loss (trainer)"] == close(truth.losses)

    plan.schedule = "none"
    other, _ = record(plan)
    difference = recording.diff(other, ignore=["handler", "output", "state"])
    rates = [analysis.iterations(one).set_index("iteration").lr[difference.iteration] for one in (recording, other)]
    assert [difference.a, difference.b] == [f"lr {rate}" for rate in rates]
