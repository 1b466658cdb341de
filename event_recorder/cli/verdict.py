"""Checking a run as the options of `check` and `run` say."""

from argparse import Namespace
from pathlib import Path

from event_recorder.checks import Findings, formats
from event_recorder.checks.config import Config
from event_recorder.checks.registry import all_rules
from event_recorder.errors import write_line
from event_recorder.recording import Recording, baselines_in, load, without
from event_recorder.text import listing, printable


class Gate:
    """Making one raises for a mistake in the options or in pyproject.toml."""

    def __init__(self, args: Namespace) -> None:
        config = Config.load(all_rules())
        config.update(args.ignore, args.fail_on, None)
        self.fail_on = config.fail_on
        self._ignore = args.ignore
        self._output_format = args.output_format
        self._baselines = []
        if folders := args.baseline or config.baseline:
            self._baselines = baselines_in(folders)

    def check(self, recording: Recording) -> Findings:
        baseline = without(self._baselines, recording) or None
        return recording.check(self._ignore, baseline=baseline, fail_on=self.fail_on)

    def describe(self, recording: Recording, findings: Findings) -> list[str]:
        if self._output_format == "concise":
            return [formats.concise(finding, recording.path) for finding in findings] or [findings.all_clear]
        if self._output_format == "github":
            return list(map(formats.github, findings)) or [findings.all_clear]
        line = f"Checked {recording.path}"
        if attempt := recording.manifests[0].attempt:
            line += f", attempt {attempt}"
        if baselines := without(self._baselines, recording):
            line += f" against {listing(baseline.name for baseline in baselines)}"
        return [repr(findings), "", printable(line)]

    def judge_launch(self, runs: list[Path]) -> bool:
        """Whether any run fails. The findings go to stderr, since stdout is the program's."""
        failed = False
        for recording in map(load, runs):
            findings = self.check(recording)
            write_line("\n".join(["", *self.describe(recording, findings)]))
            failed |= bool(findings.failures)
        return failed
