"""Resumed runs that start over, or leave part of the training's state behind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from event_recorder.checks import EngineRun, Evidence, Finding, Row, grouped, rule, view
from event_recorder.checks.courses import courses
from event_recorder.checks.findings import Severity
from event_recorder.schema import Channel
from event_recorder.views.data import batch_signatures, data_of
from event_recorder.views.weights import checkpoints, layout, loads, weights_seen


@dataclass(frozen=True)
class Resume:
    """A training run that goes on from saved state."""

    training: EngineRun
    #: The user's line that restored the engine, or else that ran it.
    location: str | None
    #: The files that were read for it.
    reads: list[Row]
    #: For each model, optimizer and scheduler, its snapshots from the start of the first epoch on.
    parts: list[list[Row]]

    def holder(self, role: str) -> Row | None:
        return next((read for read in reversed(self.reads) if role in read.holds.split(", ")), None)

    def loses(self, name: str, role: str, effect: str, severity: Severity = "warning") -> Finding:
        why = "as nothing was loaded into it"
        if holder := self.holder(role):
            why = f"although {holder.file or 'the checkpoint'} has its state"
        elif role and self.reads:
            why = f"as {self.reads[-1].file or 'the checkpoint'} has no state for it"
        message = f"{self.training.engine} was resumed, but {name} starts afresh, {why}. {effect}."
        return Finding.of(severity, name, message, at=self.parts[0][0], location=self.location)


@view
def _resumes(run: Evidence) -> list[Resume]:
    rows = run.rows("snapshots", kind=["weights", "optimizer", "scheduler"], moment=["epoch_start", "run_end"])
    by_run = grouped(rows, "engine_id", "engine_run")
    found = []
    since = -1
    for training in (one for one in run.trainings if one.start and one.key in by_run):
        start = by_run[training.key][0]
        parts = grouped(by_run[training.key], "kind", "subject_id").values()
        parts_at_start = [part for part in parts if part[0].epoch == start.epoch]
        restores = [row for row in loads(run, "engine") if row.target_engine_id == training.engine_id]
        restores = [row for row in restores if since < row.seq < start.seq]
        # A first run that begins further on has had its counters set by hand.
        has_counters = (start.iteration or start.epoch > 1) and (restores or training.engine_run == 1)
        if has_counters or any(since < load.seq < start.seq for load, _ in _borrowed_histories(run)):
            reads = [row for row in checkpoints(run, "read") if since < row.seq < start.seq]
            location = next((row.location for row in restores[-1:] + reads[-1:]), training.location)
            found.append(Resume(training, location, reads, parts_at_start))
        since = by_run[training.key][-1].seq
    return found


@view
def _borrowed_histories(run: Evidence) -> list[tuple[Row, Row]]:
    """Each load of a history into an optimizer that had taken no step of its own, and the step that came next."""
    histories = [load for load in loads(run, "optimizer") if load.progress]
    pairs = [(load, run.first("optimizer_steps", [], optimizer_id=load.optimizer_id)) for load in histories]
    return [(load, step) for load, step in pairs if step is not None and step.seq > load.seq]


@rule("resume-loses-state", tables="loads")
def model_is_not_restored(run: Evidence, *, untrained: float = 0.8) -> Iterator[Finding]:
    """The engine goes on from a later iteration, while a model that it trains was not loaded. Either the file that was
    read has other weights for it, or its first loss is a share of `untrained` of what chance gives, or more."""
    for resume in _resumes(run):
        held = [weights for read in resume.reads for weights in read.weights.split()]
        course = courses(run).get(resume.training)
        for first, *later in (part for part in resume.parts if part[0].kind == "weights" and part[0].fingerprint):
            is_trained = any(row.fingerprint != first.fingerprint for row in later)
            if not is_trained or first.loaded or first.fingerprint in held or _is_known(run, first, resume.training):
                continue
            if layout(first.fingerprint) in map(layout, held):
                yield resume.loses(first.subject, "model", "All its training is lost", "error")
            elif course and course.start >= untrained * (course.chance or math.inf):
                yield resume.loses(first.subject, "", f"Its loss begins at {course.start:.4g}, as if untrained")


def _is_known(run: Evidence, model: Row, training: EngineRun) -> bool:
    """Whether a model was trained earlier in this process, or is a copy of one that was trained or loaded."""
    earlier = [row for row in weights_seen(run) if row.trains and row.seq < training.seq]
    known = {row.fingerprint for row in earlier if row.iteration} | {load.weights_after for load in loads(run, "model")}
    return model.fingerprint in known or any(row.subject_id == model.subject_id for row in earlier)


@rule("resume-loses-state", tables="loads")
def state_is_not_restored(run: Evidence) -> Iterator[Finding]:
    """The engine goes on from a later iteration, while an optimizer has lost its history or its scheduled rate, or a
    scheduler starts from its first call. Likewise for a saver or a gradient scaler whose state is in the file."""
    for resume in _resumes(run):
        for first, *later in (part for part in resume.parts if not part[0].loaded):
            goes_on = any(row.progress for row in later)
            if first.kind == "optimizer" and (jump := _rate_jump(run, resume, first)):
                yield resume.loses(first.subject, "optimizer", jump, "error")
            elif first.kind == "optimizer" and goes_on and not first.progress:
                yield resume.loses(first.subject, "optimizer", "Its momentum and averages are lost")
            elif first.kind == "scheduler" and goes_on and _starts_from_zero(run, resume, first):
                yield resume.loses(first.subject, "scheduler", "Its schedule, with any warm-up, runs again")
        saves = (row for row in checkpoints(run) if row.saver_id is not None and row.seq > resume.training.seq)
        if _is_left_in_file(run, resume, "saver") and (save := next(saves, None)):
            yield resume.loses(save.saver, "saver", "It no longer knows its files or its best score")
        if _is_left_in_file(run, resume, "scaler") and run.has_any("optimizer_steps.scale"):
            yield resume.loses("GradScaler", "scaler", "Its scale is reset")


def _rate_jump(run: Evidence, resume: Resume, optimizer: Row) -> str | None:
    """Most of torch's schedulers work from the optimizer's rate, so the whole rest of the schedule is then off."""
    own = {row.scheduler_id for row in run.rows("schedulers", optimizer_id=optimizer.subject_id)}
    schedulers = [first for first, *_ in resume.parts if first.kind == "scheduler" and first.subject_id in own]
    used = run.steps_in(optimizer.subject_id, resume.training).lr[:1]
    if len(schedulers) != 1 or not (schedulers[0].loaded and schedulers[0].rate) or list(used) != [optimizer.rate]:
        return None
    if math.isclose(optimizer.rate, schedulers[0].rate, rel_tol=1e-3):
        return None
    return f"It trains at a rate of {optimizer.rate:.3g} where {schedulers[0].subject} had {schedulers[0].rate:.3g}"


def _starts_from_zero(run: Evidence, resume: Resume, first: Row) -> bool:
    """A scheduler that is called on EPOCH_STARTED has counted that call by the time of its `first` snapshot."""
    at_start = run.first("snapshots", None, resume.training.where, kind="scheduler", subject_id=first.subject_id)
    return at_start is not None and at_start.progress == 0 and first.progress in (0, 1)


def _is_left_in_file(run: Evidence, resume: Resume, role: str) -> bool:
    holder = resume.holder(role)
    return holder is not None and not any(load.seq > holder.seq for load in loads(run, role))


@rule(
    "resume-loses-state",
    needs=Channel.DATA,
    tables="loads",
    hint="Save the position in the data too, or skip the batches that were done.",
)
def resume_replays_its_data(run: Evidence, *, min_batches: int = 4) -> Iterator[Finding]:
    """A resumed run begins with the same `min_batches` batches as the run before it in this process, which had not yet
    come to the end of its data."""
    for resume in _resumes(run):
        earlier = next((one for one in reversed(run.trainings) if one.seq < resume.training.seq), None)
        if earlier is None or 0 < data_of(run, earlier).length <= earlier.steps:
            continue
        ours, theirs = (batch_signatures(run, one).values[:min_batches] for one in (resume.training, earlier))
        has_ended = run.first("dataloader_calls", [], earlier.where, status="exhausted")
        if len(set(ours)) == min_batches and np.array_equal(ours, theirs) and not has_ended:
            effect = f"It repeats the batches of the {earlier.steps:,} earlier steps, instead of those after them"
            yield resume.loses("the data", "", effect)


def _limit(row: Row) -> tuple[str, int | None]:
    """The argument of `run` that sets its length. Ignite refuses `max_epochs` for a state with `max_iters`."""
    return ("max_iters", row.max_iters) if row.max_iters else ("max_epochs", row.max_epochs)


@rule("resume-restarts", tables="loads", hint="Give run() a higher limit. It is the total, not the number to add.")
def restored_engine_starts_over(run: Evidence) -> Iterator[Finding]:
    """An engine was restored to the end of its run, so `run` took it as finished and began again from iteration 0.
    Undoing a trial, as a learning-rate search does, is fine."""
    for load in (row for row in loads(run, "engine") if row.progress and row.engine_run is None):
        own = [row for row in run.runs if row.engine_id == load.target_engine_id]
        start = next((row for row in own if row.seq > load.seq), None)
        ends = [row.iteration for row in own if row.seq < load.seq and row.action != "start"]
        undoes_trial = ends[-2:-1] == [load.progress]
        if start is not None and start.iteration == 0 and not undoes_trial:
            name, limit = _limit(start)
            message = (
                f"{start.engine} was restored to iteration {load.progress}, but that already met {name}={limit}, so "
                "run() began again from iteration 0."
            )
            at = Row(engine=start.engine, engine_run=start.engine_run, iteration=1)
            yield Finding.error(start.engine, message, at=at, evidence={"restored_iteration": load.progress})


@rule("resume-restarts", tables="loads")
def optimizer_is_restored_without_engine(run: Evidence) -> Iterator[Finding]:
    """An optimizer's history was restored and the engine was not, so schedules, filters and checkpoint names start
    over. Going back to an earlier state of an optimizer in use, as a learning-rate search does, is fine."""
    for load, step in _borrowed_histories(run):
        if step.epoch == 1 and not any(row.progress for row in loads(run, "engine")):
            message = f"{load.target} was restored with its history, but {step.engine} was not, and began at epoch 1."
            yield Finding.warning(step.engine, message, at=step, location=load.location)


@rule("resume-restarts", tables="loads")
def load_overrides_the_limit(run: Evidence) -> Iterator[Finding]:
    """An engine's state was loaded while it was running, which replaced the `max_epochs` or `max_iters` that `run` had
    been given with the saved one."""
    for load in loads(run, "engine"):
        own = run.run_of(load)
        if own is None or own.engine_id != load.target_engine_id or own.start is None or own.end is None:
            continue
        name, asked = _limit(own.start)
        got = getattr(own.end, name)
        # `run` makes it 1 when it is not given, and the saved number is then what was meant.
        if asked not in (None, 1, got) and got is not None:
            message = (
                f"run() was given {name}={asked}, but loading {own.engine}'s state during the run replaced that with "
                f"the saved {got}."
            )
            yield Finding.error(own.engine, message, at=load, location=run.attached_at(load.parent_seq))
