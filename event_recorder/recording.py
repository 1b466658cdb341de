"""`Recording`: one run's tables, with the assertions and diagnoses that work on them."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from event_recorder.checks import Findings, Rule, run_checks
from event_recorder.checks.config import Config, Thresholds
from event_recorder.checks.registry import all_rules
from event_recorder.compare.diff import diff
from event_recorder.errors import RecordingError, RecordingWarning, SettingError
from event_recorder.reports import overview
from event_recorder.reports.display import Page, PlainText
from event_recorder.reports.html import render_report
from event_recorder.reports.markdown import render_markdown
from event_recorder.reports.trace import chosen_handlers, trace
from event_recorder.schema import STORED, TABLES
from event_recorder.settings import TagValue, parse_directory
from event_recorder.storage.reader import Attempt, Reader, list_runs
from event_recorder.testing import assertions, gradients, order, outline, parameters
from event_recorder.testing.selectors import Counts

__tracebackhide__ = True

AnyPath: TypeAlias = str | os.PathLike[str]
#: Good runs. A path may be a run's folder, or a folder of runs that all count.
Baselines: TypeAlias = "Recording | AnyPath | Iterable[Recording | AnyPath]"


class Recording(Reader):
    """A run, finished, dead or still going. Each table is an attribute: a DataFrame ordered by process and `seq`."""

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.folder.path

    @property
    def name(self) -> str:
        """The run folder's name, which `record(name=)` and `IGNITE_DEV_DEBUG_RUN` choose."""
        return self.path.name

    @property
    def tags(self) -> dict[str, TagValue]:
        """What `record(tags=)` or `IGNITE_DEV_DEBUG_TAGS` gave."""
        return {name: value for manifest in self.manifests for name, value in manifest.tags.items()}

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name in STORED:
            return self.table(name)
        raise AttributeError(f"a Recording has no attribute or table {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *TABLES]

    def __repr__(self) -> str:
        try:
            return "\n".join(overview.brief(self))
        except RecordingError as error:
            return f"<Recording: {error}>"

    # Views, which a notebook displays in place

    def show(self) -> PlainText:
        """The text of `event-recorder show`."""
        return PlainText("\n".join(overview.describe(*overview.summarise(self))))

    def trace(
        self,
        *,
        engine: str | None = None,
        event: str | None = None,
        handler: str | None = None,
        iterations: str | int | None = None,
        last: int | None = None,
        all: bool = False,
    ) -> PlainText:
        """The text of `event-recorder trace`, with its options."""
        only = chosen_handlers(engine, event, handler, iterations)
        return PlainText("\n".join(trace(self, fold=not all, only=only, last=last)))

    def report(self, path: AnyPath | None = None) -> Page | PlainText:
        """The page of `event-recorder report`, also written to `path` if one is given. A `.md` file gets Markdown."""
        is_markdown = Path(path or "").suffix.lower() in (".md", ".markdown")
        report = PlainText(render_markdown(self)) if is_markdown else Page(render_report(self))
        if path is not None:
            parse_directory(path).write_text(report, "utf-8")
        return report

    # Assertions

    sequence = assertions.sequence
    count = assertions.count
    outline = outline.outline
    assert_count = assertions.assert_count
    assert_never = assertions.assert_never
    assert_order = order.assert_order
    assert_followed_by = order.assert_followed_by
    assert_gradients_finite = gradients.assert_gradients_finite
    assert_gradients_flow = gradients.assert_gradients_flow

    def assert_parameters_changed(self, *name_patterns: str, epoch: Counts = None, engine: object = None) -> None:
        """Each matching parameter (by default, each trainable one) changed in each chosen epoch, or else in any."""
        parameters.assert_parameters_changed(self, name_patterns, epoch, engine)

    def assert_parameters_frozen(self, *name_patterns: str, epoch: Counts = None, engine: object = None) -> None:
        """No matching parameter changed in the chosen epochs, or else in any: by an optimizer or in another way."""
        parameters.assert_parameters_frozen(self, name_patterns, epoch, engine)

    # Diagnosis

    diff = diff

    def check(
        self,
        ignore: str | Iterable[str] = (),
        *,
        rules: Rule | Iterable[Rule] = (),
        baseline: "Baselines | None" = None,
        fail_on: str | None = None,
        thresholds: Thresholds | None = None,
    ) -> Findings:
        """What is wrong with the training, the worst first. `checks.run_checks` describes the arguments."""
        if baseline is None:
            baseline = Config.load(all_rules(rules)).baseline or None
        return self._check(ignore, baseline, rules=rules, fail_on=fail_on, thresholds=thresholds)

    def _check(self, ignore: str | Iterable[str], baseline: "Baselines | None" = None, **options: Any) -> Findings:
        good = None if baseline is None else without(baselines_in(baseline), self)
        return run_checks(self, ignore, baseline=good, **options)

    def assert_healthy(self, ignore: str | Iterable[str] = (), **options: Any) -> None:
        """`check`, with these arguments, finds no error and no warning, and there were steps to look at.

        A test's training is not the one that the project's `baseline` is for, so that setting does not apply.
        """
        if failures := self._check(ignore, **options).failures:
            raise AssertionError("\n\n".join(["Expected healthy training.", *map(str, failures)]))
        if not self.row_count("steps"):
            raise AssertionError("assert_healthy has nothing to look at: no step was recorded.")


def load(path: AnyPath | None = None, *, attempt: Attempt = "latest") -> Recording:
    """Open a run folder, or the newest run in a folder of runs (by default, where the variables would record)."""
    recording = Recording(list_runs(path)[0], attempt)
    recording.warn_of_gaps()
    return recording


def load_all(folder: AnyPath | None = None) -> list[Recording]:
    """The runs in a folder, oldest first. One that cannot be opened is left out, with a warning."""
    recordings, errors = [], []
    for path in reversed(list_runs(folder)):
        try:
            recordings.append(load(path))
        except (RecordingError, OSError) as error:
            errors.append(error)
    if not recordings:
        raise errors[0]
    for skipped in errors:
        warnings.warn(f"a run was left out: {skipped}", RecordingWarning, stacklevel=2)
    return recordings


def baselines_in(given: Baselines) -> list[Recording]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    found = []
    for item in [given] if is_one else given:  # type: ignore[union-attr]
        if isinstance(item, Recording):
            found.append(item)
        elif isinstance(item, str | os.PathLike):
            # The attempt is fixed now, in case the run to be checked reuses the name.
            found += [Recording(run.path, run.manifests[0].attempt) for run in load_all(item)]
        else:
            raise SettingError(f"a baseline is a Recording or its folder, not a {type(item).__name__}")
    if not found:
        raise SettingError("the list of baselines is empty, so there is nothing to compare with")
    return found


def without(baselines: list[Recording], checked: Recording) -> list[Recording]:
    """A run that lies in the folder of its baselines would widen their spread until it passes."""

    def identity(recording: Recording) -> tuple[Path, int]:
        return recording.path.resolve(), recording.manifests[0].attempt

    return [baseline for baseline in baselines if identity(baseline) != identity(checked)] or baselines
