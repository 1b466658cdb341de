"""The tables of a recording, and the channels that switch them on."""

from event_recorder.schema import (
    checkpoints,
    comparisons,
    context,
    engine,
    layers,
    retired,
    samples,
    symptoms,
    training,
)
from event_recorder.schema.definitions import (
    BY_FUNCTION,
    COMMON,
    Channel,
    Column,
    Compared,
    Kind,
    Row,
    Table,
    channel_names,
    single_channels,
)
from event_recorder.schema.events import BUILTIN_EVENTS, ENGINE_KEYS, FETCH_EVENTS, ITERATION_EVENTS, event_name

__all__ = [
    "BUILTIN_EVENTS",
    "BY_FUNCTION",
    "COMMON",
    "ENGINE_KEYS",
    "FETCH_EVENTS",
    "FORMAT_VERSION",
    "ITERATION_EVENTS",
    "STORED",
    "TABLES",
    "Channel",
    "Column",
    "Compared",
    "Kind",
    "Row",
    "Table",
    "channel_names",
    "event_name",
    "single_channels",
]

FORMAT_VERSION = 2

_TABLES: tuple[Table, ...] = (
    *engine.TABLES,
    *training.TABLES,
    *comparisons.TABLES,
    *symptoms.TABLES,
    *layers.TABLES,
    *samples.TABLES,
    *checkpoints.TABLES,
    *context.TABLES,
)
TABLES = {table.name: table for table in _TABLES}
#: All that a recording of this or an earlier release may hold.
STORED = TABLES | {table.name: table for table in retired.TABLES}
