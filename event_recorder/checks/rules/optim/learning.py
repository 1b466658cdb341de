"""A loss that does not fall, and steps that are too large or too small to lower it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Curve, EngineRun, Evidence, Finding, Row, grouped, rule
from event_recorder.checks.courses import Course, courses
from event_recorder.checks.findings import Severity
from event_recorder.checks.samples import far_inputs
from event_recorder.text import listing
from event_recorder.views.curves import Floats
from event_recorder.views.incidents import incidents

#: As multiples of chance. A model learns a little of any data by heart, and its last steps leave it a little off.
_NEAR_CHANCE = (0.98, 1.2)
#: A flat loss is poor from this multiple of chance on, or of the lowest guess at it.
_POOR = 0.9
_POOR_BY_GUESS = 0.75
#: A loss that is lower by this share has clearly fallen.
_CLEAR_FALL = 0.2
#: A step is compared with this where the weights are smaller, as those that start at zero are.
_SMALL_WEIGHT = 0.01
#: Up to this, the rate may be to blame for small steps. Above it, only the gradients can be.
_SMALL_RATE = 1e-4


def _is_warming_up(run: Evidence, training: EngineRun) -> bool:
    rates = (run.steps_in(number, training).lr for number in run.optimizers)
    return any(len(own) > 1 and own[-1] > own[:-1].max() for own in rates)


def _starts_trained(run: Evidence, training: EngineRun) -> bool:
    """It goes on from an earlier run, or from weights or progress that were loaded."""
    is_loaded = run.first("loads", [], pc.field("iteration").is_null() | (pc.field("iteration") == 0))
    return bool(is_loaded or training is not run.trainings[0] or training.start is None or training.start.iteration)


def _is_stuck(run: Evidence, course: Course, fall: float) -> bool:
    if course.loss.min() < 0 or _is_warming_up(run, course.training):
        return False
    # Slow learning keeps its pace. A model that only finds the mean of the targets slows down.
    first_fall, last_fall = -np.diff(course.stages)[[0, -1]]
    is_still_falling = course.has_fallen(fall, since=max(len(course.stages) - 3, 0)) and last_fall >= first_fall / 2
    if course.chance and _NEAR_CHANCE[0] <= course.end / course.chance <= _NEAR_CHANCE[1] and not is_still_falling:
        return True
    is_flat = not course.has_fallen(fall) and course.end > (1 - _CLEAR_FALL) * course.start
    is_poor = course.end >= (_POOR if course.chance else _POOR_BY_GUESS) * course.lowest_chance
    return is_flat and is_poor and not _starts_trained(run, course.training)


def _judged(run: Evidence) -> Iterator[Course]:
    """Without the trials before a run of the same engine that did learn."""
    learnt = {one.engine_id: one.seq for one, course in courses(run).items() if course.has_fallen(_CLEAR_FALL)}
    return (course for one, course in courses(run).items() if one.seq >= learnt.get(one.engine_id, 0))


def _finding(run: Evidence, course: Course, message: str, min_steps: int) -> Finding:
    training = course.training
    severity: Severity = "warning" if training.steps >= min_steps else "note"
    location = run.backward_location(training)
    return Finding.of(severity, training.engine, message, at=training, location=location, evidence=course.numbers())


@rule("not-learning")
def loss_does_not_fall(run: Evidence, *, fall: float = 0.005, min_steps: int = 64) -> Iterator[Finding]:
    """The training loss fell by less than a share of `fall` and no more than noise would give, or it levelled off at
    what a model that ignores its input gets. It is a note below `min_steps` steps. Left out are adversarial and
    reinforcement losses, a warm-up that is not over, a trial before a run that learnt, and a model that starts well
    below chance."""
    for course in (course for course in _judged(run) if _is_stuck(run, course, fall)):
        message = f"{course}."
        if course.chance is not None:
            message += f" A model that ignores its input gets about {course.chance:.4g}."
        yield _finding(run, course, message, min_steps)


@rule("not-learning", hint="Check the sign of the loss, and of each of its terms.")
def loss_runs_away_below_zero(
    run: Evidence, *, growth: float = 10, pace: float = 0.8, min_steps: int = 64
) -> Iterator[Finding]:
    """The loss fell ever further below zero, to `growth` times its first size, and has kept a share of `pace` of its
    pace: it has no lower bound, as when an error is maximised. Below `min_steps` steps it is a note."""
    for course in _judged(run):
        falls = -np.diff([part.mean() for part in np.array_split(course.loss, 4)])
        # One of torch's losses cannot be negative, so any depth will do.
        is_far = course.end < -(1 if course.chance else growth) * max(abs(course.start), 1 / 2)
        if is_far and (falls > 0).all() and falls[-1] >= pace * falls[0]:
            yield _finding(run, course, f"{course}, and shows no sign of a lower bound.", min_steps)


def _sampled_steps(run: Evidence) -> Iterator[tuple[EngineRun, list[Row], Floats]]:
    """For each run and optimizer: its rows of `weights`, each with its relative `size`, and the rates of its steps."""
    rows = run.rows("weights", None, pc.is_finite(pc.field("update_rms")), moment="step")
    for (*_, optimizer_id), own in grouped(rows, "engine_id", "engine_run", "optimizer_id").items():
        training = run.run_of(own[0])
        if training in run.trainings and not run.is_rate_search(training):
            for row in own:
                row.size = row.update_rms / max(row.weight_rms, _SMALL_WEIGHT)
            rates = np.nan_to_num(run.steps_in(optimizer_id, training).lr)
            if len(rates) >= 4:
                yield training, own, rates


def _of_optimizer(run: Evidence, row: Row, severity: Severity, message: str) -> Finding:
    """It has no iteration, so that a cause from any moment of the run explains it."""
    at = Row(engine=row.engine, engine_run=row.engine_run, optimizer_id=row.optimizer_id)
    return Finding.of(severity, row.optimizer, message, at=at, location=run.optimizer_location(row.optimizer_id))


@rule("learning-rate-too-high", tables="weights")
def large_steps_set_the_model_back(
    run: Evidence, *, step_size: float = 0.2, setback: float = 1.2, spike: float = 3, min_steps: int = 24
) -> Iterator[Finding]:
    """In at least `min_steps` steps, one changed the weights by a share of `step_size` of their size. For half the run
    the loss then averaged `setback` times its first value and chance, or it shot up to `spike` times that value and
    never came back below it. A run whose loss leapt at an input far out of range is left to `spike`."""
    judged = {course.training: course for course in _judged(run) if course.training.steps >= min_steps}
    for training, rows, rates in _sampled_steps(run):
        steps = grouped((row for row in rows if row.size and row.weight_rms > _SMALL_WEIGHT / 10), "call_seq").values()
        size = max((float(np.median([row.size for row in step])) for step in steps), default=0)
        if size < step_size or (course := judged.get(training)) is None or course.loss[0] <= 0:
            continue
        untrained = max(course.loss[0], course.lowest_chance)
        is_set_back = sum(part.mean() >= setback * untrained for part in np.array_split(course.loss, 4)) >= 2
        is_wrecked = course.loss.max() >= spike * course.loss[0] and course.end >= _POOR * untrained
        spikes = (one for one in incidents(run) if one.run is training and one.kind == "spike")
        if (is_set_back or is_wrecked) and not any(any(far_inputs(run, one)) for one in spikes):
            message = f"At a rate of {rates.max():.3g}, one step changed the weights by {size:.2g} times their size."
            yield _of_optimizer(run, rows[0], "warning", f"{message} {course}.")


@rule("weights-not-moving", tables="weights", symptom=True)
def steps_are_tiny(
    run: Evidence, *, tiny_step: float = 1e-6, drift: float = 0.005, fall: float = 0.005, min_steps: int = 20
) -> Iterator[Finding]:
    """In at least `min_steps` steps, none changed a sampled parameter by `tiny_step` of its size. Or the loss fell by
    less than a share of `fall`, while at a small rate all steps together could change the typical parameter by less
    than a share of `drift`. A warm-up that is not over is fine, and so is a loss that has reached zero."""
    stuck = {course.training for course in _judged(run) if _is_stuck(run, course, fall)}
    for training, rows, rates in _sampled_steps(run):
        sizes = np.array([row.size for row in rows])
        # Large gradients at a usual rate move other weights than the sampled ones, such as an embedding's used rows.
        norms = np.nan_to_num(run.gradient_norms.get((rows[0].optimizer_id, training), Curve()).values)
        all_rates = np.nan_to_num(run.arrays("optimizer_steps", ["lr"], training.where).lr)
        may_move_others = all_rates.max() > _SMALL_RATE and all_rates.max() * norms.max(initial=0) > tiny_step
        is_converged = rates.max() > _SMALL_RATE and 0 < abs(run.loss(training).values[-4:]).max(initial=0) < 1e-4
        is_tiny = sizes.max() < tiny_step and not (may_move_others or is_converged or _is_warming_up(run, training))
        is_too_small = training in stuck and rates.max() <= _SMALL_RATE and np.median(sizes) * len(rates) < drift
        if len(rates) >= min_steps and (is_tiny or is_too_small):
            message = (
                f"{rows[0].optimizer}'s {len(rates)} steps, at a rate of at most {rates.max():.3g}, changed the "
                f"weights by at most {sizes.max():.1g} of their size each."
            )
            yield _of_optimizer(run, rows[0], "warning" if rates.any() else "error", message)


@rule(
    "weights-not-moving",
    tables="weights",
    root=True,
    hint="Keep the weights in float32, and compute under torch.autocast.",
)
def updates_are_rounded_away(run: Evidence, *, moved: float = 0.1, min_steps: int = 20) -> Iterator[Finding]:
    """The weights have 16 bits, and in at least `min_steps` steps, none changed a share of `moved` of the typical
    parameter's values: the updates are smaller than the gap between two numbers."""
    for training, rows, rates in _sampled_steps(run):
        share = np.median([max(row.moved for row in own) for own in grouped(rows, "model", "parameter").values()])
        is_narrow = all(row.dtype in ("bfloat16", "float16") for row in rows)
        should_move = len(rates) >= min_steps and rates.any() and not _is_warming_up(run, training)
        if is_narrow and should_move and share < moved:
            message = (
                f"A step at a rate of up to {rates.max():.3g} changes only {share:.0%} of the {rows[0].dtype} weights. "
                "The other updates are lost to rounding."
            )
            yield replace(_of_optimizer(run, rows[0], "warning", message), subject=rows[0].dtype)


@rule(
    "weights-not-moving",
    explains="parameter-not-in-optimizer",
    root=True,
    hint="Check which parameters are frozen with requires_grad, and which ones the optimizer is given.",
)
def optimizer_holds_only_frozen_parameters(run: Evidence) -> Iterator[Finding]:
    """All parameters of all optimizers that stepped in a run are frozen, so that no step can change anything."""
    for training in run.trainings:
        stepping = {number for number in run.optimizers if len(run.steps_in(number, training).seq)}
        held = [row for row in run.parameters_of(training) if row.optimizer_id in stepping]
        if held and not any(row.requires_grad for row in held):
            message = f"{held[0].optimizer} holds only frozen parameters: {listing(run.names(held), 8)}."
            yield _of_optimizer(run, held[0], "error", message)
