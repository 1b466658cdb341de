"""Acting on chosen handlers: dumping the state around them, skipping them, stopping after them."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from event_recorder.errors import warn
from event_recorder.introspect.python.values import children, state_summary
from event_recorder.masking import is_secret, mask_text
from event_recorder.probes.hooks import Observer
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.session import Session
from event_recorder.selection import HandlerPattern
from event_recorder.text import file_name, nearest

MAX_DUMPS = 1000
_OPTIONS = ("dump_before", "dump_after", "skip", "stop_after")


class Interventions(Observer):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._matched: set[tuple[str, HandlerPattern]] = set()
        self._names: set[str] = set()
        self._dumps = 0
        #: The ids of the runs that are to stop when their event is over.
        self._stopping: set[int] = set()

    def _chosen(self, option: str, run: Run, handler: str, event: str) -> bool:
        selection = getattr(self._session.settings, option)
        patterns = selection.matching(run.name, handler, event, run.root.iteration) if selection else []
        self._matched.update((option, pattern) for pattern in patterns)
        return bool(patterns)

    def skips(self, run: Run, handler: str, event: str) -> bool:
        self._names.add(handler)
        return self._chosen("skip", run, handler, event)

    @contextmanager
    def around_handler(self, run: Run, handler: str, event: str) -> Iterator[None]:
        if self._chosen("dump_before", run, handler, event):
            self._dump(run, handler, event, "before")
        try:
            yield
        finally:
            if self._chosen("dump_after", run, handler, event):
                self._dump(run, handler, event, "after")
        if self._chosen("stop_after", run, handler, event):
            self._stopping.add(id(run))

    def after_event(self, run: Run, event: str) -> None:
        """Stopping waits until now, or the request would be put down to the handler."""
        if id(run) in self._stopping:
            self._stopping.remove(id(run))
            for each in run.outwards():
                each.engine.terminate()

    @contained
    def _dump(self, run: Run, handler: str, event: str, moment: str) -> None:
        self._dumps += 1
        if self._dumps == MAX_DUMPS + 1:
            warn(f"no more than {MAX_DUMPS:,} dumps are written; choose fewer, for example with {handler}#1-5")
        if self._dumps > MAX_DUMPS:
            return
        place = {"engine": run.name, "event": event, "epoch": run.epoch, "iteration": run.iteration}
        state = {key: _readable(key, value) for key, value in vars(run.engine.state).items()}
        dump = {
            "handler": handler,
            "when": moment,
            **place,
            "state": state,
            "should_terminate": run.engine.should_terminate,
        }
        path = self._session.folder_for("dumps") / f"{self._dumps:06d}_{file_name(handler)}_{moment}.json"
        path.write_text(json.dumps(dump, indent=2, default=str) + "\n")

    def close(self) -> None:
        for option in _OPTIONS:
            selection = getattr(self._session.settings, option)
            for pattern in selection.patterns if selection else ():
                if (option, pattern) not in self._matched:
                    hint = nearest(pattern.name, self._names)
                    if pattern.name in self._names or pattern.name == "*":
                        hint = "It did not run on that engine, event or iteration."
                    warn(f"IGNITE_DEV_DEBUG_{option.upper()}: {pattern.text!r} matched no handler. {hint}")


def _readable(key: str, value: Any, depth: int = 2) -> Any:
    """Numbers and small dicts stay as they are in JSON; anything else is summarised."""
    if not is_secret(key):
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is str and depth == 2 and key not in ("batch", "output"):
            return mask_text(value[:200])
        if isinstance(value, dict) and depth and key not in ("batch", "output"):
            return {name: _readable(name, item, depth - 1) for name, item in children(value) or ()}
    return state_summary(key, value)
