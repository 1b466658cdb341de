"""Why two runs part: what already differed by then, without what merely follows from it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from event_recorder.analysis.results import LARGEST_GIVEN_SEED
from event_recorder.schema import Row
from event_recorder.storage.reader import Reader
from event_recorder.text import listing, shorten

Kind = Literal["weights", "rng", "optimizer", "scheduler", "code", "command", "environment"]


@dataclass(frozen=True)
class Cause:
    kind: Kind
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def find_causes(a: Reader, b: Reader, rows: Sequence[Mapping[str, Any] | None]) -> list[Cause]:
    """`a` and `b` are one process each. `rows` are their first that differ, or None for a run with nothing more."""
    iteration = next((row["root_iteration"] for row in rows if row is not None), None)
    first, second = (_Side(reader, row, iteration) for reader, row in zip((a, b), rows, strict=True))
    return _Comparison(first, second).causes()


@dataclass
class _Side:
    """One run, up to the point where it parts from the other."""

    reader: Reader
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
        for row in self.reader.arrow("snapshots", filters=[("moment", "!=", "run_start")]).to_pylist():
            # The end of a run that is cut short is the start of an epoch in one that goes on.
            place = (row["kind"], row["subject"], row["engine"], row["root_iteration"])
            repeats[place] = repeats.get(place, -1) + 1
            found[(*place, row["moment"], repeats[place])] = row
        return found

    @cached_property
    def facts(self) -> dict[tuple[str, str, int], dict[str, Row]]:
        """The rows of `context` in force, by kind, subject, and which of the subjects of that class it is."""
        found: dict[tuple[str, str, int], dict[str, Row]] = {}
        numbers: dict[tuple[str, str], list[int | None]] = {}
        rows = [row for row in self.reader.arrow("context").to_pylist() if self.is_before(row)]
        for row in rows:
            ids = numbers.setdefault((row["kind"], row["subject"]), [])
            ids += [] if row["subject_id"] in ids else [row["subject_id"]]
            found.setdefault((row["kind"], row["subject"], ids.index(row["subject_id"])), {})[row["name"]] = row
        return found

    def value(self, kind: str, subject: str, name: str) -> str | None:
        value: str | None = self.facts.get((kind, subject, 0), {}).get(name, {}).get("value")
        return value


@dataclass
class _Comparison:
    a: _Side
    b: _Side

    def causes(self) -> list[Cause]:
        found = [*self._command(), *self._versions()]
        if all(side.reader.could_have("context") for side in (self.a, self.b)):
            settings = self._settings()
            found = [*self._state(settings), *settings, *self._code(), *found, *self._switches()]
        return list(dict.fromkeys(found))

    # Code, command and environment

    def _changes(self, kind: str, subject: str, number: int = 0) -> dict[str, tuple[Any, Any]]:
        ours, theirs = (side.facts.get((kind, subject, number), {}) for side in (self.a, self.b))
        values = {name: (ours.get(name, {}).get("value"), theirs.get(name, {}).get("value")) for name in ours | theirs}
        return {name: pair for name, pair in values.items() if pair[0] != pair[1]}

    def _code(self) -> Iterator[Cause]:
        """A commit is no cause by itself, as it may have changed none of the files that ran."""
        changed = ["the script" if name == "__main__" else name for name in self._changes("code", "source")]
        if changed:
            before, after = (_revision(side) for side in (self.a, self.b))
            revisions = f" (git {before} -> {after})" if before and after and before != after else ""
            yield Cause("code", f"the source of {listing(changed, 5)} differs{revisions}")

    def _command(self) -> Iterator[Cause]:
        ours, theirs = (side.reader.manifests[0].command[1:] for side in (self.a, self.b))
        if ours != theirs:
            before, after = (shorten(shlex.join(words), 100) or "(none)" for words in (ours, theirs))
            yield Cause("command", f"arguments {before} -> {after}")

    def _versions(self) -> Iterator[Cause]:
        ours, theirs = (side.reader.manifests[0] for side in (self.a, self.b))
        for name in ours.versions.keys() & theirs.versions.keys():
            if ours.versions[name] != theirs.versions[name] and "recorder" not in name:
                yield Cause("environment", f"{name} {ours.versions[name]} -> {theirs.versions[name]}")
        if ours.world_size != theirs.world_size:
            yield Cause("environment", f"number of ranks {ours.world_size} -> {theirs.world_size}")

    def _switches(self) -> Iterator[Cause]:
        for name, (before, after) in self._changes("environment", "torch").items():
            yield Cause("environment", f"{name} {before or 'unset'} -> {after or 'unset'}")

    # Optimizers and schedulers

    def _settings(self) -> list[Cause]:
        schedulers = list(self._settings_of("scheduler"))
        is_scheduled = bool(schedulers) or self._first_difference("scheduler") is not None
        return [*self._settings_of("optimizer", without_scheduled=is_scheduled), *schedulers]

    def _settings_of(self, kind: Kind, *, without_scheduled: bool = False) -> Iterator[Cause]:
        ours, theirs = ({key for key in side.facts if key[0] == kind} for side in (self.a, self.b))
        classes = [listing(sorted(key[1] for key in keys)) or f"no {kind}" for keys in (ours, theirs)]
        if classes[0] != classes[1]:
            yield Cause(kind, " -> ".join(classes))
        for key in sorted(ours & theirs):
            changes = self._changes(*key)
            for name, (before, after) in changes.items():
                if not self._is_derived(key, name, changes, without_scheduled):
                    yield Cause(kind, f"{key[1]} {name} {before} -> {after}")

    def _is_derived(self, key: tuple[str, str, int], name: str, changes: Mapping[str, Any], scheduled: bool) -> bool:
        """Whether a setting differs only because a scheduler has set it."""
        if key[0] != "optimizer":
            return False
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
        since: dict[str, tuple[Row, Row]] = {}
        for ours, theirs in filter(self._is_before, self._pairs):
            if ours["kind"] != kind:
                continue
            if all(ours[column] == theirs[column] for column in ("fingerprint", "progress")):
                since.pop(ours["subject"], None)
            else:
                since.setdefault(ours["subject"], (ours, theirs))
        return list(since.values())

    def _first_difference(self, kind: str) -> tuple[Row, Row] | None:
        return next(iter(self._differences(kind)), None)

    def _was_equal_earlier(self, row: Row) -> bool:
        own = (ours for ours, _ in self._pairs if (ours["kind"], ours["subject"]) == (row["kind"], row["subject"]))
        return next(own) is not row

    def _state(self, settings: list[Cause]) -> Iterator[Cause]:
        weights = self._differences("weights")
        has_other_shapes = any(_layout(ours) != _layout(theirs) for ours, theirs in weights)
        generators = [pair for pair in self._differences("rng") if self._matters(pair[0])]
        # Making another model draws other numbers, even from the same seed.
        generators = [pair for pair in generators if not has_other_shapes or self._seeds_differ(pair[0]["subject"])]
        likely = [pair for pair in generators if not self._may_be_an_imports(pair[0])]
        generators = likely if likely or settings else generators
        yield from (Cause("rng", self._describe_generator(ours)) for ours, _ in generators)
        has_other_seed = any(ours["subject"] == "torch" and self._seeds_differ("torch") for ours, _ in generators)
        for ours, theirs in weights:
            was_drawn = has_other_seed and not ours["root_iteration"] and not (ours["loaded"] or theirs["loaded"])
            has_drifted = self._was_equal_earlier(ours) and bool(settings or generators)
            if _layout(ours) != _layout(theirs):
                yield Cause("weights", f"{ours['subject']} has other shapes")
            elif ours["loaded"] != theirs["loaded"] or not (was_drawn or has_drifted):
                yield Cause("weights", f"{ours['subject']} differs {_since(ours)}{_loading(ours, theirs)}")
        for kind, unit in (("optimizer", "steps"), ("scheduler", "calls")):
            for ours, theirs in self._differences(kind):
                if ours["progress"] != theirs["progress"]:
                    counts = _counts(ours["progress"], theirs["progress"], unit)
                    yield Cause(ours["kind"], f"{ours['subject']} {counts} {_since(ours)}{_loading(ours, theirs)}")
                elif not (weights or settings or generators):
                    yield Cause(ours["kind"], f"{ours['subject']} has another history {_since(ours)}")

    def _matters(self, generator: Row) -> bool:
        """Most scripts leave some generator unseeded and never use it."""
        return any(_is_used(side, generator) for side in (self.a, self.b))

    def _may_be_an_imports(self, generator: Row) -> bool:
        """It is unseeded and stands still while the engines run. Importing scikit-learn is enough to draw from one."""
        name = generator["subject"]
        states = {ours["fingerprint"] for ours, _ in self._pairs if (ours["kind"], ours["subject"]) == ("rng", name)}
        return name != "torch" and len(states) == 1 and self._seeds(name) == [None, None]

    def _seeds(self, name: str) -> list[str | None]:
        seeds = [side.value("rng", name, "seed") for side in (self.a, self.b)]
        return [None if name == "torch" and seed and int(seed) > LARGEST_GIVEN_SEED else seed for seed in seeds]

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
            return f"{what}: it is not seeded"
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


def _layout(weights: Row) -> str:
    return str(weights["fingerprint"]).partition("-")[0]


def _since(row: Row) -> str:
    return f"after iteration {row['root_iteration']}" if row["root_iteration"] else "from the start"


def _counts(ours: int | None, theirs: int | None, unit: str) -> str:
    if unit == "steps" and not (ours and theirs):
        return f"has no history in {'B' if ours else 'A'}"
    return f"has counted {ours} {unit} in A and {theirs} in B"


def _loading(ours: Row, theirs: Row) -> str:
    if bool(ours["loaded"]) != bool(theirs["loaded"]):
        return f": state was loaded into it in {'A' if ours['loaded'] else 'B'} only"
    return ": nothing was loaded into it" if ours["root_iteration"] and not ours["loaded"] else ""


def _revision(side: _Side) -> str | None:
    commit = side.value("code", "git", "commit")
    return commit and commit[:8] + (" with changes" if side.value("code", "git", "dirty") == "True" else "")
