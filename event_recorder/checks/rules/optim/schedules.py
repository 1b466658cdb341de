"""Learning-rate schedules that run at the wrong pace, or reach no optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from event_recorder.checks.evidence import IN_ENGINE, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import plural
from event_recorder.views.tables import Row


@dataclass(frozen=True)
class Schedule:
    """A scheduler that was called inside an engine, with the rates of its first parameter group."""

    #: The row of its first call, which names the scheduler and the optimizer.
    first: Row
    seq: Any
    before: Any
    after: Any
    #: The number of calls that it was planned for, if it has one.
    horizon: int | None
    #: Where the handler that steps it was attached, else where it was made.
    location: str | None
    #: The steps that its optimizer took inside engines, in how many epochs, and how many epochs were planned.
    steps: int
    epochs: int
    planned_epochs: int
    #: Those that an earlier launch had done, if this one resumed it.
    epochs_before: int

    @property
    def is_per_iteration(self) -> bool:
        return self.steps > 0 and len(self.seq) >= max(self.steps / 2, 3 * self.epochs)

    @property
    def calls_per_epoch(self) -> float:
        return len(self.seq) / self.epochs

    @property
    def peak(self) -> float:
        """The rate before the first call counts only if the schedule starts from it, and not with a warm-up."""
        highest = float(np.nanmax(self.after))
        return max(highest, float(self.before[0])) if self.after[0] == highest else highest


@view
def schedules(run: Evidence) -> list[Schedule]:
    made = {row.scheduler_id: row for row in run.rows("schedulers")}
    found = []
    for called in run.totals("scheduler_steps", ["scheduler_id"], IN_ENGINE, calls=("seq", "count")):
        first = run.first("scheduler_steps", None, IN_ENGINE, scheduler_id=called.scheduler_id, setting="lr")
        if first is None:
            continue
        own = {"scheduler_id": first.scheduler_id, "setting": "lr", "group": first.group}
        calls = run.arrays("scheduler_steps", ["seq", "before", "after"], IN_ENGINE, **own)
        steps = run.optimizer_steps(first.optimizer_id)
        engine_ids = steps.engine_id[~np.isnan(steps.epoch)]
        starts = [row for row in run.runs if row.action == "start" and row.engine_id in engine_ids[:1]]
        epochs = _count_epochs(steps)
        origin = made.get(first.scheduler_id, Row(horizon=None, location=None))
        found.append(
            Schedule(
                first=first,
                seq=calls.seq,
                before=calls.before,
                after=calls.after,
                horizon=origin.horizon,
                location=run.attached_at(first.parent_seq) or origin.location,
                steps=len(engine_ids),
                epochs=epochs,
                planned_epochs=max(epochs, (starts[-1].max_epochs or 0) if starts else 0),
                epochs_before=(starts[0].epoch or 0) if starts else 0,
            )
        )
    return found


def _count_epochs(steps: Row) -> int:
    epochs = np.column_stack([steps.engine_id, steps.engine_run, steps.epoch])
    return len(np.unique(epochs[~np.isnan(epochs).any(axis=1)], axis=0))


def _too_fast(run: Evidence, schedule: Schedule, call: int, what_shows: str) -> Finding:
    name, calls = schedule.first.scheduler, len(schedule.seq)
    return Finding.error(
        name,
        f"{name} is stepped every iteration ({calls} times in {plural(schedule.epochs, 'epoch')}): {what_shows}.",
        at=run.row_at("scheduler_steps", schedule.seq[call]),
        location=schedule.location,
        evidence={"calls": calls, "epochs": schedule.epochs, "peak": schedule.peak, "last_rate": schedule.after[-1]},
    )


def _collapse(run: Evidence, schedule: Schedule, floor: float, epochs: float) -> Iterator[Finding]:
    """A finding if the rate fell below this share of its peak, for good, within the training's first epochs."""
    rates = schedule.after
    highest_to_come = np.maximum.accumulate(rates[::-1])[::-1]
    below = np.flatnonzero(highest_to_come < floor * schedule.peak)
    if len(below) and below[0] < (epochs - schedule.epochs_before) * schedule.calls_per_epoch:
        so_far = rates[: below[0] + 1]
        first_fall = int((so_far < np.maximum.accumulate(so_far)).argmax())
        fall = f"the rate fell from {schedule.peak:.3g} to {so_far[-1]:.3g} within {len(so_far)} calls"
        yield _too_fast(run, schedule, first_fall, f"{fall} and ended at {rates[-1]:.3g}")


_CADENCE_EFFECTS = ["early-stopping-misfire", "weights-not-moving", "not-learning"]
_PER_EPOCH_HINT = "Step the scheduler once an epoch, or state its schedule in iterations."


@rule("scheduler-wrong-cadence", needs=Channel.OPTIM, explains=_CADENCE_EFFECTS, hint=_PER_EPOCH_HINT)
def rate_collapses_early(run: Evidence, *, floor: float = 0.01, within: float = 0.35) -> Iterator[Finding]:
    """Stepped every iteration, the rate fell for good below `floor` of its peak within `within` of the run, or below a
    tenth of that in its first half. Most of the training then does nothing."""
    for schedule in schedules(run):
        if schedule.is_per_iteration:
            yield from _collapse(run, schedule, floor / 10, schedule.planned_epochs / 2)
            yield from _collapse(run, schedule, floor, within * schedule.planned_epochs)


@rule("scheduler-wrong-cadence", needs=Channel.OPTIM, explains=_CADENCE_EFFECTS, hint=_PER_EPOCH_HINT)
def rate_is_spent_in_first_epoch(run: Evidence, *, left: float = 0.2, min_epochs: int = 4) -> Iterator[Finding]:
    """Stepped every iteration, the rate fell below `left` of its peak in the first of at least `min_epochs` epochs,
    and ended below a thousandth of it."""
    for schedule in schedules(run):
        has_vanished = schedule.after[-1] < 1e-3 * schedule.peak
        if schedule.is_per_iteration and schedule.planned_epochs >= min_epochs and has_vanished:
            yield from _collapse(run, schedule, left, 1)


@rule("scheduler-wrong-cadence", needs=Channel.OPTIM, explains=_CADENCE_EFFECTS, hint=_PER_EPOCH_HINT)
def epoch_schedule_runs_per_iteration(run: Evidence) -> Iterator[Finding]:
    """A decay whose length fits the number of epochs is stepped every iteration, and is over within the first."""
    for schedule in schedules(run):
        horizon = schedule.horizon
        if not (horizon and schedule.is_per_iteration):
            continue
        fits_epochs = 1 < horizon <= schedule.planned_epochs and horizon < schedule.calls_per_epoch
        if fits_epochs and schedule.after[: horizon + 1].min() <= schedule.peak / 2 <= schedule.after[0]:
            what_shows = (
                f"its schedule is {horizon} calls long, which fits {schedule.planned_epochs} epochs, and was over "
                f"after {horizon} iterations"
            )
            yield _too_fast(run, schedule, 0, what_shows)


@rule(
    "scheduler-wrong-cadence",
    needs=Channel.OPTIM,
    explains=_CADENCE_EFFECTS,
    hint="Step the scheduler every iteration.",
)
def iteration_schedule_runs_per_epoch(run: Evidence, *, tolerance: float = 0.1) -> Iterator[Finding]:
    """A schedule whose length is the run's number of iterations, give or take `tolerance` of it, is stepped once an
    epoch, and so never gets past its beginning."""
    for schedule in schedules(run):
        calls, name = len(schedule.seq), schedule.first.scheduler
        if not schedule.horizon or calls > schedule.epochs + 1 or schedule.steps < max(4 * schedule.epochs, 1):
            continue
        planned_steps = schedule.planned_epochs * schedule.steps / schedule.epochs
        if abs(schedule.horizon / planned_steps - 1) <= tolerance:
            yield Finding.error(
                name,
                f"{name} was planned for {schedule.horizon} calls, the run's number of iterations, but is stepped once "
                f"an epoch ({calls} times).",
                at=schedule.first,
                location=schedule.location,
                evidence={"horizon": schedule.horizon, "calls": calls},
            )


@rule(
    "scheduler-wrong-cadence",
    needs=Channel.OPTIM,
    hint="Step the scheduler every iteration, or state its schedule in epochs.",
)
def first_change_is_out_of_reach(run: Evidence, *, min_epochs: int = 4) -> Iterator[Finding]:
    """Stepped once an epoch, a scheduler never changes the rate, as it waits for more calls than the run has epochs.
    That many iterations would be more than an epoch and less than the run. With fewer than `min_epochs` epochs, as in
    a trial, or with another number of calls, this is a note."""
    for schedule in schedules(run):
        horizon, calls, epochs = schedule.horizon, len(schedule.seq), schedule.planned_epochs
        if not (horizon and schedule.steps) or horizon <= epochs + 1 or not 2 <= calls <= schedule.epochs + 1:
            continue
        if (schedule.after == schedule.before[0]).all():
            name, per_epoch = schedule.first.scheduler, schedule.steps / schedule.epochs
            fits_iterations = per_epoch <= horizon <= epochs * per_epoch
            yield Finding.of(
                "warning" if fits_iterations and epochs >= min_epochs else "note",
                name,
                f"{name} is stepped once an epoch and planned for {horizon} calls, which {plural(epochs, 'epoch')} "
                f"cannot reach. The rate stayed at {schedule.after[0]:.3g} for all {schedule.steps} steps.",
                at=schedule.first,
                location=schedule.location,
                evidence={"horizon": horizon, "calls": calls, "steps": schedule.steps},
            )


@rule(
    "scheduler-wrong-cadence",
    needs=Channel.OPTIM,
    explains=["learning-rate-too-high", "dead-relu", "not-learning"],
    hint="Ignite's schedulers set the rate when they are called: attach one to EPOCH_STARTED or ITERATION_STARTED.",
)
def warm_up_starts_late(run: Evidence, *, drop: float = 4.0) -> Iterator[Finding]:
    """The optimizer trained for up to an epoch before the scheduler's first call cut the rate `drop` times or more,
    from where it rose. The warm-up then comes after the steps that it was meant to soften. One such step is a note."""
    for schedule in schedules(run):
        row, rates = schedule.first, schedule.after
        if len(rates) < 2 or not (rates[0] * drop <= schedule.before[0] and rates[1] > rates[0]):
            continue
        steps = run.optimizer_steps(row.optimizer_id)
        is_early = (steps.seq < row.seq) & (steps.engine_id == row.engine_id) & (steps.engine_run == row.engine_run)
        early = int(is_early.sum())
        if early and row.epoch == 1 and not run.is_rate_search(run.run_of(row)):
            yield Finding.of(
                "warning" if early > 1 else "note",
                row.scheduler,
                f"{row.optimizer} took {plural(early, 'step')} at the full rate of {schedule.before[0]:.3g} before "
                f"{row.scheduler} was first called and began its warm-up from {rates[0]:.3g}.",
                at=run.row_at("optimizer_steps", steps.seq[is_early][0]),
                location=schedule.location,
                evidence={"steps": early, "full_rate": schedule.before[0], "first_rate": rates[0]},
            )


_NO_EFFECT_EFFECTS = ["dead-relu", "weights-not-moving", "not-learning"]
_NO_EFFECT_HINT = "Make the scheduler for the optimizer that trains, once that is final, and step it during the run."


@rule("scheduler-no-effect", needs=Channel.OPTIM, explains=_NO_EFFECT_EFFECTS, hint=_NO_EFFECT_HINT)
def scheduled_optimizer_never_steps(run: Evidence) -> Iterator[Finding]:
    """The scheduler changes the rate of an optimizer that never steps, while another one trains."""
    for schedule in schedules(run):
        row = schedule.first
        if run.optimizers and row.optimizer_id not in run.optimizers:
            optimizer_id, optimizer = next(iter(run.optimizers.items()))
            rate = run.optimizer_steps(optimizer_id).lr[-1]
            yield Finding.error(
                row.scheduler,
                f"{row.scheduler} changes the rate of a {row.optimizer} that never steps, while {optimizer} trains at "
                f"{rate:.3g}.",
                at=row,
                location=schedule.location,
                about={"optimizer": [row.optimizer_id, optimizer_id]},
                evidence={"rate": rate},
            )


@rule("scheduler-no-effect", needs=Channel.OPTIM, explains=_NO_EFFECT_EFFECTS, hint=_NO_EFFECT_HINT)
def scheduled_rate_is_set_back(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """The scheduler set a new rate `min_times` times or more, and the optimizer never used one: something sets it
    back."""
    for schedule in schedules(run):
        row, steps = schedule.first, run.optimizer_steps(schedule.first.optimizer_id)
        rates = np.concatenate([[np.nan], steps.lr, [np.nan]])
        position = np.searchsorted(steps.seq, schedule.seq)
        old, used, wanted = rates[position], rates[position + 1], schedule.after
        was_taken_up = ((used == wanted) & (wanted != schedule.before)).any()
        undone = np.flatnonzero((used == old) & (used != wanted))
        if row.group == 0 and len(undone) >= min_times and not was_taken_up:
            first = undone[0]
            yield Finding.error(
                row.scheduler,
                f"{row.scheduler} set another rate {len(undone)} times, first {wanted[first]:.3g}, but "
                f"{row.optimizer} went on with {used[first]:.3g}: something sets it back.",
                at=run.row_at("scheduler_steps", schedule.seq[first]),
                location=schedule.location,
                evidence={"times": len(undone), "scheduled": wanted[first], "used": used[first]},
            )


@rule("scheduler-no-effect", needs=Channel.OPTIM, explains=_NO_EFFECT_EFFECTS, hint=_NO_EFFECT_HINT)
def scheduler_is_never_stepped(run: Evidence, *, min_steps: int = 4, min_epochs: int = 2) -> Iterator[Finding]:
    """A scheduler was not stepped while its optimizer took `min_steps` steps in `min_epochs` epochs at one rate. It is
    an error, in any number of epochs, if that rate is the zero at which a warm-up starts."""
    # The last to be made for each optimizer, as the others are parts of it or have been replaced.
    latest = {row.optimizer_id: row for row in sorted(run.rows("schedulers"), key=lambda row: row.scheduler_id)}
    for optimizer_id, made in latest.items():
        steps = run.optimizer_steps(optimizer_id)
        if len(steps.seq) < min_steps or len(np.unique(steps.lr)) > 1:
            continue
        calls = [schedule.seq for schedule in schedules(run) if schedule.first.optimizer_id == optimizer_id]
        if any(((seq > steps.seq[0]) & (seq < steps.seq[-1])).any() for seq in calls):
            continue
        rate = steps.lr[0]
        if rate == 0 or _count_epochs(steps) >= min_epochs:
            yield Finding.of(
                "error" if rate == 0 else "warning",
                made.scheduler,
                f"{made.scheduler} was not stepped while {made.optimizer} took {len(steps.seq)} steps, all at a rate "
                f"of {rate:.3g}.",
                at=run.row_at("optimizer_steps", steps.seq[0]),
                location=made.location,
                evidence={"steps": len(steps.seq), "rate": rate},
            )
