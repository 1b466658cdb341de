"""The tables of a recording, and the channels that switch them on."""

from event_recorder.schema import checkpoints, data, engine, metrics, model, optim, process, retired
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
from event_recorder.schema.events import BUILTIN_EVENTS, ENGINE_KEYS, ITERATION_EVENTS, event_name

__all__ = [
    "BUILTIN_EVENTS",
    "BY_FUNCTION",
    "COMMON",
    "ENGINE_KEYS",
    "EVIDENCE_TABLES",
    "FORMAT_VERSION",
    "ITERATION_EVENTS",
    "MAIN_TABLES",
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

_SUBJECTS = (engine, data, metrics, optim, model, checkpoints, process)
#: The tables to learn. They keep their names and columns from one release to the next.
MAIN_TABLES: dict[str, Table] = {table.name: table for subject in _SUBJECTS for table in subject.MAIN}
#: What rules and views work from. These are free to change.
EVIDENCE_TABLES: dict[str, Table] = {table.name: table for subject in _SUBJECTS for table in subject.EVIDENCE}
TABLES = MAIN_TABLES | EVIDENCE_TABLES
#: All that a recording of this or an earlier release may hold.
STORED = TABLES | {table.name: table for table in retired.TABLES}
