"""Running the rules on a recording."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from event_recorder.checks import limits, screening
from event_recorder.checks.causes import Found, fold, with_ruled_out
from event_recorder.checks.config import Config, Thresholds
from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import SEVERITIES, Finding, Findings
from event_recorder.checks.kinds import KINDS, Kind
from event_recorder.checks.registry import Rule, all_rules, installed_rules
from event_recorder.checks.source import kinds_ignored_at, source_line
from event_recorder.compare.pairing import by_rank
from event_recorder.schema import Channel
from event_recorder.storage.reader import Reader
from event_recorder.text import listing
from event_recorder.views.tables import grouped

#: A kind, a subject and an engine.
_Key = tuple[str, str, str | None]


def run_checks(
    recording: Reader,
    ignore: str | Iterable[str] = (),
    *,
    rules: Rule | Iterable[Rule] = (),
    baseline: Reader | Iterable[Reader] | None = None,
    fail_on: str | None = None,
    thresholds: Thresholds | None = None,
) -> Findings:
    """What is wrong with the training. The arguments add to, or replace, what pyproject.toml sets.

    Args:
        recording: The run to check.
        ignore: `kind` or `kind:subject-glob`. It hides those findings alone, not what follows from them.
        rules: Rules to run beside the built-in and installed ones.
        baseline: One or several good runs to compare with.
        fail_on: `error` or `warning`: the mildest severity among the result's `failures`.
        thresholds: As in `{"slow-data": {"share": 0.6}}`.
    """
    config = Config.load(all_rules(rules))
    config.update(ignore, fail_on, thresholds)
    reader = recording.pinned()
    processes = [Evidence(process) for process in reader.each_process()]
    chosen = screening.choose(reader, processes)
    _attach_baselines(chosen, baseline)

    runner = _Runner(config)
    runner.run(chosen, _jobs(processes))
    findings = list(runner.causes(chosen[0]))
    findings.sort(key=lambda one: (SEVERITIES.index(one.severity), one.iteration is None, one.iteration or 0))
    notes = [*runner.notes(), *limits.of_recording(reader, chosen, len(processes))]
    result = Findings([*findings, *(note for note in notes if not config.ignores(note))])
    result.fail_on = config.fail_on or "warning"
    result.checks = len(runner.ran)
    return result


def _attach_baselines(processes: Sequence[Evidence], given: Reader | Iterable[Reader] | None) -> None:
    baselines = given if isinstance(given, Iterable) else [given]
    for baseline in filter(None, baselines):
        ranks = [Evidence(process) for process in baseline.pinned().each_process()]
        theirs = by_rank(ranks)
        for process in processes:
            process.baselines = [*process.baselines, theirs.get((process.manifest.global_rank, 0), ranks[0])]


def _jobs(processes: Sequence[Evidence]) -> list[list[Evidence]]:
    """The processes that trained together. One launch may start several jobs in turn, each with a rank 0."""
    found: dict[tuple[int, int], list[Evidence]] = {}
    ranks = (process for process in processes if process.manifest.world_size > 1)
    for attempt, own in grouped(ranks, "manifest.attempt").items():
        for (_, turn), process in by_rank(own).items():
            found.setdefault((attempt, turn), []).append(process)
    return list(found.values())


class _Runner:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.ran: set[Rule] = set()
        self._found: dict[_Key, Found] = {}
        #: The kinds that were found, whether or not they are ignored.
        self._fired: set[str] = set()
        self._ranks: set[int] = set()
        self._seen_on: dict[_Key, set[int]] = {}
        self._unchecked: dict[Rule, Channel] = {}
        self._crashes: dict[Rule, Finding] = {}

    def run(self, processes: Sequence[Evidence], distributed: Sequence[list[Evidence]]) -> None:
        self._ranks = {process.manifest.global_rank for process in processes}
        for rule in self._config.rules:
            if rule.across_ranks:
                for job in distributed:
                    self._apply(rule, job, job[0], self._ranks)
            elif processes[0].baselines or not rule.baseline:
                for process in processes:
                    self._apply(rule, process, process, {process.manifest.global_rank})

    def _apply(self, rule: Rule, subject: object, process: Evidence, ranks: set[int]) -> None:
        missing = rule.needs & ~process.channels
        if missing or not all(map(process.has, rule.tables)):
            self._unchecked[rule] = missing | self._unchecked.get(rule, missing)
            return
        try:
            for finding in rule.function(subject, **self._config.thresholds_of(rule)) or ():
                self._keep(_complete(finding, rule, process), rule, process, ranks)
            self.ran.add(rule)
        except Exception as error:
            self._crashes.setdefault(rule, _crash_note(rule, error))

    def _keep(self, finding: Finding, rule: Rule, process: Evidence, ranks: set[int]) -> None:
        """Ranks, runs and routes repeat each other. The first of the worst stands for them all."""
        self._fired.add(finding.kind)
        if self._config.ignores(finding) or finding.kind in kinds_ignored_at(process, finding.location):
            return
        key = (finding.kind, finding.subject, finding.engine)
        self._seen_on.setdefault(key, set()).update(ranks)
        known = self._found.get(key)
        if known is None or SEVERITIES.index(finding.severity) < SEVERITIES.index(known.finding.severity):
            self._found[key] = Found(finding, rule)

    def causes(self, process: Evidence) -> Iterator[Finding]:
        for cause in fold([Found(self._with_ranks(key, one.finding), one.rule) for key, one in self._found.items()]):
            if cause.rule.symptom and cause.finding.severity != "note":
                yield with_ruled_out(cause.finding, self._ruled_out(cause.finding.kind, process))
            else:
                yield cause.finding

    def _ruled_out(self, symptom: str, process: Evidence) -> list[str]:
        """The causes of a symptom that were fully checked, could have fired, and did not."""
        causes = {rule.kind for rule in self.ran if symptom in rule.explains}
        doubtful = self._fired | {rule.kind for rule in (*self._unchecked, *self._crashes)}
        return sorted(kind for kind in causes - doubtful if process.has_any(KINDS.get(kind, Kind()).given))

    def _with_ranks(self, key: _Key, finding: Finding) -> Finding:
        """Names the ranks, unless it was found on all."""
        ranks = sorted(self._seen_on[key])
        if len(ranks) == len(self._ranks):
            return finding
        message = f"{finding.message} Seen on {listing((f'rank {rank}' for rank in ranks), 4)}."
        return replace(finding, message=message, evidence={**finding.evidence, "ranks": ranks})

    def notes(self) -> Iterator[Finding]:
        for name, error in installed_rules()[1].items():
            message = f"The rules of the entry point {name} could not be loaded: {_describe(error)}"
            yield limits.note(name, message, "Repair or uninstall the package that declares it.")
        yield from self._crashes.values()
        yield from limits.of_rules(self._unchecked)


def _complete(finding: Finding, rule: Rule, process: Evidence) -> Finding:
    if not isinstance(finding, Finding):
        raise TypeError(f"it yielded {type(finding).__name__} instead of a Finding")
    about = dict(finding.about)
    if finding.engine is not None:
        about.setdefault("engine", process.outermost_engines(finding.engine))
    location = finding.location or process.run_location(finding.engine, finding.engine_run)
    return replace(
        finding,
        kind=rule.kind,
        rule=rule.name,
        hint=finding.hint or rule.hint,
        location=location,
        source=source_line(process, location),
        about=about,
    )


def _crash_note(rule: Rule, error: Exception) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.name == rule.name] or frames
    message = f"{rule.kind} was not fully checked, as its rule {rule.name} raised {_describe(error)}"
    note = limits.note(rule.kind, message, "Report this to the rule's author.")
    return replace(note, location=f"{own[-1].filename}:{own[-1].lineno}", rule=rule.name)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
