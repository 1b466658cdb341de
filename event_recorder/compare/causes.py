"""Why two runs part: what already differed by then, without what merely follows from it."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pyarrow.compute as pc

from event_recorder.compare.pairing import first_iteration
from event_recorder.compare.repository import Checkout, differing_files
from event_recorder.schema import Row
from event_recorder.text import listing, shorten
from event_recorder.views.runs import runs_by_key
from event_recorder.views.settings import Facts, Subject, facts
from event_recorder.views.tables import Tables
from event_recorder.views.weights import layout

Kind = Literal["weights", "rng", "optimizer", "scheduler", "code", "command", "environment"]
_PROGRESS_UNITS: dict[Kind, str] = {"optimizer": "steps", "scheduler": "calls"}


@dataclass(frozen=True)
class Cause:
    kind: Kind
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def find_causes(a: Tables, b: Tables, rows: Sequence[Mapping[str, Any] | None]) -> list[Cause]:
    """`a` and `b` are one process each. `rows` are their first that differ, or None for a run with nothing more."""
    iteration = next((row["root_iteration"] for row in rows if row is not None), None)
    first, second = (_Side(tables, row, iteration) for tables, row in zip((a, b), rows, strict=True))
    return _Comparison(first, second).causes()


@dataclass
class _Side:
    """One run, up to the point where it parts from the other."""

    tables: Tables
    parting: Mapping[str, Any] | None
    iteration: int | None

    def is_before(self, row: Row) -> bool:
        if self.parting is not None:
            return bool(row["seq"] <= self.parting["seq"])
        return self.iteration is None or (row["root_iteration"] or 0) <= self.iteration

    @cached_property
    def snapshots(self) -> dict[tuple[Any, ...], Row]:
        """By kind, subject, engine, iteration and repetition, all of which another run of the script would share."""
        found: dict[tuple[Any, ...], Row] = {}
        repeats: dict[tuple[Any, ...], int] = {}
        for row in self.tables.arrow("snapshots", moment=["epoch_start", "run_end"]).to_pylist():
            # The end of a run that is cut short is the start of an epoch in one that goes on.
            place = (row["kind"], row["subject"], row["engine"], row["root_iteration"])
            repeats[place] = repeats.get(place, -1) + 1
            found[(*place, row["moment"], repeats[place])] = row
        return found

    @cached_property
    def facts(self) -> Facts:
        """Those in force at the parting."""
        if self.parting is not None:
            return facts(self.tables, self.parting["seq"])
        later = self.iteration is not None and self.tables.first(
            "events", [], pc.field("root_iteration") > self.iteration
        )
        return facts(self.tables, later.seq if later else math.inf)


@dataclass
class _Comparison:
    a: _Side
    b: _Side

    def causes(self) -> list[Cause]:
        found = [*self._command(), *self._versions()]
        if all(side.tables.has("context") for side in (self.a, self.b)):
            settings = self._settings()
            found = [*self._state(settings), *settings, *self._code(), *found, *self._switches()]
        return list(dict.fromkeys(found))

    # Code, command and environment

    def _changes(self, subject: Subject) -> dict[str, tuple[Any, Any]]:
        ours, theirs = (side.facts.get(subject, {}) for side in (self.a, self.b))
        return {
            name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)
        }

    def _code(self) -> Iterator[Cause]:
        if modules := [
            "the script" if name == "__main__" else name for name in self._changes(Subject("code", "source"))
        ]:
            yield Cause("code", f"the source of {listing(modules, 5)} differs")
        before, after = (Checkout.of(side.facts) for side in (self.a, self.b))
        if before is None or after is None:
            return
        revisions = f"git {before}" if str(before) == str(after) else f"git {before} -> {after}"
        files = differing_files(before, after)
        if files is None:
            yield Cause("code", f"the commits differ ({revisions}), and their files cannot be compared from here")
        elif files:
            # The Python files that ran have just been named, so configuration comes first.
            files.sort(key=lambda path: path.endswith((".py", ".md", ".rst", ".ipynb")))
            yield Cause("code", f"tracked files differ ({revisions}): {listing(files, 8)}")

    def _command(self) -> Iterator[Cause]:
        ours, theirs = (side.tables.manifest.command[1:] for side in (self.a, self.b))
        if ours != theirs:
            before, after = (shorten(shlex.join(words), 100) or "(none)" for words in (ours, theirs))
            yield Cause("command", f"arguments {before} -> {after}")

    def _versions(self) -> Iterator[Cause]:
        ours, theirs = (side.tables.manifest for side in (self.a, self.b))
        for name in ours.versions.keys() & theirs.versions.keys():
            if ours.versions[name] != theirs.versions[name] and "recorder" not in name:
                yield Cause("environment", f"{name} {ours.versions[name]} -> {theirs.versions[name]}")
        if ours.world_size != theirs.world_size:
            yield Cause("environment", f"number of ranks {ours.world_size} -> {theirs.world_size}")

    def _switches(self) -> Iterator[Cause]:
        for name, (before, after) in self._changes(Subject("environment", "torch")).items():
            yield Cause("environment", f"{name} {before or 'unset'} -> {after or 'unset'}")

    # Optimizers and schedulers

    def _settings(self) -> list[Cause]:
        schedulers = list(self._settings_of("scheduler"))
        is_scheduled = bool(schedulers or self._differences("scheduler"))
        return [*self._settings_of("optimizer", without_scheduled=is_scheduled), *schedulers]

    def _settings_of(self, kind: Kind, *, without_scheduled: bool = False) -> Iterator[Cause]:
        ours, theirs = ({key for key in side.facts if key.kind == kind} for side in (self.a, self.b))
        classes = [listing(sorted(key.name for key in keys)) or f"no {kind}" for keys in (ours, theirs)]
        if classes[0] != classes[1]:
            yield Cause(kind, " -> ".join(classes))
        for key in sorted(ours & theirs):
            changes = self._changes(key)
            for name, (before, after) in changes.items():
                if not self._is_derived(key, name, changes, without_scheduled):
                    yield Cause(kind, f"{key.name} {name} {before} -> {after}")

    def _is_derived(self, key: Subject, name: str, changes: Mapping[str, Any], scheduled: bool) -> bool:
        """Whether a setting differs only because a scheduler has set it, or because it belongs to another class."""
        if key.kind == "scheduler":
            # A scheduler's finished phases have left their settings only in a run that went through them.
            return None in changes[name] and not re.fullmatch(r"part\d+\.class", name)
        group, _, setting = name.rpartition(".")
        base = f"{group}.initial_lr".lstrip(".")
        if setting == "initial_lr":
            return None in changes[name] or (not scheduled and f"{group}.lr".lstrip(".") in changes)
        if scheduled and (setting in ("lr", "momentum", "betas") or None in changes[name]):
            return True
        return setting != "lr" and base in changes and setting.endswith("_lr")

    # Weights, generators and histories

    @cached_property
    def _pairs(self) -> list[tuple[Row, Row]]:
        """The snapshots that both runs took at the same point."""
        return [(row, self.b.snapshots[key]) for key, row in self.a.snapshots.items() if key in self.b.snapshots]

    def _is_before(self, pair: tuple[Row, Row]) -> bool:
        return self.a.is_before(pair[0]) and self.b.is_before(pair[1])

    def _differences(self, kind: str) -> list[tuple[Row, Row]]:
        """For each subject that differed when it was last seen before the parting, the snapshots since which it has."""
        since: dict[tuple[str, int | None], tuple[Row, Row]] = {}
        for ours, theirs in filter(self._is_before, self._pairs):
            if ours["kind"] != kind:
                continue
            subject = ours["subject"], ours["subject_id"] if kind == "weights" else None
            if all(ours[column] == theirs[column] for column in ("fingerprint", "progress")):
                since.pop(subject, None)
            else:
                since.setdefault(subject, (ours, theirs))
        return list(since.values())

    def _was_equal_earlier(self, row: Row) -> bool:
        own = (ours for ours, _ in self._pairs if (ours["kind"], ours["subject"]) == (row["kind"], row["subject"]))
        return next(own) is not row

    def _state(self, settings: list[Cause]) -> Iterator[Cause]:
        weights = self._differences("weights")
        has_other_shapes = any(_are_shaped_apart(*pair) for pair in weights)
        generators = [pair for pair in self._differences("rng") if self._matters(pair[0])]
        # Making another model draws other numbers, even from the same seed.
        generators = [pair for pair in generators if not has_other_shapes or self._seeds_differ(pair[0]["subject"])]
        likely = [pair for pair in generators if not self._may_be_an_imports(pair[0])]
        if likely or settings:
            generators = likely
        yield from (Cause("rng", self._describe_generator(ours)) for ours, _ in generators)
        has_other_seed = any(ours["subject"] == "torch" and self._seeds_differ("torch") for ours, _ in generators)
        for ours, theirs in weights:
            was_drawn = has_other_seed and not ours["root_iteration"] and not (ours["loaded"] or theirs["loaded"])
            has_drifted = self._was_equal_earlier(ours) and bool(settings or generators)
            # An evaluator may have a model of its own, such as an average, under the same name.
            is_nested = runs_by_key(self.a.tables)[ours["engine_id"], ours["engine_run"]].nested
            name = f"{ours['engine']}'s {ours['subject']}" if is_nested else ours["subject"]
            if _are_shaped_apart(ours, theirs):
                yield Cause("weights", f"{name} has other shapes")
            elif ours["loaded"] != theirs["loaded"] or not (was_drawn or has_drifted):
                yield Cause("weights", f"{name} differs {_since(ours)}{self._loading(ours, theirs)}")
        for kind, unit in _PROGRESS_UNITS.items():
            for ours, theirs in self._differences(kind):
                if ours["progress"] != theirs["progress"]:
                    counts = _counts(ours["progress"], theirs["progress"], unit)
                    yield Cause(kind, f"{ours['subject']} {counts} {_since(ours)}{self._loading(ours, theirs)}")
                elif not (weights or settings or generators):
                    yield Cause(kind, f"{ours['subject']} has another history {_since(ours)}")

    def _loading(self, ours: Row, theirs: Row) -> str:
        if bool(ours["loaded"]) != bool(theirs["loaded"]):
            return f": state was loaded into it in {'A' if ours['loaded'] else 'B'} only"
        is_resume = any(first_iteration(side.tables) > 1 for side in (self.a, self.b))
        return ": nothing was loaded into it" if is_resume and not ours["loaded"] else ""

    def _matters(self, generator: Row) -> bool:
        """Most scripts leave some generator unseeded and never use it."""
        return any(_is_used(side, generator) for side in (self.a, self.b))

    def _may_be_an_imports(self, generator: Row) -> bool:
        """It stands still while the engines run. Importing scikit-learn is enough to draw from one."""
        name = generator["subject"]
        states = {ours["fingerprint"] for ours, _ in self._pairs if (ours["kind"], ours["subject"]) == ("rng", name)}
        return name != "torch" and len(states) == 1 and self._seeds(name) == [None, None]

    def _seeds(self, name: str) -> list[str | None]:
        return [side.facts.get(Subject("rng", name), {}).get("seed") for side in (self.a, self.b)]

    def _seeds_differ(self, name: str) -> bool:
        before, after = self._seeds(name)
        return before is None or before != after

    def _describe_generator(self, row: Row) -> str:
        name = row["subject"] if row["subject"] in ("NumPy", "Python") else "torch"  # which seeds its devices too
        before, after = self._seeds(name)
        what = f"{row['subject']}'s RNG differs {_since(row)}"
        if row["root_iteration"] and not self._was_equal_earlier(row):
            return f"{what}: the run that was resumed there did not restore it"
        if before is None and after is None and not row["root_iteration"]:
            # Only torch tells its seed.
            return f"{what}: it is not seeded" if name == "torch" else f"{what}: it has another seed, or none"
        if before != after:
            return f"{what}: seed {before or 'none'} -> {after or 'none'}"
        return f"{what}: something has drawn from it or seeded it in one run only"


def _is_used(side: _Side, generator: Row) -> bool:
    """Whether it had been drawn from when the run began, or was between the snapshots around the parting."""
    own = [row for row in side.snapshots.values() if row["kind"] == "rng" and row["subject"] == generator["subject"]]
    before = [row for row in own if side.is_before(row)]
    if not before or len(before) == len(own):  # no snapshot followed, as the run was killed
        return bool(before) and before[-1]["progress"] != 0
    # Data and weights may have been drawn before the first snapshot. With torch they always have.
    was_used_in_setup = len(before) == 1 and not generator["root_iteration"] and before[0]["progress"] != 0
    if was_used_in_setup and side.iteration is not None and side.iteration <= 1:
        return True
    return bool(before[-1]["fingerprint"] != own[len(before)]["fingerprint"])


def _are_shaped_apart(ours: Row, theirs: Row) -> bool:
    return layout(ours["fingerprint"] or "") != layout(theirs["fingerprint"] or "")


def _since(row: Row) -> str:
    return f"after iteration {row['root_iteration']}" if row["root_iteration"] else "from the start"


def _counts(ours: int | None, theirs: int | None, unit: str) -> str:
    if unit == "steps" and not (ours and theirs):
        return f"has no history in {'B' if ours else 'A'}"
    return f"has counted {ours} {unit} in A and {theirs} in B"
