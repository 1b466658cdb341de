"""What a table is made of, and the channels that switch tables on."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, Literal


class Channel(enum.Flag):
    EVENTS = enum.auto()
    DATA = enum.auto()
    OUTPUT = enum.auto()
    STATE = enum.auto()
    OPTIM = enum.auto()
    GRADS = enum.auto()
    UPDATES = enum.auto()
    ALL = EVENTS | DATA | OUTPUT | STATE | OPTIM | GRADS | UPDATES

    __hash__ = object.__hash__  # an enum's own is slow, and channels are looked up in every step


@functools.cache
def single_channels(channels: Channel) -> tuple[Channel, ...]:
    return tuple(one for one in Channel.__members__.values() if one is not Channel.ALL and one in channels)


def channel_names(channels: Channel) -> tuple[str, ...]:
    return tuple(str(one.name).lower() for one in single_channels(channels))


#: Values by column name.
Row = dict[str, Any]
Kind = Literal["int", "float", "text", "bool", "ints", "time"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    meaning: str


@dataclass(frozen=True)
class Compared:
    """How `diff` compares a table's rows."""

    #: The word for a difference, which `--ignore` takes.
    what: str
    #: Columns that must be equal. The first names the subject.
    labels: tuple[str, ...]
    #: Columns that must be equal within the tolerance.
    numbers: tuple[str, ...] = ()
    #: Within one iteration, causes come before their effects.
    order: int = 100
    #: For a table that serves several channels: this one's, and the `source` of its rows.
    part: tuple[Channel, str] | None = None


#: As a table's `trace`: its lines need a function, which is in trace/lines.py.
BY_FUNCTION = "<function>"


@dataclass(frozen=True)
class Table:
    name: str
    channel: Channel
    row: str
    own: tuple[Column, ...]
    #: Columns that probes deliver as a matrix of numbers, in this order. The rest come from the rows' `Site`.
    measured: tuple[Column, ...] = ()
    #: `IGNITE_DEV_DEBUG_EVERY` thins it out.
    sampled: bool = False
    #: A plain step leaves it out.
    is_detail: bool = False
    #: Its rows last for a while, and others lie inside them.
    is_call: bool = False
    #: One call writes several rows, which share a `call_seq`.
    grouped: bool = False
    #: A row's line in the trace, as a format string of its columns. None leaves it out.
    trace: str | None = None
    compared: tuple[Compared, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        return COMMON + self.own + self.measured + ((_CALL_SEQ,) if self.grouped else ())


COMMON = (
    Column("process", "text", "The process, unique across hosts"),
    Column("seq", "int", "Given when the thing begins; rises across all tables of a process"),
    Column("parent_seq", "int", "The row it happened inside, or null"),
    Column("timestamp", "time", "When it began: UTC, nanoseconds"),
    Column("global_rank", "int", "0 outside a distributed job"),
    Column("local_rank", "int", "0 outside a distributed job"),
    Column("attempt", "int", "0, and one more for each reuse of the run's name or elastic restart"),
    Column("engine", "text", "The innermost running engine; null outside any"),
    Column("engine_id", "int", "Tells engines of one name apart"),
    Column("engine_run", "int", "Which run of that engine, from 1. Resuming after `interrupt` continues a run"),
    Column("epoch", "int", "That engine's epoch"),
    Column("iteration", "int", "That engine's iteration. A fetch and its events carry the one that they feed"),
    Column("root_epoch", "int", "The outermost engine's epoch"),
    Column("root_iteration", "int", "The outermost engine's iteration"),
)

_CALL_SEQ = Column("call_seq", "int", "The same for the rows of one call: the `seq` of the first")
