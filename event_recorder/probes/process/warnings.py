"""The `warnings` table. Filters, and the way in which a warning is shown, stay as they are."""

import sys
import warnings
from collections import Counter
from functools import partial
from types import CodeType

from event_recorder.errors import RecordingWarning
from event_recorder.introspect.python.frames import in_package, is_machinery, is_ours, location_text, user_location
from event_recorder.introspect.python.source import fixed_wording
from event_recorder.masking import mask_text
from event_recorder.probes.run import current_run
from event_recorder.runtime.active import active
from event_recorder.runtime.patching import Patches
from event_recorder.runtime.rows import Once
from event_recorder.text import shorten

_MOST_WARNINGS, _MOST_TEXTS_OF_LINE, _LONGEST_TEXT = 256, 3, 2_000

_seen: dict[tuple[str, str, str], Once] = {}
_texts_of_line: Counter[str] = Counter()


def install(patches: Patches) -> None:
    patches.on_undo(_seen.clear)
    patches.on_undo(_texts_of_line.clear)
    # `showwarning` belongs to the user: logging, IPython and pytest replace it or what it calls. This calls it.
    patches.before(warnings, "_showwarnmsg", _note)


def _text_of(message: Warning | str) -> str:
    """Without calling the `__str__` of a user's class."""
    parts = BaseException.args.__get__(message) if isinstance(message, BaseException) else (message,)  # type: ignore[attr-defined]
    return " ".join(part for part in parts if type(part) is str)


def _code_that_has_data() -> CodeType | None:
    """The code that is calling `warn` within a fetch or a step, and may be quoting a sample.

    torch's and Ignite's warnings speak of shapes and settings, and so do those of compiled code.
    """
    run = current_run()
    if run is None or not any(each.doing for each in run.outwards()):
        return None
    frame = sys._getframe()
    while frame.f_back and (is_ours(frame.f_code.co_filename) or in_package(frame.f_code.co_filename, "torch._dynamo")):
        frame = frame.f_back
    code = frame.f_code
    if in_package(code.co_filename, "torch") or is_machinery(code.co_filename):
        return None
    is_imported = any(frame.f_globals.get(name) is warnings.warn for name in code.co_names)
    return code if is_imported or any("warn" in name for name in (*code.co_names, *code.co_freevars)) else None


def _note(warning: warnings.WarningMessage) -> None:
    if warning.category is RecordingWarning:
        return
    location = location_text(warning.filename, warning.lineno)
    category, text = warning.category.__name__, _text_of(warning.message)
    if (code := _code_that_has_data()) is not None:
        text = fixed_wording(text, code)
    text = shorten(text, _LONGEST_TEXT)
    key = (category, text, location)
    if key not in _seen:
        if len(_seen) >= _MOST_WARNINGS or _texts_of_line[location] >= _MOST_TEXTS_OF_LINE:
            return
        _texts_of_line[location] += 1
        _seen[key] = Once("warnings")
    elif not _seen[key].due_to():
        return
    row = {"category": category, "message": mask_text(text), "location": location, "user_location": user_location()}
    active.when_writing(partial(_seen[key].write, row))
