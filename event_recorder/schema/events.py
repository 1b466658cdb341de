"""Ignite's events and state keys, by name."""

import enum

_FETCH_EVENTS = frozenset({"GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "DATALOADER_STOP_ITERATION"})
ITERATION_EVENTS = _FETCH_EVENTS | {"ITERATION_STARTED", "ITERATION_COMPLETED"}
#: State keys that Ignite keeps up to date itself, unlike the metrics and the user's own attributes.
ENGINE_KEYS = frozenset(
    {"iteration", "epoch", "epoch_length", "max_epochs", "max_iters", "output", "batch", "dataloader", "seed", "times"}
)
#: Ignite's own events, in the order in which a run fires them.
BUILTIN_EVENTS = (
    "STARTED",
    "EPOCH_STARTED",
    "GET_BATCH_STARTED",
    "DATALOADER_STOP_ITERATION",
    "GET_BATCH_COMPLETED",
    "ITERATION_STARTED",
    "ITERATION_COMPLETED",
    "TERMINATE_SINGLE_EPOCH",
    "EXCEPTION_RAISED",
    "EPOCH_COMPLETED",
    "INTERRUPT",
    "TERMINATE",
    "COMPLETED",
)


def event_name(event: object) -> str:
    """The name under which an Ignite event, a custom event or a string is recorded."""
    name = event._name_ if isinstance(event, enum.Enum) else getattr(event, "name", event)
    return name if type(name) is str else str(event)
