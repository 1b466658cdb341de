"""Runs that start over, or have another length than was asked for."""

from collections.abc import Iterator

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.text import plural
from event_recorder.views.tables import Row


@view
def _restores(run: Evidence) -> tuple[list[Row], list[Row]]:
    """Those of engines that had made progress, and those of optimizers."""
    rows = run.rows("restores")
    engines = [row for row in rows if row.restored == "engine" and row.progress]
    return engines, [row for row in rows if row.restored != "engine"]


def _undoes_trial(run: Evidence, restore: Row) -> bool:
    """It puts the engine back to where it stood before its latest run."""
    own = (one.end for one in run.engine_runs if one.engine_id == restore.restored_id)
    ends = [end for end in own if end is not None and end.seq < restore.seq]
    return len(ends) >= 2 and ends[-2].iteration == restore.progress


@rule(
    "resume-restarts",
    hint="To go on, give run() a max_epochs above the restored epoch: it is the total, not the number to add.",
)
def restored_engine_starts_over(run: Evidence) -> Iterator[Finding]:
    """An engine was restored to the end of its last epoch, so `run` took it as finished and began again from
    iteration 0. Undoing a trial, as a learning-rate search does, is fine."""
    engines, _ = _restores(run)
    for restore in engines:
        starts = (row for row in run.runs if row.action == "start" and row.engine_id == restore.restored_id)
        start = next((row for row in starts if row.seq > restore.seq), None)
        if (
            start is not None
            and start.iteration == 0
            and restore.engine_run is None
            and not _undoes_trial(run, restore)
        ):
            yield Finding.error(
                start.engine,
                f"{start.engine} was restored to iteration {restore.progress}, but that already met "
                f"max_epochs={start.max_epochs}, so run() began again from iteration 0.",
                at=Row(engine=start.engine, engine_run=start.engine_run, iteration=1),
                location=start.location,
                evidence={"restored_iteration": restore.progress, "max_epochs": start.max_epochs},
            )


@rule("resume-restarts", hint="Save and load the engine along with the model and the optimizer.")
def optimizer_is_restored_without_engine(run: Evidence) -> Iterator[Finding]:
    """An optimizer's history was restored and the engine was not, so schedules, filters and checkpoint names start
    over. Going back to an earlier state of an optimizer in use, as a learning-rate search does, is fine."""
    engines, optimizers = _restores(run)
    for restore in [] if engines else optimizers:
        step = run.first("optimizer_steps", [], optimizer_id=restore.restored_id)
        if step is not None and step.seq > restore.seq and step.epoch == 1:
            yield Finding.warning(
                step.engine,
                f"{restore.restored} was restored with its history, but {step.engine} was not and began at epoch 1, so "
                "schedules, filters and checkpoint names start over.",
                at=step,
                location=restore.location,
                evidence={"restored_steps": restore.progress},
            )


@rule("resume-restarts", hint="Load the engine's state before you call run(), whose max_epochs then counts.")
def load_overrides_max_epochs(run: Evidence) -> Iterator[Finding]:
    """An engine's state was loaded while it was running, which replaced the `max_epochs` that `run` had been given
    with the saved one."""
    for restore in run.rows("restores", restored="engine"):
        own = run.run_of(restore)
        if own is None or own.engine_id != restore.restored_id or own.start is None or own.end is None:
            continue
        asked, got = own.start.max_epochs, own.end.max_epochs
        # `run` makes it 1 when it is not given, and the saved number is then what was meant.
        if asked != got and asked not in (None, 1) and got is not None:
            yield Finding.error(
                own.engine,
                f"run() was given max_epochs={asked}, but loading {own.engine}'s state during the run replaced that "
                f"with the saved {got}. It ended after epoch {own.end.epoch}.",
                at=restore,
                location=run.attached_at(restore.parent_seq) or restore.location,
                evidence={"asked": asked, "restored": got},
            )


@rule("stale-epoch-length", hint="Make __len__ of the sampler or dataset give the number that it yields.")
def data_is_shorter_than_its_len(run: Evidence) -> Iterator[Finding]:
    """The engine took its epoch length from `len(data)`, and the first pass ended sooner. Each epoch is then filled up
    from the next pass, so it repeats some samples and drifts against the passes."""
    for own in run.engine_runs:
        start = own.start
        if own.engine_run > 1 or start is None or start.iteration or start.epoch_length_given or not start.epoch_length:
            continue
        end = run.first("dataloader_calls", ["global_step"], own.where, status="exhausted")
        if end is None or not 0 < end.global_step < start.epoch_length:
            continue
        loads = [load for load in run.loads if load.engine_id == own.engine_id and load.seq < end.seq]
        if len(loads) == 1 and loads[0].length in (-1, start.epoch_length):
            yield Finding.warning(
                own.engine,
                f"The len() of {own.engine}'s data is {start.epoch_length}, but it yielded only "
                f"{plural(end.global_step, 'batch')}, so the epoch was filled up from a second pass.",
                at=end,
                location=own.location,
                evidence={"length": start.epoch_length, "batches": end.global_step},
            )
