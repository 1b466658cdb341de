"""A loss that does not fall.

Many healthy losses do not: those of adversaries, of reinforcement learning, and of a model that starts converged. So
these rules judge only a run that minimises one objective, on data that is given rather than made as it goes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Curve, EngineRun, Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.optim.weights import relative, weight_changes
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.OPTIM | Channel.OUTPUT | Channel.DATA
#: Fewer steps say nothing, and get no note either.
_FEWEST_STEPS = 16
#: As multiples of chance. A model learns a little of any data by heart, and its last steps leave it a little off.
_BELOW_CHANCE, _ABOVE_CHANCE = 0.98, 1.2
_NEXT = (
    "Try to overfit one batch: run([batch], max_epochs=200). If that fails, look at the model and the loss. If it "
    "works, check that inputs and targets belong together, and try a rate ten times higher and lower."
)


@dataclass(frozen=True)
class Course:
    """How the loss of one run went."""

    training: EngineRun
    loss: Any
    #: Its mean in up to four equal stretches, and how much two of those would differ by chance.
    stages: Any
    noise: float
    #: The loss of a model that ignores its input, if the loss function is known.
    chance: float | None

    @property
    def late(self) -> Any:
        return self.loss[-(len(self.loss) // 4) :]

    @property
    def start(self) -> float:
        return float(self.loss[:3].mean())

    @property
    def end(self) -> float:
        return float(self.stages[-1])

    def has_fallen(self, share: float, since: int = 0) -> bool:
        return bool(self.stages[since] - self.end > max(share * abs(self.end), 2 * self.noise))

    def is_still_falling(self, share: float) -> bool:
        """Slow learning keeps its pace. A model that only finds the mean of the targets slows down."""
        first, last = -np.diff(self.stages)[[0, -1]]
        return self.has_fallen(share, since=max(len(self.stages) - 3, 0)) and bool(last >= first / 2)

    def numbers(self) -> dict[str, float | None]:
        return {"first_loss": self.start, "last_loss": self.end, "steps": self.training.steps, "chance": self.chance}


def _stages(run: Evidence, training: EngineRun, loss: Curve) -> tuple[Any, float]:
    """Whole passes over one data set hold the same samples, so their means differ far less than their batches do."""
    length = _data_length(run, training)
    passes = len(loss) // length if length > 0 and len(loss) == training.steps else 0
    values = loss.values[: passes * length].reshape(passes, length).mean(axis=1) if passes >= 3 else loss.values
    parts = np.array_split(values, min(4, len(values)))
    # Second differences leave out a slow trend.
    jitter = float(np.median(np.abs(np.diff(values, 2)))) / 1.65 if len(values) >= 4 else 0
    return np.array([part.mean() for part in parts]), jitter * math.sqrt(2 / len(parts[-1]))


def _data_length(run: Evidence, training: EngineRun) -> int:
    """-1 if it is not known."""
    loads = (load for load in reversed(run.loads) if load.engine_id == training.engine_id)
    return next((int(load.length) for load in loads if load.engine_run <= training.engine_run), -1)


@view
def _courses(run: Evidence) -> list[Course]:
    found = []
    for training in run.trainings:
        if training.steps < _FEWEST_STEPS or run.manifest.settings.get("fake_data"):
            continue
        loss = run.loss(training)
        if len(loss) < _FEWEST_STEPS or not np.isfinite(loss.values).all() or run.is_rate_search(training):
            continue
        if not _has_adversaries(run, training) and _has_given_data(run, training):
            found.append(Course(training, loss.values, *_stages(run, training, loss), _chance(run, training)))
    return found


def _has_adversaries(run: Evidence, training: EngineRun) -> bool:
    """Several optimizers, each with a backward pass of its own."""
    optimizers = [number for number in run.optimizers if _steps_in(run, number, training).any()]
    if len(optimizers) < 2:
        return False
    most_steps = max(_steps_in(run, number, training).sum() for number in optimizers)
    return bool(len(run.objectives(training)) > 1 or training.backward_calls > most_steps)


def _steps_in(run: Evidence, optimizer_id: int, training: EngineRun) -> Any:
    steps = run.optimizer_steps(optimizer_id)
    return (steps.engine_id == training.engine_id) & (steps.engine_run == training.engine_run)


@view
def _loss_calls(run: Evidence, training: EngineRun) -> list[Row]:
    return run.rows("losses", None, training.where) if run.has("losses") else []


@view
def _batch_leaves(run: Evidence, training: EngineRun) -> list[Row]:
    """The arrays of its first batches."""
    first = run.loss(training).iteration[0]
    chosen = training.where & (pc.field("iteration") < int(first) + 8) & pc.field("device").is_valid()
    return run.rows("tensors", ["path", "dtype", "shape", "std", "max"], chosen, source="batch")


def _has_given_data(run: Evidence, training: EngineRun) -> bool:
    """Its batches hold arrays; and they come from a set of known size, or hold the targets of a known loss."""
    if not any(leaf.shape for leaf in _batch_leaves(run, training)):
        return False
    calls = _loss_calls(run, training)
    return _data_length(run, training) > 0 or bool(calls and all(call.target_path is not None for call in calls))


def _target_variance(run: Evidence, training: EngineRun, calls: list[Row]) -> float:
    """Over the batches that give the last losses. If they hold no targets, the inspected steps give a rough figure."""
    if (path := calls[0].target_path) is not None:
        batches = run.arrays("tensors", ["mean", "std"], training.where, source="batch", path=path)
        if len(batches.std) and np.isfinite(batches.std).all():
            late = slice(len(batches.std) * 3 // 4, None)
            return float(np.mean(batches.std[late] ** 2) + np.var(batches.mean[late]))
    return float(np.mean([(call.target_std or 0) ** 2 for call in calls]))


def _chance(run: Evidence, training: EngineRun) -> float | None:
    calls = _loss_calls(run, training)
    if len({(call.function, call.location) for call in calls}) != 1 or calls[0].reduction != "mean":
        return None
    function, shape = calls[0].function, calls[0].input_shape
    if function in ("cross_entropy", "nll_loss") and shape:
        return math.log(max(shape[1] if len(shape) > 1 else shape[0], 2))
    variance = _target_variance(run, training, calls)
    if function.startswith("binary_cross_entropy"):
        return _entropy(0.5 - math.sqrt(max(0.25 - variance, 0)))
    return {"mse_loss": variance, "l1_loss": math.sqrt(2 * variance / math.pi)}.get(function) or None


def _entropy(share: float) -> float | None:
    return -share * math.log(share) - (1 - share) * math.log(1 - share) if share > 0 else None


def _lowest_chance(run: Evidence, course: Course) -> float:
    """Where the loss function is not known, the least that ignoring the input could give for any array of the batch."""
    if course.chance is not None:
        return course.chance
    guesses = []
    for leaves in grouped(_batch_leaves(run, course.training), "path").values():
        if spread := float(np.mean([leaf.std or 0 for leaf in leaves])):
            is_index = "int" in leaves[0].dtype and all(leaf.max is not None for leaf in leaves)
            guesses.append(math.log(max(2, *(leaf.max + 1 for leaf in leaves))) if is_index else min(spread, spread**2))
    return min(guesses, default=math.inf)


def _starts_trained(run: Evidence, training: EngineRun) -> bool:
    """It goes on from an earlier run, or from weights or progress that were loaded."""
    began = training.start.seq if training.start else math.inf
    has_earlier_run = any(other.start and other.start.seq < began for other in run.trainings)
    before_training = pc.field("iteration").is_null() | (pc.field("iteration") == 0)
    loaded = run.has("state_loads") and run.first("state_loads", [], before_training, role="model") is not None
    return bool(
        has_earlier_run or loaded or run.count("restores") or training.start is None or training.start.iteration
    )


def _is_warming_up(run: Evidence, training: EngineRun) -> bool:
    for number in run.optimizers:
        rates = run.optimizer_steps(number).lr[_steps_in(run, number, training)]
        if len(rates) > 1 and rates[-1] > rates[:-1].max():
            return True
    return False


def _is_stuck(run: Evidence, course: Course, fall: float) -> bool:
    if course.loss.min() < 0 or _is_warming_up(run, course.training):
        return False
    near_chance = course.chance is not None and _BELOW_CHANCE <= course.end / course.chance <= _ABOVE_CHANCE
    if near_chance and not course.is_still_falling(fall):
        return True
    is_flat = not course.has_fallen(fall) and course.end > 0.8 * course.start
    is_poor = course.end >= (0.75 if course.chance is None else 0.9) * _lowest_chance(run, course)
    return is_flat and is_poor and not _starts_trained(run, course.training)


def _finding(run: Evidence, course: Course, severity: Severity, message: str, location: str | None) -> Finding:
    training = course.training
    at = Row(engine=training.engine, engine_run=training.engine_run)
    return Finding.of(severity, training.engine, message, at=at, location=location, evidence=course.numbers())


def _counts(run: Evidence, course: Course, min_steps: int) -> bool:
    """Whether it is long enough, and no mere trial before a run of the same engine that did learn."""
    own = course.training
    later = (
        one
        for one in _courses(run)
        if one.training.engine_id == own.engine_id and one.training.engine_run > own.engine_run
    )
    return own.steps >= min_steps and not any(one.has_fallen(0.2) for one in later)


def _severity(run: Evidence, course: Course, min_steps: int) -> Severity:
    return "warning" if _counts(run, course, min_steps) else "note"


@rule("not-learning", needs=_NEEDS, symptom=True, hint=_NEXT)
def loss_does_not_fall(run: Evidence, *, fall: float = 0.005, min_steps: int = 64) -> Iterator[Finding]:
    """The training loss fell by less than a share of `fall` and no more than noise would give, or it levelled off at
    what a model that ignores its input gets. It is a note below `min_steps` steps, or if a later run of the engine
    learnt. Left out are adversarial and reinforcement losses, a warm-up that is not over, and a model that starts
    well below chance."""
    for course in _courses(run):
        if _is_stuck(run, course, fall):
            message = (
                f"The training loss was {course.start:.4g} at the start and {course.end:.4g} at the end of "
                f"{course.training.steps} steps."
            )
            if course.chance is not None:
                message += f" A model that ignores its input gets about {course.chance:.4g}."
            severity = _severity(run, course, min_steps)
            yield _finding(run, course, severity, message, run.backward_location(course.training))


@rule("not-learning", needs=_NEEDS, symptom=True, hint="Check the sign of the loss, and of each of its terms.")
def loss_runs_away_below_zero(run: Evidence, *, growth: float = 10, min_steps: int = 64) -> Iterator[Finding]:
    """The loss fell ever further below zero, to `growth` times its first size, and has not slowed down: it has no lower
    bound, as when an error is maximised. Below `min_steps` steps it is a note."""
    for course in _courses(run):
        quarters = [part.mean() for part in np.array_split(course.loss, 4)]
        falls = -np.diff(quarters)
        # One of torch's losses cannot be negative, so that far less will do.
        is_far = course.end < -(growth if course.chance is None else 1.5) * max(abs(course.start), 0.5)
        if is_far and (falls > 0).all() and falls[-1] >= 0.8 * falls[0]:
            message = (
                f"The training loss went from {course.start:.4g} to {course.end:.4g} in {course.training.steps} "
                "steps, and shows no sign of a lower bound."
            )
            severity = _severity(run, course, min_steps)
            yield _finding(run, course, severity, message, run.backward_location(course.training))


def _largest_step(run: Evidence, training: EngineRun) -> tuple[float, Row] | None:
    """The largest of the typical relative updates, with a row of that step. Weights that start at zero are left out."""
    rows = [row for row in weight_changes(run, training) if row.step and (row.weight_rms or 0) > 1e-3]
    steps = grouped((row for row in rows if row.update_rms), "call_seq").values()
    sizes = [(float(np.median([row.update_rms / row.weight_rms for row in step])), step[0]) for step in steps]
    return max(sizes, key=lambda pair: pair[0], default=None)


def _highest_rate(run: Evidence, optimizer_id: int, training: EngineRun) -> float:
    return float(np.nan_to_num(run.optimizer_steps(optimizer_id).lr[_steps_in(run, optimizer_id, training)]).max())


def _rate_finding(run: Evidence, course: Course, size: float, row: Row, severity: Severity) -> Finding:
    rate = _highest_rate(run, row.optimizer_id, course.training)
    return Finding.of(
        severity,
        row.optimizer,
        f"At a rate of {rate:.3g}, one step of {row.optimizer} changed the weights by {size:.2g} times their size. The "
        f"loss went from {course.loss[0]:.4g} to {course.end:.4g} in {course.training.steps} steps.",
        at=Row(engine=row.engine, engine_run=row.engine_run, optimizer_id=row.optimizer_id),
        location=run.optimizer_location(row.optimizer_id),
        evidence={**course.numbers(), "rate": rate, "relative_step": size},
    )


_RATE_EFFECTS = ["not-learning", "dead-relu", "early-stopping-misfire"]
_RATE_HINT = "Divide the learning rate by ten until the loss falls, or look for one with FastaiLRFinder."


@rule("learning-rate-too-high", needs=_NEEDS, tables="weight_changes", explains=_RATE_EFFECTS, hint=_RATE_HINT)
def large_steps_raise_the_loss(
    run: Evidence, *, step_size: float = 0.05, rise: float = 1.5, min_steps: int = 24
) -> Iterator[Finding]:
    """A step changed the weights by a share of `step_size` of their size, and the loss ended at `rise` times its first
    value and above chance. Below `min_steps` steps it is a note."""
    for course in _courses(run):
        lowest_late = np.quantile(course.late, 0.25)
        has_risen = lowest_late >= rise * course.loss[0] > 0 and lowest_late >= _lowest_chance(run, course)
        # A loss that is maximised by mistake climbs steadily, at any rate.
        needed = step_size * (4 if (np.diff(course.stages) > 0).all() else 1)
        if has_risen and (step := _largest_step(run, course.training)) and step[0] >= needed:
            yield _rate_finding(run, course, *step, _severity(run, course, min_steps))


@rule("learning-rate-too-high", needs=_NEEDS, tables="weight_changes", explains=_RATE_EFFECTS, hint=_RATE_HINT)
def huge_steps_wreck_the_model(
    run: Evidence, *, huge_step: float = 1.0, spike: float = 3, min_steps: int = 24
) -> Iterator[Finding]:
    """A step changed the weights by `huge_step` times their size, the loss shot up to `spike` times its first value,
    and it never came back below that first value. Below `min_steps` steps it is a note."""
    for course in _courses(run):
        first = course.loss[0]
        is_wrecked = course.loss.max() >= spike * first > 0 and course.end >= 0.9 * max(
            first, _lowest_chance(run, course)
        )
        if is_wrecked and (step := _largest_step(run, course.training)) and step[0] >= huge_step:
            yield _rate_finding(run, course, *step, _severity(run, course, min_steps))


@rule("learning-rate-too-high", needs=_NEEDS, tables="weight_changes", explains=_RATE_EFFECTS, hint=_RATE_HINT)
def large_steps_set_the_model_back(
    run: Evidence, *, large_step: float = 0.2, setback: float = 1.2, min_steps: int = 24
) -> Iterator[Finding]:
    """A step changed the weights by a share of `large_step` of their size, and in each of the first two quarters of the
    run the loss averaged `setback` times its first value and chance, or more, even if it recovered later.
    Below `min_steps` steps it is a note."""
    for course in _courses(run):
        untrained = max(course.loss[0], _lowest_chance(run, course))
        is_worse = all(part.mean() >= setback * untrained > 0 for part in np.array_split(course.loss, 4)[:2])
        if is_worse and (step := _largest_step(run, course.training)) and step[0] >= large_step:
            yield _rate_finding(run, course, *step, _severity(run, course, min_steps))


@rule(
    "weights-not-moving",
    needs=_NEEDS,
    tables="weight_changes",
    explains=["not-learning"],
    symptom=True,
    hint="Raise the learning rate, or look for one with FastaiLRFinder.",
)
def steps_are_too_small_to_lower_the_loss(
    run: Evidence, *, drift: float = 0.002, fall: float = 0.005, min_steps: int = 64
) -> Iterator[Finding]:
    """The loss fell by less than a share of `fall`, and at a rate of 0.0001 or less, the whole run changed the typical
    parameter by less than a share of `drift` of its size. Below `min_steps` steps nothing is said."""
    for course in _courses(run):
        if not _counts(run, course, min_steps) or not _is_stuck(run, course, fall):
            continue
        last = [rows[-1] for rows in grouped(weight_changes(run, course.training), "model", "parameter").values()]
        if not last or (typical := float(np.median([relative(row.drift_rms, row) for row in last]))) >= drift:
            continue
        row = last[0]
        if (rate := _highest_rate(run, row.optimizer_id, course.training)) <= 1e-4:
            yield Finding.warning(
                row.optimizer,
                f"{row.optimizer}'s steps, at a rate of at most {rate:.3g}, changed the weights by {typical:.1g} of "
                "their size in the whole run.",
                at=Row(engine=row.engine, engine_run=row.engine_run, optimizer_id=row.optimizer_id),
                location=run.optimizer_location(row.optimizer_id),
                evidence={**course.numbers(), "rate": rate, "relative_drift": typical},
            )
