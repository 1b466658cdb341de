"""The `context` table. A recording gets each fact once, and again when it has changed."""

from collections.abc import Mapping

import torch

from event_recorder.identity import ByIdentity
from event_recorder.introspect.python.context import repository, source_hashes, switches
from event_recorder.runtime.rows import write_row
from event_recorder.runtime.stream import stream

#: A kind, a subject, and the subject's id.
Subject = tuple[str, str, int | None]
_MAX_SUBJECTS = 256

#: What each recording was last told.
_told: ByIdentity[dict[Subject, Mapping[str, object]]] = ByIdentity()


def tell(subject: Subject, facts: Mapping[str, object]) -> None:
    histories = [_told.setdefault(sink, dict) for sink in stream.sinks]
    known = [history.get(subject, {}) for history in histories]
    for name, value in facts.items():
        if any(name not in old or old[name] != value for old in known):
            row = dict(zip(("kind", "subject", "subject_id"), subject, strict=True))
            write_row("context", {**row, "name": name, "value": None if value is None else str(value)})
    for history in histories:
        history[subject] = facts
        if len(history) > _MAX_SUBJECTS:
            del history[next(iter(history))]


def is_told() -> bool:
    """Whether each recording has had the context once."""
    return all(_told.get(sink) for sink in stream.sinks)


def tell_code() -> None:
    tell(("code", "git", None), repository().facts)
    tell(("code", "file", None), repository().changed)
    tell(("code", "source", None), source_hashes())


def tell_environment() -> None:
    tell(("environment", "torch", None), switches())
    if torch.distributed.is_available():  # tasks of one launch that form no group may be independent
        tell(("environment", "distributed", None), {"process_group": torch.distributed.is_initialized()})
    tell(("rng", "torch", None), {"seed": torch.initial_seed()})
