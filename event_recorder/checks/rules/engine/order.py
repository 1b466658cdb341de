"""Handlers that read a value just before another one sets it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Evidence, view
from event_recorder.checks.findings import Finding, Severity
from event_recorder.checks.registry import rule
from event_recorder.schema import ENGINE_KEYS, Channel
from event_recorder.text import short_location, shorten
from event_recorder.views.tables import Row, as_rows, grouped

_CALL = ["event", "handler", "handler_id", "location", "status"]
_SHARED = ~pc.field("key").isin(sorted(ENGINE_KEYS)) & ~pc.match_substring_regex(pc.field("key"), r"^(lr\.|should_)")
_FIRST_CHANGES = 4
_EFFECTS = ["early-stopping-misfire", "wrong-checkpoint-kept", "wrong-state-read"]
_HINT = "Attach the reader after the writer, or to the COMPLETED event of the engine that computes the value."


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
    if len(changes) == 1:
        return bool(changes[0].after_number > 100)  # there is no telling, and a metric is seldom so large
    offsets = [change.after_number - change.timestamp / 1e9 for change in changes]
    rises = all(one.after_number < other.after_number for one, other in pairwise(changes))
    return rises and changes[0].after_number > 10 and max(offsets) - min(offsets) < 1


@view
def _early_reads(run: Evidence) -> list[EarlyRead]:
    enclosed = _enclosed(run)
    events = {writer.parent_seq for _, writer in enclosed}
    siblings = grouped(run.rows("handlers", _CALL, pc.field("status") != "skipped", parent_seq=events), "parent_seq")
    changed_in = {(call.seq, change.target_engine_id, change.key) for change, call in enclosed}
    found: dict[tuple[int, int, str], EarlyRead] = {}
    for change, writer in enclosed:
        engine, key = change.target_engine_id, change.key
        for call in (call for call in siblings[writer.parent_seq] if call.seq < writer.seq):
            reads, writes = _accesses(run, call.handler_id, "read"), _accesses(run, call.handler_id, "write")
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


def _first_call_together(run: Evidence, read: EarlyRead) -> Row | None:
    """A filtered reader may never run at an event where the writer does."""
    if read.reader.status != "filtered":
        return read.reader
    ran = {"event": read.reader.event, "engine_id": read.reader.engine_id, "status": "ran"}
    readers = run.arrays("handlers", ["seq", "parent_seq"], handler_id=read.reader.handler_id, **ran)
    writers = run.arrays("handlers", ["parent_seq"], handler_id=read.writer.handler_id, **ran)
    together = readers.seq[np.isin(readers.parent_seq, writers.parent_seq)]
    return run.row_at("handlers", together[0]) if len(together) else None


def _finding(run: Evidence, read: EarlyRead, severity: Severity) -> Iterator[Finding]:
    reader, writer, change = read.reader, read.writer, read.change
    value = shorten(change.after_text, 60) if change.after_number is None else f"{change.after_number:.4g}"
    if call := _first_call_together(run, read):
        yield Finding.of(
            severity,
            reader.handler,
            f"On {reader.event}, {reader.handler} reads {change.target_engine}.state.{change.key} before "
            f"{writer.handler} ({short_location(str(writer.location))}) sets it to {value}, so it sees the value from "
            "the time before, or none.",
            at=call,
            location=reader.location,
            evidence={"key": change.key, "writer": writer.handler},
        )


@rule("handler-order", needs=Channel.STATE, explains=_EFFECTS, hint=_HINT)
def key_is_read_before_it_is_set(run: Evidence) -> Iterator[Finding]:
    """On one event, a handler reads a key of the state before a later handler sets it. A value that is kept for next
    time is fine: one that depends on itself, a copy of something that the reader also reads, a time, a count, or one
    that several handlers set. It is a note for a value that is neither a metric nor a number."""
    for read in _early_reads(run):
        if read.by_name:
            is_result = read.change.key.startswith("metrics.") or read.change.after_number is not None
            yield from _finding(run, read, "error" if is_result else "note")


@rule("handler-order", needs=Channel.STATE, explains=_EFFECTS, hint=_HINT)
def all_metrics_are_read_before_they_are_set(run: Evidence) -> Iterator[Finding]:
    """The same for a handler that takes all the metrics, as a logger does. It is a note if some others were up to date,
    which may be the ones that it is after."""
    for read in _early_reads(run):
        if not read.by_name:
            reader, engine = read.reader, read.change.target_engine_id
            earlier = {
                key
                for (_, target, key), rows in _first_changes(run).items()
                if target == engine and key.startswith("metrics.") and rows[0].seq < reader.seq
            }
            on_this_event = {
                change.key
                for change, call in _enclosed(run)
                if (call.event, call.engine_id) == (reader.event, reader.engine_id)
            }
            yield from _finding(run, read, "note" if earlier - on_this_event else "warning")
