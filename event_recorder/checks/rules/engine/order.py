"""Handlers that read a value just before another one sets it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Evidence, Finding, Row, grouped, rule, view
from event_recorder.schema import ENGINE_KEYS
from event_recorder.text import short_location, shorten
from event_recorder.views.tables import as_rows

_CALL = ["event", "handler", "handler_id", "location", "status"]
_SHARED = ~pc.field("key").isin(sorted(ENGINE_KEYS)) & ~pc.match_substring_regex(pc.field("key"), r"^(lr\.|should_)")
_FIRST_CHANGES = 4
#: A clock counts seconds since the machine started or longer ago, and a metric is seldom so large.
_LEAST_CLOCK = 100


@dataclass(frozen=True)
class EarlyRead:
    """On one event, `reader` ran before `writer`, inside which `change` was made."""

    reader: Row
    writer: Row
    change: Row
    #: The reader names the key, rather than taking all metrics.
    by_name: bool


@view
def _first_changes(run: Evidence) -> dict[tuple[int, int, str], list[Row]]:
    """The first few changes that each handler made to each key that handlers share."""
    found: dict[tuple[int, int, str], list[Row]] = {}
    by = ["handler_id", "target_engine_id", "key"]
    columns = ["seq", "parent_seq", "timestamp", "epoch", "iteration", "target_engine", "after_text", "after_number"]
    for part in run.parts("state_changes", [*by, *columns], _SHARED):
        numbered = part.select(by).append_column("row", [np.arange(part.num_rows)])
        groups = numbered.group_by(by, use_threads=False).aggregate([("row", "list")])
        firsts = pc.list_flatten(pc.list_slice(groups["row_list"], 0, _FIRST_CHANGES))
        for key, rows in grouped(as_rows(part.take(firsts)), *by).items():
            found[key] = [*found.get(key, []), *rows][:_FIRST_CHANGES]
    return found


@view
def _enclosed(run: Evidence) -> list[tuple[Row, Row]]:
    """Each change with the handler's call that made it, with the call that ran that one's engine, and so on."""
    changes = (row for rows in _first_changes(run).values() for row in rows if row.after_text is not None)
    pending = [(change, change.parent_seq) for change in changes if change.parent_seq is not None]
    pairs: list[tuple[Row, Row]] = []
    while pending:
        calls = {call.seq: call for call in run.rows("handlers", _CALL, seq={seq for _, seq in pending})}
        found = [(change, calls[seq]) for change, seq in pending if seq in calls]
        pairs += found
        events = run.rows("events", [], pc.field("parent_seq").is_valid(), seq={call.parent_seq for _, call in found})
        parents = {event.seq: event.parent_seq for event in events}
        pending = [(change, parents[call.parent_seq]) for change, call in found if call.parent_seq in parents]
    return pairs


@view
def _accesses(run: Evidence, handler_id: int, access: str) -> set[tuple[int, str | None]]:
    """The engines and keys that a handler may touch in this way."""
    own = (row for row in run.accesses if row.handler_id == handler_id and row.access == access)
    return {(row.target_engine_id, row.key) for row in own}


def _is_kept_for_next_time(run: Evidence, reader: Row, change: Row) -> bool:
    """Such a value is read first on purpose: the best or the previous score, a timer's start, a total to reset."""
    place = (change.target_engine_id, change.key)
    sources = _accesses(run, change.handler_id, "read")
    if place in sources:
        return True
    shared_keys = {key or "" for _, key in sources & _accesses(run, reader.handler_id, "read")}
    if any(key.startswith("metrics.") for key in shared_keys):  # the reader compares it with the present value
        return True
    if change.key.startswith("metrics."):
        return False
    writers = [key for key in _first_changes(run) if key[1:] == place]
    changes = _first_changes(run)[change.handler_id, change.target_engine_id, change.key]
    return len(writers) > 1 or bool(shared_keys - {"epoch", "iteration"}) or _is_clock_or_counter(changes)


def _is_clock_or_counter(changes: list[Row]) -> bool:
    if any(change.after_number is None for change in changes):
        return False
    if all(change.after_number in (change.epoch, change.iteration) for change in changes):
        return True
    offsets = [change.after_number - change.timestamp / 1e9 for change in changes]
    rises = all(one.after_number < other.after_number for one, other in pairwise(changes))
    return rises and changes[0].after_number > _LEAST_CLOCK and max(offsets) - min(offsets) < 1


@view
def _early_reads(run: Evidence) -> list[EarlyRead]:
    enclosed = _enclosed(run)
    events = {writer.parent_seq for _, writer in enclosed}
    siblings = grouped(run.rows("handlers", _CALL, pc.field("status") != "skipped", parent_seq=events), "parent_seq")
    changed_in = {(call.seq, change.target_engine_id, change.key) for change, call in enclosed}
    found: dict[tuple[int, int, str], EarlyRead] = {}
    for change, writer in enclosed:
        engine = change.target_engine_id
        key = change.key
        for call in (call for call in siblings[writer.parent_seq] if call.seq < writer.seq):
            reads = _accesses(run, call.handler_id, "read")
            writes = _accesses(run, call.handler_id, "write")
            runs_engine = (engine, None) in _accesses(run, call.handler_id, "run")
            if runs_engine or (engine, key) in writes or (call.seq, engine, key) in changed_in:
                break  # those that follow it see a fresh value
            # One that sets metrics under computed keys reads them in the same way, and not all of them.
            takes_all = key.startswith("metrics.") and (engine, "metrics") in reads - writes
            if ((engine, key) in reads or takes_all) and not _is_kept_for_next_time(run, call, change):
                found.setdefault(
                    (call.handler_id, engine, key), EarlyRead(call, writer, change, (engine, key) in reads)
                )
    return list(found.values())


def _call_together(run: Evidence, read: EarlyRead) -> Row | None:
    """The reader's first call at an event where the writer ran too. A filtered reader may have none."""
    ran = {"event": read.reader.event, "engine_id": read.reader.engine_id, "status": "ran"}
    if read.reader.status != "filtered":
        return read.reader
    writers = run.arrays("handlers", ["parent_seq"], handler_id=read.writer.handler_id, **ran)
    return run.first("handlers", handler_id=read.reader.handler_id, parent_seq=writers.parent_seq.tolist(), **ran)


def _has_fresh_metrics(run: Evidence, read: EarlyRead) -> bool:
    """Whether other metrics of the engine had been set on another event. The reader may be after those."""
    reader = read.reader
    changes = (rows[0] for rows in _first_changes(run).values() if rows[0].key.startswith("metrics."))
    earlier = {
        row.key for row in changes if row.target_engine_id == read.change.target_engine_id and row.seq < reader.seq
    }
    here = {row.key for row, call in _enclosed(run) if (call.event, call.engine_id) == (reader.event, reader.engine_id)}
    return bool(earlier - here)


@rule("handler-order")
def key_is_read_before_it_is_set(run: Evidence) -> Iterator[Finding]:
    """On one event, a handler reads a metric or a number in the state before a later handler sets it. It is a warning
    for a handler that takes all the metrics, as a logger does. A value that is kept for next time is fine: one that
    depends on itself, a copy of something that the reader also reads, a time, a count, or one that several set."""
    for read in _early_reads(run):
        change = read.change
        is_result = change.key.startswith("metrics.") or change.after_number is not None
        if is_result and (read.by_name or not _has_fresh_metrics(run, read)) and (call := _call_together(run, read)):
            value = shorten(change.after_text, 60) if change.after_number is None else f"{change.after_number:.4g}"
            message = (
                f"On {call.event}, {call.handler} reads {change.target_engine}.state.{change.key} before "
                f"{read.writer.handler} ({short_location(str(read.writer.location))}) sets it to {value}, so it sees "
                "the value from the time before, or none."
            )
            names = {"key": change.key, "writer": read.writer.handler}
            yield Finding.of("error" if read.by_name else "warning", call.handler, message, at=call, evidence=names)
