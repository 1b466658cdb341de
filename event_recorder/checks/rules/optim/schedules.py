"""Learning-rate schedules that run at the wrong pace, or reach no optimizer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from event_recorder.checks import Evidence, Finding, Row, rule, view
from event_recorder.checks.evidence import IN_ENGINE
from event_recorder.checks.findings import Severity
from event_recorder.text import plural


class Schedule:
    """A scheduler that was called inside an engine, with the rates of its first parameter group."""

    def __init__(self, run: Evidence, first: Row) -> None:
        #: The row of its first call, which names the scheduler and the optimizer.
        self.first = first
        own = {"scheduler_id": first.scheduler_id, "setting": "lr", "group": first.group}
        #: Arrays of `seq`, and of the rates `before` and `after`.
        self.calls = run.arrays("scheduler_steps", ["seq", "before", "after"], IN_ENGINE, **own)
        self.count = len(self.calls.seq)
        made = run.first("schedulers", scheduler_id=first.scheduler_id) or Row(horizon=None, location=None)
        #: The number of calls that it was planned for, or 0.
        self.horizon: int = made.horizon or 0
        self._location = run.attached_at(first.parent_seq) or made.location
        steps = run.optimizer_steps(first.optimizer_id)
        engine_ids = steps.engine_id[~np.isnan(steps.epoch)]
        starts = [row for row in run.runs if row.action == "start" and row.engine_id in engine_ids[:1]]
        #: The steps that its optimizer took inside engines, and in how many epochs.
        self.steps = len(engine_ids)
        self.epochs = _count_epochs(steps)
        self.planned_epochs: int = max([self.epochs, *(row.max_epochs or 0 for row in starts[-1:])])
        #: Those that an earlier launch had done, if this one resumed it.
        self.epochs_before: int = sum(row.epoch or 0 for row in starts[:1])

    def finding(self, severity: Severity, what: str, at: Row | None = None) -> Finding:
        name = self.first.scheduler
        numbers = {"calls": self.count, "steps": self.steps, "epochs": self.epochs, "horizon": self.horizon or None}
        return Finding.of(
            severity, name, f"{name} {what}.", at=at or self.first, location=self._location, evidence=numbers
        )


@view
def _schedules(run: Evidence) -> list[Schedule]:
    called = run.totals("scheduler_steps", ["scheduler_id"], IN_ENGINE)
    firsts = (run.first("scheduler_steps", None, IN_ENGINE, setting="lr", **vars(row)) for row in called)
    return [Schedule(run, first) for first in firsts if first is not None]


def _count_epochs(steps: Row) -> int:
    epochs = np.column_stack([steps.engine_id, steps.engine_run, steps.epoch])
    return len(np.unique(epochs[~np.isnan(epochs).any(axis=1)], axis=0))


@rule("scheduler-wrong-cadence")
def epoch_schedule_runs_per_iteration(
    run: Evidence, *, floor: float = 0.01, within: float = 0.35, left: float = 0.2, min_epochs: int = 4
) -> Iterator[Finding]:
    """Stepped every iteration, the rate fell for good below a share of `floor` of its peak within a share of `within`
    of the run. Or it was down to a share of `left` in the first of at least `min_epochs` epochs, and ended below the
    floor. Or a decay whose length fits the number of epochs was over within the first."""
    for schedule in (one for one in _schedules(run) if one.steps and one.count >= max(one.steps / 2, 3 * one.epochs)):
        rates = schedule.calls.after
        peak = np.nanmax(rates)
        if rates[0] == peak:  # the rate before the first call counts only if there is no warm-up
            peak = max(peak, schedule.calls.before[0])
        per_epoch = schedule.count / schedule.epochs
        epochs_done = schedule.epochs_before + np.arange(schedule.count) / per_epoch
        later = rates[epochs_done >= within * schedule.planned_epochs]
        has_collapsed = len(later) < len(rates) and later.max(initial=rates[-1]) < floor * peak
        is_spent = rates[epochs_done >= 1].max(initial=rates[-1]) < left * peak and rates[-1] < floor * peak
        is_spent &= schedule.planned_epochs >= min_epochs and not schedule.epochs_before
        fits_epochs = 1 < schedule.horizon <= min(schedule.planned_epochs, per_epoch - 1)
        is_over = fits_epochs and rates[: schedule.horizon + 1].min() <= peak / 2 <= rates[0]
        if has_collapsed or is_spent or is_over:
            what = f"is stepped every iteration ({schedule.count} times in {plural(schedule.epochs, 'epoch')}): "
            if is_over:
                what += f"its {schedule.horizon} calls fit {schedule.planned_epochs} epochs, and were over in the first"
            else:
                what += f"the rate fell from {peak:.3g} to {rates[-1]:.3g}, most of the way early in the run"
            yield schedule.finding("error", what)


@rule("scheduler-wrong-cadence")
def iteration_schedule_runs_per_epoch(
    run: Evidence, *, tolerance: float = 0.1, min_epochs: int = 4
) -> Iterator[Finding]:
    """A schedule is stepped once an epoch, and its length is the run's number of iterations, give or take a share of
    `tolerance`. It is a warning if the rate never changes in at least `min_epochs` epochs, as the scheduler waits for
    a number of calls between an epoch's iterations and the run's."""
    for schedule in (one for one in _schedules(run) if one.horizon and one.epochs and one.count <= one.epochs + 1):
        per_epoch = schedule.steps / schedule.epochs
        planned_steps = schedule.planned_epochs * per_epoch
        what = f"is stepped once an epoch and planned for {schedule.horizon} calls, "
        is_constant = schedule.count > 1 and (schedule.calls.after == schedule.calls.before[0]).all()
        fits_iterations = max(per_epoch, schedule.planned_epochs + 2) <= schedule.horizon <= planned_steps
        if per_epoch >= 4 and abs(schedule.horizon / planned_steps - 1) <= tolerance:
            yield schedule.finding("error", f"{what}the run's number of iterations")
        elif is_constant and fits_iterations and schedule.planned_epochs >= min_epochs:
            yield schedule.finding("warning", f"{what}so the rate never changed in {schedule.epochs} epochs")


@rule(
    "scheduler-wrong-cadence",
    explains="learning-rate-too-high dead-relu",
    hint="Ignite's schedulers set the rate when they are called: attach one to EPOCH_STARTED or ITERATION_STARTED.",
)
def warm_up_starts_late(run: Evidence, *, drop: float = 4.0, min_steps: int = 2) -> Iterator[Finding]:
    """The optimizer trained for `min_steps` steps and up to an epoch before the scheduler's first call cut the rate
    `drop` times or more, from where it rose. The warm-up then comes after the steps that it was meant to soften."""
    for schedule in (one for one in _schedules(run) if one.count > 1 and one.first.epoch == 1):
        row = schedule.first
        training = run.run_of(row)
        is_warm_up = row.after * drop <= row.before and schedule.calls.after[1] > row.after
        if training and is_warm_up and not run.is_rate_search(training):
            steps = run.steps_in(row.optimizer_id, training).seq
            if (early := (steps < row.seq).sum()) >= min_steps:
                what = (
                    f"began its warm-up after {row.optimizer} took {early} steps at the full rate of {row.before:.3g}"
                )
                yield schedule.finding("warning", what, run.row_at("optimizer_steps", steps[0]))


@rule("scheduler-no-effect")
def scheduled_rate_is_not_used(run: Evidence, *, min_times: int = 2) -> Iterator[Finding]:
    """The scheduler changes the rate of an optimizer that never steps, while another one trains. Or it set a new rate
    `min_times` times or more, and its optimizer never used one: something sets it back."""
    for schedule in _schedules(run):
        row = schedule.first
        steps = run.optimizer_steps(row.optimizer_id)
        rates = np.concatenate([[np.nan], steps.lr, [np.nan]])
        position = np.searchsorted(steps.seq, schedule.calls.seq)
        used = rates[position + 1]
        wanted = schedule.calls.after
        was_taken_up = ((used == wanted) & (wanted != schedule.calls.before)).any()
        undone = ((used == rates[position]) & (used != wanted)).sum()
        if run.optimizers and not len(steps.seq):
            what = f"changes the rate of a {row.optimizer} that never steps, while another optimizer trains"
            yield replace(schedule.finding("error", what), about={})
        elif row.group == 0 and undone >= min_times and not was_taken_up:
            yield schedule.finding("error", f"set another rate {undone} times, but something set it back each time")


@rule("scheduler-no-effect")
def scheduler_is_never_stepped(run: Evidence, *, min_steps: int = 4, min_epochs: int = 2) -> Iterator[Finding]:
    """A scheduler was not stepped while its optimizer took `min_steps` steps in `min_epochs` epochs at one rate. It is
    an error, in any number of epochs, if that rate is the zero at which a warm-up starts."""
    # The last to be made for each optimizer, as the others are parts of it or have been replaced.
    latest = {row.optimizer_id: row for row in sorted(run.rows("schedulers"), key=lambda row: row.scheduler_id)}
    for optimizer_id, made in latest.items():
        steps = run.optimizer_steps(optimizer_id)
        if len(steps.seq) < min_steps or len(np.unique(steps.lr)) > 1:
            continue
        calls = [schedule.calls.seq for schedule in _schedules(run) if schedule.first.optimizer_id == optimizer_id]
        is_stepped = any(((seq > steps.seq[0]) & (seq < steps.seq[-1])).any() for seq in calls)
        rate = steps.lr[0]
        if not is_stepped and (rate == 0 or _count_epochs(steps) >= min_epochs):
            message = f"{made.scheduler} was not stepped in {len(steps.seq)} steps, all at a rate of {rate:.3g}."
            at = run.row_at("optimizer_steps", steps.seq[0])
            yield Finding.of("warning" if rate else "error", made.scheduler, message, at=at, location=made.location)
