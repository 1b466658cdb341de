"""A live run as `watch` shows it. The numbers are those of `show`, from the latest rows alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from event_recorder.checks.findings import NOT_CHECKED, Findings
from event_recorder.reports import overview
from event_recorder.reports.learning import curves_by_title
from event_recorder.storage.read.tail import Tail
from event_recorder.storage.reader import Reader
from event_recorder.text import aligned, duration, short_location, shorten
from event_recorder.trace.wording import number
from event_recorder.views import series, where
from event_recorder.views.curves import Curve
from event_recorder.views.incidents import incidents
from event_recorder.views.outcome import errors, outcome
from event_recorder.views.progress import Progress, memory, progress
from event_recorder.views.tables import Tables, main_process

#: The rows of so many living ranks are read. Of the others, only where they are.
_MOST_RANKS = 8
_MOST_CURVES = 6
_MOST_INCIDENTS = 4
#: A trend covers so many of the latest values, in so many bars.
_TREND_VALUES = 200
_BARS = 20
HEIGHTS = "▁▂▃▄▅▆▇█"


class Line(NamedTuple):
    title: str
    text: str
    #: Its part of the one line of progress that is printed without a terminal.
    brief: str = ""
    #: What kind of news it is, if any: `incident`, `stall`, `outcome` or a finding's severity.
    news: str = ""
    #: The same for one piece of news, whose text may change.
    key: str = ""


class Status:
    def __init__(self, recording: Reader) -> None:
        self._recording = recording
        self._tails: dict[str, Tail] = defaultdict(Tail)
        self.outcome = "running"
        #: By their steps. They stay after their rows have left the tail.
        self.incidents: dict[str, Line] = {}

    def look(self) -> list[Line]:
        ranks = where.where(self._recording)
        # The last look, which gives the outcome, takes in every rank.
        living = [rank.process for rank in ranks if rank.state == "alive"]
        chosen = {*living[:1], *(rank.process for rank in ranks[:_MOST_RANKS])}
        readers = self._recording.pinned(lambda manifest: not living or manifest.process in chosen).each_process()
        processes = [Tables(self._tails[reader.manifests[0].process].look(reader)) for reader in readers]
        self.outcome = "running" if living else outcome(processes)
        for tables in processes:
            self._note_incidents(tables)

        main = main_process(processes)
        reached = progress(main)
        headline = str(reached or "no run has begun")
        lines = [Line("Run", str(self._recording.folder.path)), Line("Progress", headline, brief=headline)]
        lines += _places(ranks, reached)
        lines += _curves(main)
        lines += _resources(main)
        if (earlier := len(self.incidents) - _MOST_INCIDENTS) > 0:
            lines.append(Line("Incident", f"{earlier} earlier, which event-recorder show lists"))
        lines += list(self.incidents.values())[-_MOST_INCIDENTS:]
        failures = [error for tables in processes for error in errors(tables, "failure")]
        return lines + [Line("Error", overview.error_text(vars(error)), news="error") for error in failures[:3]]

    def _note_incidents(self, tables: Tables) -> None:
        for incident in incidents(tables):
            key = f"{tables.manifest.process} {incident.step}"
            place, what, *_ = overview.incident_cells(overview.incident_facts(incident, tables))
            self.incidents.setdefault(key, Line("Incident", f"{place}: {what}", news="incident"))


def _places(ranks: list[where.Whereabouts], reached: Progress | None) -> Iterator[Line]:
    stalled = [rank for rank in ranks if reached and reached.is_stall(rank.idle_s)]
    stopped = stalled + [rank for rank in ranks if rank.state == "dead"]
    key = str([(rank.process, rank.state, rank.iteration, rank.inside) for rank in stopped])
    is_evaluating = reached is not None and not reached.engine.startswith(ranks[0].engine or "")
    if stopped or len(ranks) > 1 or is_evaluating:
        title = "Stalled" if stalled else "Where"
        for position, text in enumerate(where.describe(ranks)):
            yield Line(title, text, news="stall" if stopped else "", key=f"{key} {position}")


def _curves(tables: Tables) -> list[Line]:
    course = series.course(tables)
    latest_run = course.label(course.runs[-1]) if course.runs else ""
    lines = []
    rows = []
    for title, found in curves_by_title(tables).items():
        for one in [one for one in found if one.run == latest_run][:_MOST_CURVES]:
            label = shorten(replace(one, run="").label, 40)
            value = number(one.curve.values[-1])
            lines.append(Line(title, "", brief=f"{one.name or 'lr'} {value}"))
            rows.append([label, value, *_trend(one.curve[-_TREND_VALUES:])])
    return [line._replace(text=text) for line, text in zip(lines, aligned(rows), strict=True)]


def _trend(curve: Curve) -> tuple[str, str]:
    """Bars for the means of equal stretches, with `!` where one is not finite; and the first and last of those."""
    values = curve.values
    since = f"since iteration {curve.iteration[0]:,}"
    with np.errstate(all="ignore"):
        means = np.array([part.mean() for part in np.array_split(values, min(len(values), _BARS))])
    finite = means[np.isfinite(means)]
    if len(values) < 2 or not len(finite):
        return "", ""
    if values.min() == values.max():
        return "", f"constant {since}"
    heights = np.interp(means, [finite.min(), finite.max()], [0, len(HEIGHTS) - 1])
    heights[~np.isfinite(means)] = -1
    bars = "".join(f"{HEIGHTS}!"[round(height)] for height in heights)
    return bars, f"mean {number(means[0], 3)} -> {number(means[-1], 3)} {since}"


def _resources(tables: Tables) -> Iterator[Line]:
    seconds = overview.seconds_by_part(tables)
    if shares := ", ".join(f"{part} {share}" for part, _, share in overview.time_rows(seconds)):
        yield Line("Time", f"{shares} of the last {duration(seconds['wall_s'])}")
    for sample in memory(tables)[-1:]:
        sizes = {"on the host": sample.host_bytes, "on the GPU": sample.gpu_bytes}
        if text := ", ".join(f"{size / 2**20:,.0f} MB {place}" for place, size in sizes.items() if size):
            yield Line("Memory", f"{text} at iteration {sample.iteration:,}")


def finding_lines(findings: Findings) -> list[Line]:
    lines = []
    for finding in (finding for finding in findings if finding.kind != NOT_CHECKED):
        key = f"{finding.severity}: {finding.kind}: {finding.subject}"
        place = short_location(finding.location or "no line")
        first_sentence = finding.message.partition(". ")[0].removesuffix(".")
        lines.append(Line("Findings", f"{key} ({place}). {first_sentence}.", news=finding.severity, key=key))
    return lines or [Line("Findings", findings.all_clear)]
