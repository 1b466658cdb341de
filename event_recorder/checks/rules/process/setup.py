"""Ranks that never reach their first run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule

_IGNITES_LOOK = (
    "Ignite's first question about the job, such as the rank that DiskSaver and Checkpoint ask for, is a collective"
)


@rule(
    "rank-only-collective",
    tables="setup_collectives",
    across_ranks=True,
    explains="run-failed",
    hint="Run that line on every rank. Ignite's savers write on one rank by themselves.",
)
def rank_waits_before_its_first_run(job: Sequence[Evidence]) -> Iterator[Finding]:
    """A rank is stuck in a collective while it sets up, and another has started its engine without making that call."""
    calls = [rank.rows("setup_collectives") for rank in job]
    made = [Counter(row.call for row in rows) for rows in calls]
    for rank, rows, own in zip(job, calls, made, strict=True):
        stuck = next((row for row in rows if row.status != "ran"), None)
        if stuck is None or rank.runs:
            continue
        absent = [
            other for other, its in zip(job, made, strict=True) if other.runs and its[stuck.call] < own[stuck.call]
        ]
        if absent:
            name = f"rank {rank.manifest.global_rank}"
            why = f" {_IGNITES_LOOK}." if stuck.call == "idist.sync" else ""
            yield Finding.error(
                name,
                f"{name.capitalize()} never started an engine: it waited in {stuck.call}, while rank "
                f"{absent[0].manifest.global_rank} went on to train without making that call.{why}",
                location=stuck.location,
            )
