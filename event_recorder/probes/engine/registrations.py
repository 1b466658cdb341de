"""The `registrations` and `accesses` tables: which handlers are attached, where, and what they may do."""

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType

from ignite.engine.engine import Engine
from ignite.engine.events import EventsList

from event_recorder.identity import ByIdentity, callable_name, handler_ids, is_a
from event_recorder.interrupts import tolerating
from event_recorder.introspect.ignite.handlers import (
    Entry,
    definition,
    does_the_same,
    filter_of,
    split_arguments,
    step_function,
    unprofiled,
    users_handler,
)
from event_recorder.introspect.ignite.roles import is_attached_by_framework, roles_of
from event_recorder.introspect.ignite.state_access import Access, infer
from event_recorder.introspect.python.definitions import construction_site
from event_recorder.introspect.python.frames import user_frames, user_location
from event_recorder.introspect.python.objects import attributes
from event_recorder.probes.engine.loop import Loop
from event_recorder.probes.engine.state_changes import Actor
from event_recorder.probes.engines import as_target
from event_recorder.probes.run import current_run
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Original, Patches
from event_recorder.runtime.rows import Once, write_row
from event_recorder.runtime.stream import Site
from event_recorder.schema import Row, event_name

_NEIGHBOURS = 64  # how far back to look for a duplicate


@dataclass(eq=False)
class Attachment:
    """One handler on one event of one engine. It holds neither of them strongly."""

    function: Callable[[], object]
    site: Site
    actor: Actor
    row: Row
    registration: Once = field(default_factory=lambda: Once("registrations"))
    accesses: Once = field(default_factory=lambda: Once("accesses"))
    #: The engines whose state it may write.
    targets: list[weakref.ref[Engine]] = field(default_factory=list)


#: For each engine, by the id of the keyword dict that Ignite makes for each registration.
_attachments: ByIdentity[dict[int, Attachment]] = ByIdentity()


def install(patches: Patches) -> None:
    patches.wrap(Engine, "add_event_handler", _add_event_handler)
    patches.wrap(Engine, "remove_event_handler", _remove_event_handler)


def _add_event_handler(original: Original, engine: Engine, /, *args: object, **kwargs: object) -> object:
    __tracebackhide__ = True
    handle = original(engine, *args, **kwargs)
    event = args[0]
    if not is_a(event, EventsList):  # for which Ignite has called this once for each event
        _note_attached(engine, event, engine._event_handlers[event][-1])
    return handle


def _remove_event_handler(original: Original, engine: Engine, handler: object, event_name: object) -> None:
    __tracebackhide__ = True
    before = list(engine._event_handlers.get(event_name, ()))
    original(engine, handler, event_name)
    kept = {id(entry[2]) for entry in engine._event_handlers[event_name]}
    _note_removed(engine, event_name, [entry for entry in before if id(entry[2]) not in kept])
    run = current_run()
    for loop in run.outwards() if run else ():
        if isinstance(loop, Loop):
            loop.calls.clear()  # or the handler would live until the run ends


def _attachment_of(engine: Engine, event: object, entry: Entry, location: str | None = None) -> Attachment:
    """`location` is known only to those who see it being attached; otherwise the handler's definition stands in."""
    attachments = _attachments.setdefault(engine, dict)
    function, _, keywords = entry
    known = attachments.get(id(keywords))
    if known is not None and known.function() is unprofiled(function):
        return known
    handler = users_handler(function)
    actor = Actor({"handler": callable_name(handler), "handler_id": handler_ids(handler)})
    for argument in entry[1]:
        if any("attach" in vars(kind) for kind in type(argument).__mro__):  # a logger passes itself to its handlers
            handler_ids.assign(handler, argument)
    if type(handler) is partial and type(handler.func) is FunctionType:
        handler_ids.assign(handler, handler.func)
    labels = {"event": event_name(event), **actor.labels, "location": location or definition(handler)}
    row = {**labels, "settings": _settings(handler), "roles": roles_of(handler), **filter_of(function)}
    row["duplicate_of"] = _duplicate_of(entry, engine._event_handlers.get(event, []))
    reference = weakref.ref(unprofiled(function)) if type(function).__weakrefoffset__ else lambda: None
    attachments[id(keywords)] = known = Attachment(reference, Site("handlers", labels), actor, row)
    return known


def _duplicate_of(entry: Entry, entries: Sequence[Entry]) -> int | None:
    position = next((index for index, other in enumerate(entries) if other is entry), 0)
    handler = users_handler(entry[0])
    for function, args, keywords in entries[max(0, position - _NEIGHBOURS) : position]:
        if does_the_same(handler, users_handler(function)) and does_the_same(entry[1:], (args, keywords)):
            return handler_ids(users_handler(function))
    return None


def _settings(handler: object) -> str | None:
    if all(kind.__name__ != "EarlyStopping" for kind in type(handler).__mro__):
        return None
    values = {name: attributes(handler).get(name) for name in ("patience", "threshold", "min_delta", "mode")}
    return json.dumps({name: value for name, value in values.items() if type(value) in (int, float, str)})


@contained
def _note_attached(engine: Engine, event: object, entry: Entry) -> None:
    by_framework = is_attached_by_framework(engine)
    made_at = _made_at(entry) if by_framework else None
    attachment = _attachment_of(engine, event, entry, made_at or user_location())
    attachment.row["by_framework"] = by_framework
    _write_when_possible(engine, attachment, removal=None)


def _made_at(entry: Entry) -> str | None:
    """MONAI attaches all of a workflow's handlers in its constructor, so the line that attached one tells nothing."""
    owner = users_handler(entry[0])
    if type(owner) is MethodType:
        owner = owner.__self__
    return construction_site(type(owner).__name__, "", [frame.f_code.co_filename for frame in user_frames()])


@contained
def _note_removed(engine: Engine, event: object, entries: Sequence[Entry]) -> None:
    for entry in entries:
        removal = {"action": "removed", "location": user_location()}
        _write_when_possible(engine, _attachment_of(engine, event, entry), removal)
        del _attachments.setdefault(engine, dict)[id(entry[2])]


def _write_when_possible(engine: Engine, attachment: Attachment, removal: Row | None) -> None:
    reference = weakref.ref(engine)

    def write() -> None:
        if (engine := reference()) is not None:
            row = {**attachment.row, **as_target(engine, afresh=True)}
            attachment.registration.write({"action": "attached", **row})
            if removal is not None:
                write_row("registrations", row | removal)

    active.when_writing(write)


def introduce(engine: Engine, event: object, entry: Entry) -> Attachment:
    """Make sure that every recording knows of this handler, even if it was attached before they began."""
    attachment = _attachment_of(engine, event, entry)
    if attachment.registration.due_to():
        attachment.registration.write({"action": "attached", **attachment.row, **as_target(engine)})
    if attachment.accesses.due_to():
        found = _accesses_of(engine, event, entry)
        written = [access.engine for access in found if access.kind == "write"]
        attachment.targets = [weakref.ref(target) for target in written if target is not None]
        note_accesses(attachment.actor, found, attachment.accesses)
    return attachment


def _accesses_of(engine: Engine, event: object, entry: Entry) -> list[Access]:
    function, args, keywords = entry
    with tolerating(RuntimeError):  # it was given an engine that is gone
        first, others = split_arguments(engine, args)
        exception = (None,) if event_name(event) == "EXCEPTION_RAISED" else ()
        return infer(users_handler(function), (*first, *exception, *others), keywords)
    return []


def note_accesses(actor: Actor, found: list[Access], rows: Once) -> None:
    actor.rebinds = frozenset(access.key for access in found if access.kind == "write" and access.key)
    actor.may_write = any(access.kind in ("write", "run") for access in found)
    rows.write(*(_access_row(actor, access) for access in found))


def _access_row(actor: Actor, access: Access) -> Row:
    target = {} if access.engine is None else as_target(access.engine)
    return {**actor.labels, "access": access.kind, **target, "key": access.key, "location": access.location}


def survey(engine: Engine) -> Iterator[tuple[object, object, str | None, list[Access]]]:
    """The event, callable, filter and accesses of the step (whose event is None) and of each handler."""
    step = step_function(engine)
    yield None, step, None, infer(step, (engine,), {})
    for event, entries in engine._event_handlers.items():
        for entry in entries:
            yield event, users_handler(entry[0]), filter_of(entry[0]).get("filter"), _accesses_of(engine, event, entry)
