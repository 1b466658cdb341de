"""Runs that end in an error, or go on after one."""

from collections.abc import Iterator

import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, rule
from event_recorder.checks.findings import Severity
from event_recorder.checks.samples import indices_of_step
from event_recorder.text import listing, plural, shorten
from event_recorder.views.outcome import ended_with_unknown_exception, errors, is_from_collective, is_on_request
from event_recorder.views.where import where


def _account(run: Evidence, error: Row) -> str:
    """The exception, and the layer and the samples that it came from."""
    lines = error.message.strip().splitlines()
    if "Original Traceback (most recent call last):" in lines:  # a worker's, whose own error comes last
        lines = [lines[0], lines[-1]]
    text = ": ".join(filter(None, [error.type, shorten(" ".join(lines), 400).rstrip(".")])) + "."
    if error.layer:
        text += f" It was raised in the layer {error.layer}, which was given {error.layer_inputs or 'no tensor'}."
    return text + indices_of_step(run, error)


@rule("run-failed", explains="run-failed")
def exception_ends_the_run(run: Evidence) -> Iterator[Finding]:
    """An exception ended a run or the program. It left the `record` block, a notebook showed it, or the process
    then exited with an error. The finding gives the exception and the last line of your own code."""
    for error in errors(run, "failure"):
        if not is_from_collective(error):
            what = f"{error.engine}'s run" if error.engine else "The program"
            if error.iteration != error.root_iteration:
                what += f", in its own iteration {error.iteration},"
            yield Finding.error(error.type, f"{what} ended with {_account(run, error)}", at=error)
    if ended_with_unknown_exception(run):
        hint = "Record the run again with this release, which keeps the exception."
        yield Finding.error("exception", "The program ended with an exception outside any engine.", hint=hint)


@rule("run-failed", hint="See what the other ranks were doing, with `event-recorder where`.")
def collective_ends_the_run(run: Evidence) -> Iterator[Finding]:
    """A collective failed. That is as a rule the effect of a fault on another rank."""
    for error in filter(is_from_collective, errors(run, "failure")):
        yield Finding.error("collective", f"A collective ended with {_account(run, error)}", at=error)


@rule("run-failed", hint="The full traceback is in recording.errors.")
def run_is_interrupted_or_recovers(run: Evidence) -> Iterator[Finding]:
    """Ctrl-C, `sys.exit(0)`, and an exception that the script caught, as a search does to prune a trial, are notes."""
    for error in errors(run, "requested"):
        yield Finding.note(error.type, f"{error.type} stopped the run.", at=error)
    for error in errors(run, "caught"):
        yield Finding.note(error.type, f"The script caught {_account(run, error)}", at=error)


@rule(
    "run-failed",
    hint="If it hung, that is the call to look at. Otherwise look in the system's log for the out-of-memory killer, a "
    "time limit or a native crash.",
)
def process_is_killed(run: Evidence) -> Iterator[Finding]:
    """The process died without ending its recording, by a signal or `os._exit`. It is a warning if all its runs were
    over by then."""
    if run.process.state != "dead":
        return
    if "unfinished" not in run.outcomes:
        yield Finding.warning("killed", "The process was killed after its last run had ended.")
        return
    place = where(run.reader)[0]
    message = "The process was killed"
    if place.engine:
        message += f" in epoch {place.epoch}, iteration {place.iteration} of {place.engine}"
    if place.inside:
        message += f", inside {place.inside}"
    if run.process.may_be_writing():
        message += f". Unless it is still running on {run.manifest.host}, which cannot be seen from here"
    yield Finding.error("killed", f"{message}.", at=place)


@rule("run-failed", across_ranks=True, hint="See that rank's log, and that all ranks share IGNITE_DEV_DEBUG_DIR.")
def rank_is_missing(job: list[Evidence]) -> Iterator[Finding]:
    """A rank of the job left no recording: it never reached an engine. It is a note while the others are running."""
    if missing := job[0].reader.missing_ranks():
        ranks = listing((f"rank {rank}" for rank in missing), 4)
        message = f"Of the job's {job[0].manifest.world_size} ranks, {ranks} never started an engine."
        is_running = all(rank.process.state == "alive" for rank in job)
        yield Finding.of("note" if is_running else "error", ranks, message, evidence={"missing_ranks": len(missing)})


@rule("swallowed-exception")
def handler_swallows_exception(run: Evidence) -> Iterator[Finding]:
    """An `EXCEPTION_RAISED` handler returned, so the engine dropped the rest of the epoch or run and went on as if
    nothing had happened. It is a note for Ctrl-C."""
    swallowed = errors(run, "swallowed")
    for error in swallowed[:1]:
        later = pc.field("seq") > error.seq
        catcher = run.first("handlers", None, later, event="EXCEPTION_RAISED", status="ran")
        catcher = catcher or Row(handler=error.engine, location=None)
        message = (
            f"{catcher.handler} swallowed {plural(len(swallowed), 'exception')}, and each cut an epoch or the run "
            f"short. The first, at {error.location}, was {_account(run, error)}"
        )
        severity: Severity = "note" if all(map(is_on_request, swallowed)) else "error"
        yield Finding.of(severity, catcher.handler, message, at=error, location=catcher.location)
