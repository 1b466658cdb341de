"""A flight recorder for PyTorch-Ignite.

PYTEST_DONT_REWRITE: under IGNITE_DEV_DEBUG this is imported at start-up, before pytest could rewrite it.
"""

import os
from importlib import import_module

from event_recorder.version import __version__

TYPE_CHECKING = False  # `typing` would be a third of the import's time
if TYPE_CHECKING:
    from event_recorder.api.debug import debug, install
    from event_recorder.api.graph import graph
    from event_recorder.api.record import get_recorder, record
    from event_recorder.errors import RecorderError, RecordingError, RecordingWarning, SettingError
    from event_recorder.live.tracebacks import set_stacktrace
    from event_recorder.recorder import EventRecorder, enabled_only
    from event_recorder.recording import Recording, load, load_all
    from event_recorder.schema import Channel

__all__ = [
    "Channel",
    "EventRecorder",
    "RecorderError",
    "Recording",
    "RecordingError",
    "RecordingWarning",
    "SettingError",
    "__version__",
    "debug",
    "enabled_only",
    "get_recorder",
    "graph",
    "install",
    "load",
    "load_all",
    "record",
    "set_stacktrace",
]

# Names are imported on first use, so that importing the package loads neither torch, pandas nor pyarrow.
_HOMES = {
    "api.record": ("get_recorder", "record"),
    "api.debug": ("debug", "install"),
    "errors": ("RecorderError", "RecordingError", "RecordingWarning", "SettingError"),
    "api.graph": ("graph",),
    "live.tracebacks": ("set_stacktrace",),
    "recorder": ("EventRecorder", "enabled_only"),
    "recording": ("Recording", "load", "load_all"),
    "schema": ("Channel",),
}
_NEED_IGNITE = ("api.record", "api.debug", "live.tracebacks")


def __getattr__(name: str) -> object:
    if name in ("analysis", "testing"):
        return import_module(f"{__name__}.{name}")
    if name.startswith("DEBUG_") and name[6:] in (flags := import_module(f"{__name__}.schema").Channel.__members__):
        return flags[name[6:]]
    for home, names in _HOMES.items():
        if name in names:
            if home in _NEED_IGNITE:
                import_module("ignite")  # first, as that may call `_start`, which must not find these half imported
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "analysis", "testing"]


def _start() -> None:
    from event_recorder import settings
    from event_recorder.api import activation
    from event_recorder.api.debug import install

    if settings.environment().enabled:
        activation.start_from_environment()
        install()


if os.environ.get("IGNITE_DEV_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off"):
    from event_recorder.runtime.import_watch import ImportWatch

    ImportWatch("ignite", _start)
