"""Runs that end in an error, or go on after one."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.samples import indices_of_step
from event_recorder.text import listing, plural, shorten
from event_recorder.views.outcome import ended_with_unknown_exception, errors, is_from_collective, is_on_request
from event_recorder.views.tables import Row
from event_recorder.views.where import where_is

_EXCEPTION_HINT = "The full traceback is in `event-recorder show` and in recording.errors."


def _describe(error: Row) -> str:
    text = shorten(error.message.strip(), 400)
    return f"{error.type}: {text}" if text else error.type


def _failed_layer(run: Evidence, error: Row) -> str:
    step = {"engine_id": error.engine_id, "engine_run": error.engine_run, "iteration": error.iteration}
    layer = run.first("failed_layers", **step)
    if layer is None:
        return ""
    name = ".".join(filter(None, (layer.model, layer.layer)))
    return f" It was raised in the layer {name} ({layer.type}), which was given {layer.inputs or 'no tensor'}."


def _circumstances(run: Evidence, error: Row) -> str:
    return _failed_layer(run, error) + indices_of_step(run, error)


def _ended_by(run: Evidence, error: Row) -> Finding:
    what = f"{error.engine}'s run" if error.engine else "The program"
    return Finding.error(
        error.type,
        f"{what} ended with {_describe(error).rstrip('.')}.{_circumstances(run, error)}",
        at=error,
        location=error.location,
        evidence={"type": error.type},
    )


@rule("run-failed", explains=["run-failed"], hint=_EXCEPTION_HINT)
def exception_ends_the_run(run: Evidence) -> Iterator[Finding]:
    """An exception ended a run or the program. It left the `record` block, a notebook showed it, or the process
    then exited with an error. The finding gives the exception and the last line of your own code."""
    for error in errors(run, "failure"):
        if not is_from_collective(error):
            yield _ended_by(run, error)


@rule("run-failed", hint="See what the other ranks were doing, with `event-recorder where`.")
def collective_ends_the_run(run: Evidence) -> Iterator[Finding]:
    """A collective failed. That is as a rule the effect of a fault on another rank."""
    for error in errors(run, "failure"):
        if is_from_collective(error):
            yield replace(_ended_by(run, error), subject="collective")


@rule("run-failed", hint="Record the run again with this release, which keeps the exception.")
def exception_ends_the_program(run: Evidence) -> Iterator[Finding]:
    """The program ended with an exception of which the recording has no details."""
    if ended_with_unknown_exception(run):
        yield Finding.error("exception", "The program ended with an exception outside any engine.")


@rule("run-failed")
def run_is_interrupted_or_recovers(run: Evidence) -> Iterator[Finding]:
    """Ctrl-C, `sys.exit(0)`, and an exception that the script caught, as a search does to prune a trial, are notes."""
    for error in errors(run, "requested"):
        yield Finding.note(error.type, f"{error.type} stopped the run.", at=error, location=error.location)
    for error in errors(run, "caught"):
        message = f"The script caught {_describe(error).rstrip('.')}, and went on.{_circumstances(run, error)}"
        yield Finding.note(error.type, message, at=error, location=error.location)


@rule(
    "run-failed",
    hint="Look for the out-of-memory killer, a job's time limit or a crash in native code, in the system's log.",
)
def process_is_killed(run: Evidence) -> Iterator[Finding]:
    """The process died without ending its recording, by a signal or `os._exit`. It is a warning if all its runs were
    over by then."""
    if run.process.state != "dead":
        return
    place = where_is(run.reader)
    doubt = (
        f" Unless it is still running on {run.manifest.host}, which cannot be seen from here."
        if run.process.may_be_writing()
        else ""
    )
    if "unfinished" in run.outcomes:
        inside = f", inside {place.inside}" if place.inside else ""
        when = f" in epoch {place.epoch}, iteration {place.iteration} of {place.engine}" if place.engine else ""
        last_run = run.engine_runs[-1].location if run.engine_runs else None
        yield Finding.error(
            "killed", f"The process was killed{when}{inside}.{doubt}", at=place, location=place.location or last_run
        )
    else:
        yield Finding.warning("killed", "The process was killed after its last run had ended.")


@rule(
    "run-failed",
    across_ranks=True,
    hint="See that rank's own log, and check that all ranks write to the same IGNITE_DEV_DEBUG_DIR.",
)
def rank_is_missing(job: list[Evidence]) -> Iterator[Finding]:
    """A rank of the job left no recording: it never reached an engine. It is a note while the others are running."""
    if missing := job[0].reader.missing_ranks():
        ranks = listing((f"rank {rank}" for rank in missing), 4)
        yield Finding.of(
            "note" if all(rank.process.state == "alive" for rank in job) else "error",
            ranks,
            f"Of the job's {job[0].manifest.world_size} ranks, {ranks} never started an engine.",
            evidence={"missing_ranks": len(missing)},
        )


@rule(
    "swallowed-exception",
    explains=["handler-never-fires", "gradients-discarded", "repeated-batches", "not-learning"],
    hint="Ignite goes on after any EXCEPTION_RAISED handler returns. End yours with `raise error`.",
)
def handler_swallows_exception(run: Evidence) -> Iterator[Finding]:
    """An `EXCEPTION_RAISED` handler returned, so the engine dropped the rest of the epoch or run and went on as if
    nothing had happened. It is a note for Ctrl-C."""
    swallowed = errors(run, "swallowed")
    if not swallowed:
        return
    error = swallowed[0]
    later = pc.field("seq") > error.seq
    catcher = run.first("handlers", ["handler", "location"], later, event="EXCEPTION_RAISED", status="ran")
    name = error.engine if catcher is None else catcher.handler
    yield Finding.of(
        "note" if all(map(is_on_request, swallowed)) else "error",
        name,
        f"{name} swallowed {plural(len(swallowed), 'exception')}, and each cut an epoch or the run short. "
        f"The first was {error.type} at {error.location}: {shorten(error.message, 200)}",
        at=error,
        location=None if catcher is None else catcher.location,
        evidence={"exceptions": len(swallowed)},
    )
