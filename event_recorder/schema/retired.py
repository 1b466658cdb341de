"""Tables that an earlier release wrote and this one does not. They stay readable under their stored names.

A table that stays keeps all its columns. To drop one, retire the table and give its successor another name.
"""

from typing import cast

from event_recorder.schema.definitions import Channel, Column, Kind, Table

_COLUMNS = {
    "failed_batches": "during:text count:int indices:ints",
    "metric_computations": (
        "metric:text metric_id:int status:text event:text total_resets:int total_updates:int total_computations:int "
        "updates:int examples:int epochs:int fed_by:ints discarded:int running:bool references:int not_reset:text "
        "untransformed_at:text location:text"
    ),
    "nonfinite_samples": "path:text indices:ints",
    "setup_collectives": "call:text location:text status:text duration_ns:int",
}


def _table(name: str, columns: str) -> Table:
    kinds = dict(column.split(":") for column in columns.split())
    is_grouped = kinds.pop("call_seq", None) is not None
    own = tuple(Column(column, cast(Kind, kind), "") for column, kind in kinds.items())
    return Table(name, Channel.EVENTS, "", own, grouped=is_grouped)


TABLES = tuple(_table(name, columns) for name, columns in _COLUMNS.items())
