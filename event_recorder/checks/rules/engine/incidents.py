"""A loss or a gradient norm that leaps, and what was unusual at that step."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.checks.samples import FAR, batch_beside_earlier, data_location, far_inputs, indices_of_step
from event_recorder.text import listing
from event_recorder.trace.wording import number
from event_recorder.views.incidents import Incident, incidents, next_step, worst_first
from event_recorder.views.losses import losses
from event_recorder.views.optimizers import is_rate_search, rate

#: What is usual is taken from so many steps.
_STEPS = 32


@rule("spike", tables="incidents")
def loss_or_gradient_leaps(
    run: Evidence, *, far: float = FAR, worth_a_note: float = 10.0, setback: float = 0.1
) -> Iterator[Finding]:
    """A step's loss or gradient norm leaps out of its recent range. It is a warning if an input lay outside its usual
    range by `far` times that range's width, or if the loss never came back and no new rate, epoch or loader explains
    that. Otherwise it is a note, if the loss rose `worth_a_note` times over, and to a share of `setback` of the run's
    first loss. Reinforcement learning gets at most a note: it is known by data without a length, or by steps of which
    most have no backward pass."""

    def is_large(spike: Incident) -> bool:
        first_loss = abs(run.loss(spike.run).values[:3]).max(initial=0)
        return spike.at.quantity == "loss" and spike.size >= worth_a_note and spike.at.value >= setback * first_loss

    spikes = [one for one in incidents(run) if one.kind == "spike" and not is_rate_search(run, one.run)]
    saved_first = sorted(spikes, key=lambda one: one.saved is None)
    if harmful := next((one for one in saved_first if _is_harmful(run, one, far)), None):
        yield _finding(run, "warning", harmful, len(spikes), far)
    elif large := next(filter(is_large, worst_first(spikes)), None):
        yield _finding(run, "note", large, len(spikes), far)


def _finding(run: Evidence, severity: Severity, spike: Incident, count: int, far: float) -> Finding:
    inputs = list(far_inputs(run, spike, far))
    sentences = [f"At iteration {spike.at.iteration} {spike}.", *inputs]
    for unusual in (_new_rate, _place_in_the_run, _leaping_layers, _lasting_harm):
        sentences += unusual(run, spike)
    if count > 1:
        sentences.append(f"There were {count} spikes in all.")
    return Finding.of(
        severity,
        spike.run.engine,
        " ".join(sentences) + indices_of_step(run, spike.at),
        at=spike.at,
        location=data_location(run, spike.at) if inputs else spike.run.location,
        hint=next_step(run, spike),
        evidence={"value": spike.at.value, "usual": spike.at.usual},
    )


def _is_harmful(run: Evidence, spike: Incident, far: float) -> bool:
    given = run.first("dataloader_calls", ["lengths"], spike.run.where, call="load")
    if given is None or min(given.lengths or [-1]) < 0 or spike.run.backward_calls < spike.run.steps / 2:
        return False
    return any(far_inputs(run, spike, far)) or (any(_lasting_harm(run, spike)) and not _is_planned(run, spike))


def _is_planned(run: Evidence, spike: Incident) -> bool:
    """A schedule raises the rate, and a curriculum makes the task harder between epochs or with another loader."""
    changes = _changes_before(run, spike)
    return any(_new_rate(run, spike)) or (bool(changes) and "load" not in changes)


def _changes_before(run: Evidence, spike: Incident) -> dict[str, str]:
    """A sentence for each thing that happened since the step before."""
    step = run.first("steps", [], **spike.step)
    previous = run.first("steps", [], **spike.step | {"iteration": spike.at.iteration - 1})
    if step is None or previous is None:
        return {}
    between = (pc.field("seq") > previous.seq) & (pc.field("seq") < step.seq)
    found = {}
    if run.first("loads", [], between):
        found["load"] = "It was the first step after a state was loaded."
    if run.first("dataloader_calls", [], between, origin="set_data", engine_id=step.engine_id):
        found["data"] = "The engine had just been given other data."
    if step.epoch != previous.epoch:
        found["epoch"] = f"It was the first step of epoch {step.epoch}."
    return found


def _new_rate(run: Evidence, spike: Incident) -> Iterator[str]:
    rates = rate(run, spike.run)
    recent = rates.values[rates.iteration <= spike.at.iteration][-_STEPS // 2 :]
    if len(recent) and recent.max() > 2 * recent[: recent.argmax() + 1].min():
        yield f"The learning rate had just risen from {number(recent.min(), 3)} to {number(recent.max(), 3)}."


def _lasting_harm(run: Evidence, spike: Incident) -> Iterator[str]:
    """Adversaries' losses, of which there are several, rise and fall for good reasons."""
    curves = list(losses(run, spike.run).values())
    if len(curves) != 1:
        return
    before = curves[0].values[curves[0].iteration < spike.at.iteration][-_STEPS:]
    after = curves[0].values[curves[0].iteration > spike.at.iteration]
    if len(before) and len(after) >= _STEPS:
        level, final = np.median(before), np.median(after[-_STEPS:])
        stays_up = np.quantile(after, 0.1) > 2 * level
        if stays_up and final > 3 * level > 0:
            yield f"The loss never came back: it ends at about {number(final, 3)}."


def _place_in_the_run(run: Evidence, spike: Incident) -> Iterator[str]:
    yield from _changes_before(run, spike).values()
    for leaf, earlier in batch_beside_earlier(run, spike):
        if leaf.shape and (usual := np.median([row.shape[0] for row in earlier if row.shape] or [0])) > leaf.shape[0]:
            yield f"The batch was short: {leaf.shape[0]} samples instead of {usual:.0f}."
        return


def _leaping_layers(run: Evidence, spike: Incident) -> Iterator[str]:
    iteration = spike.at.iteration
    window = spike.run.where & (pc.field("iteration") >= iteration - _STEPS) & (pc.field("iteration") <= iteration)
    factors = {}
    for (_, name), rows in run.groups("grad_stats", ["model", "parameter"], ["iteration", "norm"], window).items():
        now, before = rows.norm[rows.iteration == iteration], rows.norm[rows.iteration < iteration]
        if len(now) and len(before) and now[0] > 3 * np.median(before) > 0:
            factors[name] = now[0] / np.median(before)
    if leapt := [f"{name} ({factors[name]:,.0f} times)" for name in sorted(factors, key=lambda name: -factors[name])]:
        yield f"The gradients rose most in {listing(leapt)}."
