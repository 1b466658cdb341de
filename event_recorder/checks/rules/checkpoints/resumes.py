"""Resumed runs that leave part of the training's state behind."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.checkpoints.savers import checkpoints, layout, model_loads
from event_recorder.schema import Channel
from event_recorder.text import listing
from event_recorder.views.tables import Row, grouped

_NEEDS = Channel.EVENTS | Channel.STATE | Channel.OPTIM
_HINT = "Put the same objects in to_save and to_load, and load them once they have all been made."


@dataclass(frozen=True)
class Resume:
    """A training run that goes on from saved state."""

    training: EngineRun
    #: The user's line that restored the engine, or else that ran it.
    location: str | None
    #: The files that were read for it.
    reads: list[Row]
    #: For each model, optimizer and scheduler, its snapshots at the start of the first epoch and at last.
    parts: list[tuple[Row, Row]]

    def of_kind(self, kind: str) -> list[tuple[Row, Row]]:
        return [(first, last) for first, last in self.parts if first.kind == kind]

    def holder(self, role: str) -> Row | None:
        return next((read for read in reversed(self.reads) if role in read.holds.split(", ")), None)

    def lost(self, first: Row, role: str) -> str:
        """The beginning of a finding's message."""
        holder = self.holder(role)
        why = f"although {holder.file or 'the checkpoint'} has its state" if holder else "as none of its state was read"
        if not self.reads:
            why = "as nothing was loaded into it"
        return f"{_resumed(first)}, but {first.subject} starts afresh, {why}"


def _resumed(first: Row) -> str:
    return f"{first.engine} was resumed" + (f" in epoch {first.epoch}" if first.epoch > 1 else "")


@view
def _snapshots(run: Evidence) -> dict[tuple[int, int], list[Row]]:
    rows = run.rows("snapshots", kind=["weights", "optimizer", "scheduler"], moment=["epoch_start", "run_end"])
    return grouped(rows, "engine_id", "engine_run")


@view
def resumes(run: Evidence) -> list[Resume]:
    restores, found, since = run.rows("restores", restored="engine"), [], -1
    for training in run.trainings:
        snapshots = _snapshots(run).get((training.engine_id, training.engine_run), [])
        if not snapshots or training.start is None:
            continue
        start = snapshots[0]
        restored = [row for row in restores if row.restored_id == training.engine_id and since < row.seq < start.seq]
        is_set_by_hand = training.engine_run == 1
        has_counters = (start.iteration or start.epoch > 1) and (restored or is_set_by_hand)
        if has_counters or any(_has_borrowed_history(run, row) for row in snapshots if row.epoch == start.epoch):
            reads = [row for row in checkpoints(run) if row.action == "read" and since < row.seq < start.seq]
            location = next((row.location for row in [*restored[-1:], *reads[-1:]]), training.location)
            parts = [(rows[0], rows[-1]) for rows in grouped(snapshots, "kind", "subject_id").values()]
            found.append(Resume(training, location, reads, [part for part in parts if part[0].epoch == start.epoch]))
        since = snapshots[-1].seq
    return found


def _has_borrowed_history(run: Evidence, row: Row) -> bool:
    """Whether this is an optimizer whose history was loaded before it took any step of its own."""
    if row.kind != "optimizer" or row.moment != "epoch_start" or not (row.loaded and row.progress):
        return False
    steps = run.optimizer_steps(row.subject_id).seq
    return bool(len(steps) and steps[0] > row.seq)


@rule("resume-loses-state", needs=_NEEDS, tables="snapshots", explains="not-learning", hint=_HINT)
def model_is_not_restored(run: Evidence) -> Iterator[Finding]:
    """The engine goes on from a later iteration, while a model that it trains has its initial weights."""
    for resume in resumes(run):
        held = [weights for read in resume.reads for weights in read.weights.split()]
        for first, last in resume.of_kind("weights"):
            if first.loaded or first.fingerprint in (None, last.fingerprint) or _is_known(run, first, held):
                continue
            is_in_file = layout(first.fingerprint) in map(layout, held)
            if is_in_file or first.loaded is not None:
                message = f"{resume.lost(first, 'model' if is_in_file else '')}."
                severity: Severity = "error" if is_in_file else "warning"
                yield Finding.of(severity, first.subject, message, at=first, location=resume.location)


def _is_known(run: Evidence, model: Row, held: list[str]) -> bool:
    """Whether a model has weights from a file or a load, or was trained in this process."""
    earlier = (row for rows in _snapshots(run).values() for row in rows if row.kind == "weights")
    earlier = (row for row in earlier if row.engine_id in run.trainers and row.seq < model.seq)
    earlier = (row for row in earlier if (row.engine_id, row.engine_run) != (model.engine_id, model.engine_run))
    return (
        model.fingerprint in held
        or any(load.weights_after == model.fingerprint and load.seq < model.seq for load in model_loads(run))
        or any(row.subject_id == model.subject_id or _ended_with(row, model) for row in earlier)
    )


def _ended_with(earlier: Row, model: Row) -> bool:
    return bool(earlier.iteration and earlier.fingerprint == model.fingerprint)


@rule("resume-loses-state", needs=_NEEDS, tables="snapshots", hint=_HINT)
def optimizer_is_not_restored(run: Evidence) -> Iterator[Finding]:
    """The engine goes on from a later iteration with an optimizer that keeps a history, such as momentum, and has
    none."""
    for resume in resumes(run):
        for first, last in resume.of_kind("optimizer"):
            if last.progress and not first.progress and not first.loaded:
                jump = _rate_jump(run, resume, first)
                message = (
                    f"{resume.lost(first, 'optimizer')}. Its momentum and averages are lost{jump and ', and '}{jump}."
                )
                severity: Severity = "error" if jump else "warning"
                yield Finding.of(severity, first.subject, message, at=first, location=resume.location)


@rule("resume-loses-state", needs=_NEEDS, tables="snapshots", hint=_HINT)
def rate_is_not_restored(run: Evidence) -> Iterator[Finding]:
    """A scheduler was restored, and its optimizer goes on at another rate than the one that it had set. Most of
    torch's schedulers work from the optimizer's rate, so the whole rest of the schedule is off."""
    for resume in resumes(run):
        for first, _ in resume.of_kind("optimizer"):
            if jump := _rate_jump(run, resume, first):
                message = f"{_resumed(first)}, and {jump}."
                yield Finding.warning(first.subject, message, at=first, location=resume.location)


def _rate_jump(run: Evidence, resume: Resume, optimizer: Row) -> str:
    steps = run.optimizer_steps(optimizer.subject_id)
    used = steps.lr[steps.seq > optimizer.seq][:1]
    own = {row.scheduler_id for row in run.rows("schedulers", optimizer_id=optimizer.subject_id)}
    schedulers = [first for first, _ in resume.of_kind("scheduler") if first.subject_id in own]
    if len(schedulers) != 1 or not (schedulers[0].loaded and schedulers[0].rate and len(used)):
        return ""
    if used[0] != optimizer.rate or np.isclose(used[0], schedulers[0].rate, rtol=1e-3, atol=0):
        return ""
    scheduled = f"{schedulers[0].subject} had {schedulers[0].rate:.3g}"
    return f"{optimizer.subject} trains at a rate of {used[0]:.3g} where {scheduled}"


@rule("resume-loses-state", needs=_NEEDS, tables="snapshots", explains="scheduler-wrong-cadence", hint=_HINT)
def scheduler_is_not_restored(run: Evidence) -> Iterator[Finding]:
    """The engine goes on from a later iteration, and a scheduler starts from its first call again."""
    for resume in resumes(run):
        for first, last in resume.of_kind("scheduler"):
            # One that is called on EPOCH_STARTED has counted that call by the time of the snapshot.
            at_start = run.first(
                "snapshots", ["progress"], resume.training.where, kind="scheduler", subject_id=first.subject_id
            )
            is_fresh = at_start is not None and at_start.progress == 0 and first.progress in (0, 1)
            if is_fresh and last.progress and not first.loaded:
                message = f"{resume.lost(first, 'scheduler')}. Its schedule, with any warm-up, runs again."
                yield Finding.warning(first.subject, message, at=first, location=resume.location)


@rule("resume-loses-state", needs=_NEEDS, tables="snapshots", hint=_HINT)
def saved_part_is_not_loaded(run: Evidence) -> Iterator[Finding]:
    """The checkpoint has the state of a saver or a gradient scaler, the resumed run uses one, and it was not loaded. A
    saver then forgets its files and its best score, and a scaler has to find its scale again."""
    for resume in resumes(run):
        training = resume.training
        saves = [row for row in checkpoints(run) if row.saver_id is not None and _during(row, training)]
        in_use = {
            "saver": saves[0].saver if saves else None,
            "scaler": "GradScaler" if _scales(run, training) else None,
        }
        for role, name in in_use.items():
            holder = resume.holder(role)
            loads = run.rows("state_loads", [], role=role) if name and holder else ()
            if name and holder and not any(load.seq > holder.seq and _by_end_of(load, training) for load in loads):
                first = Row(**vars(resume.parts[0][0]) | {"subject": name})
                effect = "It no longer knows its files or its best score" if role == "saver" else "Its scale is reset"
                yield Finding.warning(
                    name, f"{resume.lost(first, role)}. {effect}.", at=first, location=resume.location
                )


def _by_end_of(row: Row, training: EngineRun) -> bool:
    return training.end is None or row.seq < training.end.seq


def _during(row: Row, training: EngineRun) -> bool:
    return training.start is not None and row.seq > training.start.seq and _by_end_of(row, training)


def _scales(run: Evidence, training: EngineRun) -> bool:
    step = run.first("optimizer_steps", ["scale"], training.where)
    return step is not None and step.scale is not None


@rule(
    "resume-loses-state", needs=_NEEDS, tables="snapshots", hint="If this is a resume, load the rest of the file too."
)
def only_the_model_is_loaded(run: Evidence) -> Iterator[Finding]:
    """Training starts from the weights in a file that also has an optimizer's state, and leaves that unused. This is a
    note, since fine-tuning does the same."""
    resumed = [resume.training for resume in resumes(run)]
    files = [row for row in checkpoints(run) if row.action == "read" and "optimizer" in row.holds and row.weights]
    for training in (training for training in run.trainings if files and training not in resumed):
        snapshots = _snapshots(run).get((training.engine_id, training.engine_run), [])
        parts = [(rows[0], rows[-1]) for rows in grouped(snapshots, "kind", "subject_id").values()]
        weights = {first.fingerprint for first, _ in parts if first.kind == "weights"}
        read = next((row for row in files if weights & set(row.weights.split())), None)
        for first, last in parts:
            if read is not None and first.kind == "optimizer" and last.progress and not first.progress:
                yield Finding.note(
                    first.subject,
                    f"{first.engine} goes on from the weights in {read.file or 'a checkpoint'}, which holds "
                    f"{read.holds}. {first.subject} starts afresh.",
                    at=first,
                    location=read.location,
                )


@rule(
    "resume-loses-state",
    needs=_NEEDS,
    tables="snapshots",
    hint="Add it to what is saved, if you mean to resume from this file.",
)
def checkpoint_omits_state(run: Evidence) -> Iterator[Finding]:
    """A checkpoint has an engine's or an optimizer's state, and so seems meant for resuming, but no file has something
    else that training changes. This note comes in the first launch, while there is time."""
    saves = [row for row in checkpoints(run) if row.action == "saved"]
    held = {role for row in saves for role in row.holds.split(", ")}
    read_back = {row.file for row in checkpoints(run) if row.action == "read"}  # a scratch copy, as a rate search makes
    kept = (row for row in saves if row.file is None or row.file not in read_back)
    for_resuming = next((row for row in kept if {"engine", "optimizer"} & set(row.holds.split(", "))), None)
    if for_resuming is None or resumes(run):
        return
    changing = {}
    for training in run.trainings:
        snapshots = _snapshots(run).get((training.engine_id, training.engine_run), [])
        for rows in grouped(snapshots, "kind", "subject_id").values():
            if rows[-1].progress or (rows[0].kind == "weights" and rows[0].fingerprint != rows[-1].fingerprint):
                changing[rows[0].subject] = "model" if rows[0].kind == "weights" else rows[0].kind
        changing |= {"GradScaler": "scaler"} if _scales(run, training) else {}
        changing |= {} if "counter" in held else {training.engine: "engine"}
    if omitted := [name for name, role in changing.items() if role not in held]:
        file = for_resuming.file or "A checkpoint"
        yield Finding.note(
            file,
            f"{file} holds {for_resuming.holds}, but not the state of {listing(omitted, 5)}, which a resume "
            "would lose.",
            at=for_resuming,
            location=for_resuming.location,
            evidence={"omitted": omitted},
        )
