"""What a process ran with: its code, its command's options, its seeds, and its optimizers' and schedulers' settings."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from event_recorder.views.curves import joined
from event_recorder.views.optimizers import group_rates, optimizer_classes, updates
from event_recorder.views.runs import EngineRun
from event_recorder.views.series import course
from event_recorder.views.tables import Row, Tables, view

Setting = str | int | float | bool

#: torch draws a seed of 64 bits for itself, which is all but certain to be larger than any that a person gives.
_LARGEST_GIVEN_SEED = 2**40
_HASH_DIGITS = 7
_OPTION = re.compile(r"--?[A-Za-z]")


class Subject(NamedTuple):
    """What some facts are about, in terms that two runs share."""

    kind: str
    name: str
    #: Which of the objects of this class it is.
    number: int = 0


#: Values by name, for each subject.
Facts = dict[Subject, dict[str, str | None]]


@view
def facts(tables: Tables, until_seq: float | None = None) -> Facts:
    """The `context` table as it stood at a row, or by default each fact as first seen. A seed is one that was given."""
    return _facts_in(tables.rows("context"), until_seq)


def _facts_in(rows: list[Row], until_seq: float | None = None) -> Facts:
    found: Facts = {}
    numbers: dict[tuple[str, str], dict[int | None, int]] = {}
    for row in rows:
        if until_seq is not None and row.seq > until_seq:
            break
        ids = numbers.setdefault((row.kind, row.subject), {})
        own = found.setdefault(Subject(row.kind, row.subject, ids.setdefault(row.subject_id, len(ids))), {})
        is_drawn_seed = row.kind == "rng" and str(row.value).isdigit() and int(row.value) > _LARGEST_GIVEN_SEED
        if until_seq is not None or row.name not in own:
            own[row.name] = None if is_drawn_seed else row.value
    return found


def settings(tables: Tables, training: EngineRun | None) -> dict[str, Setting]:
    """What the runs of a sweep may differ in, by name."""
    steps = updates(tables).get(training.key) if training else None
    optimizers = [] if steps is None else np.unique(steps.optimizer_id).tolist()
    found = {} if training is None else _of_training(tables, training) | _of_optimizers(tables, training, optimizers)
    if tables.has("context"):
        for name, value in _of_context(_facts_in(_context_of(tables, optimizers))).items():
            found.setdefault(name, value)
    return found


def _of_training(tables: Tables, training: EngineRun) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name in ("max_epochs", "max_iters", "epoch_length"):
        if (value := getattr(training.end or training.start, name, None)) is not None:
            found[name] = value
    has_rows = pc.field("nonfinite").is_valid() & (pc.list_value_length(pc.field("shape")) > 0)
    first_step = training.where & (pc.field("iteration") == training.first_iteration)
    if leaf := tables.first("tensors", ["shape"], first_step & has_rows, source="batch"):
        found["batch_size"] = leaf.shape[0]
    return found


def _of_optimizers(tables: Tables, training: EngineRun, optimizers: list[int]) -> dict[str, Setting]:
    """Each one's rate is its peak, as a warm-up begins near zero. A loop may drive one training in many runs."""
    if not optimizers:
        return {}
    classes = dict.fromkeys(optimizer_classes(tables)[optimizer_id] for optimizer_id in optimizers)
    found: dict[str, Setting] = {"optimizer": "+".join(classes)}

    def names(run: EngineRun) -> tuple[str, str]:
        return run.engine, course(tables).label(run)

    for position, optimizer_id in enumerate(optimizers):
        by_run = group_rates(tables).get((optimizer_id, 0), {})
        if rates := joined(own for run, own in by_run.items() if names(run) == names(training)):
            found[_prefix_of(position) + "lr"] = float(rates.values.max())
    return found


def _context_of(tables: Tables, optimizers: list[int]) -> list[Row]:
    """Without the optimizers of other trainings and their schedulers. The optimizers come in the order of their ids."""
    others = optimizer_classes(tables).keys() - set(optimizers)
    left_out = {("optimizer", optimizer_id) for optimizer_id in others}
    if others:
        left_out |= {("scheduler", row.scheduler_id) for row in tables.rows("schedulers", optimizer_id=others)}
    rows = [row for row in tables.rows("context") if (row.kind, row.subject_id) not in left_out]
    return sorted(rows, key=lambda row: row.subject_id if row.kind == "optimizer" else 0)


def _prefix_of(position: int) -> str:
    return f"optimizer{position + 1}." if position else ""


def _of_context(known: Facts) -> dict[str, Setting]:
    """The first optimizer's settings go by their own names, and a scheduler's have its class in front."""
    optimizers = [subject for subject in known if subject.kind == "optimizer"]
    schedulers = dict.fromkeys(subject.name for subject in known if subject.kind == "scheduler")
    found: dict[str, Setting] = {"scheduler": "+".join(schedulers) or "none"}
    for subject in (subject for subject in known if subject.kind != "code"):
        prefix = ""
        if subject in optimizers:
            prefix = _prefix_of(optimizers.index(subject))
        elif subject.kind in ("scheduler", "rng") and subject.name != "torch":
            prefix = f"{subject.name}."
        for name, value in known[subject].items():
            found.setdefault(prefix + name, "none" if value is None else value)

    git = known.get(Subject("code", "git"), {})
    if commit := git.get("commit"):
        found |= {"commit": commit[:_HASH_DIGITS], "dirty": str(git.get("dirty"))}
    if files := known.get(Subject("code", "source"), {}) | known.get(Subject("code", "file"), {}):
        found["source"] = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:_HASH_DIGITS]
    return found


def arguments(command: Sequence[str]) -> dict[str, Setting]:
    """`--lr 0.1`, `--lr=0.1`, `lr=0.1` and `--amp` each give a name and a value. What is left is `command`."""
    values: dict[str, list[str]] = {"command": []}
    current = "command"
    for word in map(str, command):
        name, equals, value = word.partition("=")
        if equals and (_OPTION.match(word) or current == "command"):
            values.setdefault(name, []).append(value)
            current = "command"
        elif _OPTION.match(word):
            values.setdefault(name, [])
            current = name
        else:
            values[current].append(word)
    return {name: " ".join(words) if words or name == "command" else True for name, words in values.items()}
