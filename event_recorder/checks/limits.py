"""Saying what could not be checked, so that silence is not taken for health."""

from collections.abc import Iterator, Sequence

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import NOT_CHECKED, Finding
from event_recorder.checks.registry import Rule
from event_recorder.schema import Channel, channel_names
from event_recorder.storage.reader import Reader
from event_recorder.text import listing
from event_recorder.views.outcome import errors
from event_recorder.views.runs import blind_spots
from event_recorder.views.tables import grouped


def note(subject: str, message: str, hint: str) -> Finding:
    return Finding(NOT_CHECKED, "note", subject, None, None, None, message, hint)


def of_rules(unchecked: dict[Rule, Channel]) -> Iterator[Finding]:
    """For the rules that could not run, each with the channels that it lacked: none, if it lacked a table."""
    if kinds := ", ".join(sorted({rule.kind for rule, missing in unchecked.items() if missing})):
        channels = ", ".join(sorted({name for missing in unchecked.values() for name in channel_names(missing)}))
        message = f"Without the channels {channels}, these were not checked: {kinds}."
        yield note("channels", message, "Record at the default level.")
    if kinds := ", ".join(sorted({rule.kind for rule, missing in unchecked.items() if not missing})):
        message = f"An older release made this recording, so these were not checked, or only in part: {kinds}."
        yield note("release", message, "Record the run again with this release.")


def of_recording(reader: Reader, processes: Sequence[Evidence], in_all: int) -> Iterator[Finding]:
    """`processes` are those that got every rule, of so many `in_all`."""
    every = max(process.manifest.settings.get("every", 1) for process in processes)
    if every > 1:
        message = f"The run was sampled: batches, outputs and gradients were checked in one iteration of {every}."
        yield note("sampling", message, "Record without IGNITE_DEV_DEBUG_EVERY.")
    for what, (spot, *_) in grouped((row for process in processes for row in blind_spots(process)), "what").items():
        yield note(what, f"Not all of this could be looked at: {spot.reason.rstrip('.')}.", "")
    for process in processes[:1]:
        if len(process.trainings) < len(process.all_trainings):
            message = (
                f"Of {len(process.all_trainings):,} training runs, {len(process.trainings)} were checked one by one: "
                "the first, the last and the longest."
            )
            yield note("runs", message, "")
    cuts = list(reader.gaps())
    outcomes = {outcome for process in processes if process.runs for outcome in process.outcomes}
    is_live = any(process.process.state == "alive" for process in processes) and "unfinished" in outcomes
    if is_live:
        yield note("run", "The run is still going, and was checked as far as it has come.", "")
    if any(errors(process, "failure", "requested") for process in processes) and "raised" in outcomes:
        cuts.append("a run raised")
    if "unfinished" in outcomes and not is_live:
        cuts.append("a run never reached its end")
    if not any(process.count("steps") for process in processes):
        cuts.append("no step was recorded")
    if cuts:
        message = f"Only part of the training was checked, as the recording is cut short: {'; '.join(cuts)}."
        yield note("run", message, "")

    if len(processes) < in_all:
        ranks = listing((f"rank {process.manifest.global_rank}" for process in processes), 8)
        message = (
            f"Of {in_all} processes, {ranks} got every rule. The others were compared with them in their "
            "outcome, weights, calls, ranges of values and times."
        )
        yield note("ranks", message, "")
