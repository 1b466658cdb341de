"""What is known of each engine between its runs."""

import logging
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

from ignite.engine.engine import Engine

from event_recorder.identity import ByIdentity, engine_ids, is_a
from event_recorder.introspect.python.frames import user_frames, variable_name
from event_recorder.introspect.python.objects import field as field_of
from event_recorder.runtime.rows import Once
from event_recorder.schema import Row


@dataclass
class EngineHistory:
    """Holds nothing of the user's strongly: most handlers refer to their engine."""

    id: int
    name: str | None = None
    runs: int = 0
    #: The number of the lane that it is running on.
    lane: int | None = None
    step_accesses: Once = field(default_factory=lambda: Once("accesses"))
    blind_spots: dict[tuple[str, str], Once] = field(default_factory=dict)
    #: Witnesses of the outputs' graphs that are still alive, by path.
    graphs: dict[str, weakref.WeakSet[object]] = field(default_factory=dict)


_histories: ByIdentity[EngineHistory] = ByIdentity()


def history_of(engine: Engine) -> EngineHistory:
    return _histories.get(engine) or _histories.put(engine, EngineHistory(engine_ids(engine)))


def known_engines() -> list[Engine]:
    return [engine for engine, _ in _histories.items()]


def name_of(engine: Engine, *, afresh: bool = False, frames: Iterable[FrameType] | None = None) -> str:
    """Until its first run an engine may have only a factory's name for it, so that run looks `afresh`."""
    history = history_of(engine)
    if history.name is None or (afresh and not history.runs):
        found = variable_name(engine, user_frames() if frames is None else frames)
        history.name = found or _logger_name(engine) or "engine"
    return history.name


def _logger_name(engine: Engine) -> str | None:
    logger = field_of(engine, "logger")
    if not is_a(logger, logging.Logger) or logger is logging.root or logger.name.startswith("ignite."):
        return None
    return logger.name


def as_target(engine: Engine, *, afresh: bool = False) -> Row:
    return {"target_engine": name_of(engine, afresh=afresh), "target_engine_id": history_of(engine).id}
