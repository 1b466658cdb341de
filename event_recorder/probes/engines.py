"""What is known of each engine between its runs."""

import logging
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ignite.engine.engine import Engine

from event_recorder.identity import ByIdentity, engine_ids, is_a
from event_recorder.introspect.python.frames import holder_name, key_of, user_frames, variable_name
from event_recorder.introspect.python.objects import field as field_of
from event_recorder.introspect.torch.loaders import data_number
from event_recorder.runtime.rows import Once
from event_recorder.runtime.schedule import Schedule
from event_recorder.schema import Row

#: A metric's name, and its value's id and text.
MetricMark = tuple[str, int, str]


@dataclass
class EngineHistory:
    """Holds nothing of the user's strongly: most handlers refer to their engine."""

    id: int
    name: str | None = None
    alias: str | None = None
    runs: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    #: The outermost engine's iteration when its latest epoch began.
    epoch_began_at: int = 0
    #: What the user calls the data of its latest runs, by `data_id`.
    data_names: dict[int | None, str | None] = field(default_factory=dict)
    #: The number of the lane that it is running on.
    lane: int | None = None
    #: Begins the fetch or step that Ignite goes on with, unannounced, after `interrupt`.
    resumes_with: Callable[[Any], None] | None = None
    step_accesses: Once = field(default_factory=lambda: Once("accesses"))
    #: Of the incidents that were recorded, by kind.
    incident_sizes: dict[str, list[float]] = field(default_factory=dict)
    blind_spots: Once = field(default_factory=lambda: Once("blind_spots"))
    metric_objects: Once = field(default_factory=lambda: Once("metric_objects"))
    #: The metrics that the program sets before its runs, not after them, as its first run has shown.
    preset_metrics: set[str] | None = None
    #: The metrics that its own runs have left in its state.
    measured: set[MetricMark] = field(default_factory=set)
    #: Witnesses of the outputs' graphs that are still alive, by path.
    graphs: dict[str, weakref.WeakSet[object]] = field(default_factory=dict)


#: So many data sets of one engine are named. Each takes a search of the user's variables.
_MOST_DATA_NAMES = 32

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


def names_of_run(engine: Engine) -> Row:
    """The columns that tell a run from those of a namesake, or of the same engine on other data."""
    history = history_of(engine)
    if history.runs == 1:
        history.alias = key_of(engine) or _logger_name(engine)
    data = engine.state.dataloader
    data_id = None if data is None else data_number(data)
    name = history.data_names.get(data_id)
    is_new = data_id is None or data_id not in history.data_names
    if data is not None and is_new and history.runs <= _MOST_DATA_NAMES:
        name = holder_name(data)
    if data_id is not None and len(history.data_names) < _MOST_DATA_NAMES:
        history.data_names[data_id] = name
    return {"alias": history.alias, "data": name, "data_id": data_id}


def _logger_name(engine: Engine) -> str | None:
    logger = field_of(engine, "logger")
    if not is_a(logger, logging.Logger) or logger is logging.root or logger.name.startswith("ignite."):
        return None
    return logger.name


def as_target(engine: Engine, *, afresh: bool = False) -> Row:
    return {"target_engine": name_of(engine, afresh=afresh), "target_engine_id": history_of(engine).id}
