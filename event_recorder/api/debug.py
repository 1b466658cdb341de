"""`engine.debug`: record and print chosen channels for one engine."""

import weakref
from collections.abc import Callable
from functools import partial

from ignite.engine import Engine

from event_recorder.api import activation
from event_recorder.identity import engine_ids
from event_recorder.live.printer import Printer, log_line
from event_recorder.runtime.active import Debugged, active
from event_recorder.runtime.session import Session
from event_recorder.runtime.stream import stream
from event_recorder.schema import Channel
from event_recorder.settings import Settings, environment, parse_level
from event_recorder.trace import Renderer


def debug(
    engine: Engine, level: Channel | int | str | None = Channel.ALL & ~Channel.UPDATES, *, fold: bool = False
) -> None:
    """Record the channels in `level` for this engine, and print them through its logger. `level=0` stops it.

    `level` is `DEBUG_*` flags, or anything that `IGNITE_DEV_DEBUG_LEVEL` takes. The rows go to the active recordings,
    or to a new one in the default folder. With `fold`, iterations that repeat the one before are left out.
    """
    if not hasattr(engine, "add_event_handler"):
        raise TypeError(f"debug() needs an Ignite engine, not {type(engine).__name__}")
    engine_id = engine_ids(engine)
    with stream.lock:
        earlier = active.debugged.get(engine_id)
        if earlier is not None and isinstance(earlier.printer, Printer):
            earlier.printer.renderer.flush()
        if not level or str(level).strip() == "0":
            _stop(engine_id)
            return
        asked = level if isinstance(level, Channel) else parse_level(level)
        channels = asked | Channel.EVENTS
        renderer = Renderer(partial(_log, weakref.ref(engine)), fold=fold, events=Channel.EVENTS in asked)
        if not active.sessions:
            settings = Settings(directory=environment().directory, run=environment().run, level=Channel.EVENTS)
            activation.begin(Session(settings, whole_launch=True, only_debugged=True))
        for session in active.sessions:
            if session.only_debugged:
                session.widen(channels)
        active.debug(engine_id, Debugged(channels, Printer(renderer, channels, engine_id=engine_id)))


def _stop(engine_id: int) -> None:
    active.debug(engine_id, None)
    for session in active.sessions.copy():
        if session.only_debugged and not active.debugged:
            active.end(session)


def _log(reference: Callable[[], Engine | None], line: str) -> None:
    if (engine := reference()) is not None:
        log_line(engine.logger, line)


def install() -> None:
    """Give `Engine` its `debug` method and the `DEBUG_*` flags. Nothing is recorded until `debug` is called."""
    Engine.debug = debug  # type: ignore[attr-defined]
    for name, flag in {**Channel.__members__, "NONE": Channel(0)}.items():
        setattr(Engine, f"DEBUG_{name}", flag)
