"""Beginning a recording: its probes, and the debugging aids that its settings ask for."""

import ignite

from event_recorder import probes
from event_recorder.errors import warn, write_line
from event_recorder.interrupts import raise_if_interruption
from event_recorder.live import tracebacks
from event_recorder.live.printer import Printer
from event_recorder.runtime import faults
from event_recorder.runtime.active import active
from event_recorder.runtime.faults import contained
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.session import Session
from event_recorder.settings import environment
from event_recorder.trace import Renderer


def begin(session: Session) -> None:
    active.begin(session)
    _add_aids(session)


@contained
def _add_aids(session: Session) -> None:
    from event_recorder.live.aids import observers_for  # as the probes, they may not import with this Ignite

    assert active.patches is not None
    session.observers = observers_for(session, active.patches)
    session.finalizers += [observer.close for observer in session.observers]


def start_from_environment() -> None:
    """Begin the recording that `IGNITE_DEV_DEBUG` asks for, once."""
    settings = environment()
    if not settings.enabled or active.from_environment is not None:
        return
    faults.strict = faults.strict or settings.strict
    session = active.from_environment = Session(settings, whole_launch=True)
    if settings.printing is not None and settings.printing.trace:
        renderer = Renderer(
            write_line, fold=settings.printing.fold, only=settings.print_only, inspected=settings.inspect
        )
        session.printer = Printer(renderer, settings.level, settings.every.number)
    begin(session)


def _install(patches: Patches) -> None:
    try:
        probes.install(patches)
    except Exception as error:
        patches.undo()
        raise_if_interruption(error)
        if faults.strict:
            raise
        warn(f"cannot record with this version of Ignite {ignite.__version__} or torch: {error!r}")
        return
    tracebacks.set_recording(not environment().stacktrace)
    patches.on_undo(tracebacks.set_recording, False)


active.install_probes = contained(_install)
