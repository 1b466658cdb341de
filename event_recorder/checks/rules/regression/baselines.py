"""A baseline that cannot be compared with the run, or only in part."""

from collections.abc import Iterator

from event_recorder.checks import Finding, rule
from event_recorder.checks.evidence import Evidence
from event_recorder.compare.pairing import last_iteration, names_that_ran, our_names
from event_recorder.schema import channel_names
from event_recorder.text import listing


@rule("regression", baseline=True, hint="Record the baseline again, with the same script and level.")
def baseline_is_not_comparable(run: Evidence) -> Iterator[Finding]:
    """A baseline has no engine in common with the run, so that nothing is compared. A baseline that failed, lacks a
    channel, or is much shorter or longer, is a note."""
    for baseline in run.baselines:
        name = baseline.reader.folder.path.name
        if not set(our_names(run, baseline).values()) & set(names_that_ran(run)):
            if run.engine_runs:
                theirs = listing(names_that_ran(baseline)) or "none"
                yield Finding.warning(name, f"Nothing was compared with this baseline. Its engines are: {theirs}.")
            continue
        limits = []
        if missing := run.channels & ~baseline.channels:
            limits.append(f"it lacks the channels {', '.join(channel_names(missing))}")
        if baseline.outcomes & {"raised", "unfinished"}:
            limits.append("it failed or did not end")
        shorter, longer = sorted([last_iteration(run), last_iteration(baseline)])
        if 2 * shorter < longer:
            limits.append(f"it has {last_iteration(baseline)} iterations and this run {last_iteration(run)}")
        if limits:
            yield Finding.note(name, f"Only part of the run was compared with this baseline: {'; '.join(limits)}.")
