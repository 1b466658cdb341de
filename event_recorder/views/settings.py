"""What a process ran with: its code, its command's options, its seeds, and its optimizers' and schedulers' settings."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from event_recorder.views.optimizers import optimizer_classes, updates
from event_recorder.views.runs import EngineRun
from event_recorder.views.tables import Tables, view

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
    found: Facts = {}
    numbers: dict[tuple[str, str], dict[int | None, int]] = {}
    for row in tables.rows("context"):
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
    found = {} if training is None else _of_training(tables, training)
    if tables.has("context"):
        for name, value in _of_context(facts(tables)).items():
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
    if steps := updates(tables).get(training.key):
        classes = (optimizer_classes(tables)[optimizer_id] for optimizer_id in np.unique(steps.optimizer_id))
        found["optimizer"] = "+".join(dict.fromkeys(classes))
        # The peak, as a warm-up begins near zero and a decay ends there.
        if not np.isnan(steps.lr).all():
            found["lr"] = float(np.nanmax(steps.lr))
    return found


def _of_context(known: Facts) -> dict[str, Setting]:
    """The first optimizer's settings go by their own names, and a scheduler's have its class in front."""
    optimizers = [subject for subject in known if subject.kind == "optimizer"]
    schedulers = dict.fromkeys(subject.name for subject in known if subject.kind == "scheduler")
    found: dict[str, Setting] = {"scheduler": "+".join(schedulers) or "none"}
    for subject in (subject for subject in known if subject.kind != "code"):
        prefix = ""
        if subject in optimizers[1:]:
            prefix = f"optimizer{optimizers.index(subject) + 1}."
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
