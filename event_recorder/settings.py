"""What to record and where, from the environment or from the arguments of `record`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from event_recorder.errors import SettingError, warn
from event_recorder.schema import Channel, channel_names
from event_recorder.selection import Handlers, Ranges

DEFAULT_DIRECTORY = "ignite_debug"
SMALLEST_MAX_SIZE = 1_000_000
MAX_TAGS, MAX_TAG_LENGTH = 100, 500

#: `event-recorder run` sets this variable to a random word, by which it finds the runs of its own program.
STARTED_BY = "IGNITE_DEV_DEBUG_STARTED_BY"
#: `event-recorder replay` sets this one to the file that holds its plan.
REPLAY = "IGNITE_DEV_DEBUG_REPLAY"

TagValue = str | int | float | bool

_LEVEL_1 = Channel.EVENTS | Channel.DATA | Channel.OUTPUT
_LEVELS = {"1": _LEVEL_1, "2": _LEVEL_1 | Channel.STATE | Channel.OPTIM, "3": Channel.ALL}


@dataclass(frozen=True)
class Printing:
    trace: bool = False
    fold: bool = True
    progress_every: int | None = None


@dataclass(frozen=True)
class Every:
    #: Tensor statistics are taken on the first and every nth iteration.
    number: int = 1
    #: The schedule leaves steps plain where detail is dear.
    is_automatic: bool = False
    #: The stride that it must use, whatever the cost.
    stride: int | None = None


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    directory: Path | None = None
    run: str | None = None
    tags: Mapping[str, TagValue] = field(default_factory=dict, hash=False)
    level: Channel = Channel.ALL & ~Channel.UPDATES
    every: Every = Every(is_automatic=True)
    inspect: Ranges | None = None
    max_size: int | None = None
    printing: Printing | None = None
    print_only: Handlers | None = None
    print_state: tuple[str, ...] = ()
    save: Ranges | str | None = None
    anomaly: Ranges | None = None
    profile: Ranges | None = None
    fake_data: bool = False
    dump_before: Handlers | None = None
    dump_after: Handlers | None = None
    skip: Handlers | None = None
    stop_after: Handlers | None = None
    stacktrace: bool = False
    strict: bool = False
    started_by: str | None = None
    replay: Path | None = None

    @property
    def folder_of_runs(self) -> Path:
        try:
            return self.directory or parse_directory(DEFAULT_DIRECTORY)
        except SettingError:  # the working directory is gone, as whoever uses the folder will find
            return Path(DEFAULT_DIRECTORY)

    def describe(self) -> dict[str, Any]:
        """The settings that a reader needs to know of, as JSON values."""
        chosen = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        texts = {name: str(value) for name, value in chosen.items() if isinstance(value, Ranges | Handlers)}
        if type(self.save) is str:
            texts["save"] = self.save
        plain = {"every": self.every.number, "max_size": self.max_size, "fake_data": self.fake_data}
        launcher = {"started_by": self.started_by} if self.started_by else {}
        return {"channels": list(channel_names(self.level)), **plain, **texts, **launcher}


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in ("", "0", "false", "no", "off"):
        return False
    raise SettingError(f"{text!r} is not one of 1, true, yes, on, 0, false, no, off")


def parse_level(level: str | int | Channel) -> Channel:
    if isinstance(level, Channel):
        return level | Channel.EVENTS
    channels = Channel.EVENTS
    for word in str(level).upper().replace(",", " ").split() or [""]:
        chosen = _LEVELS.get(word) or Channel.__members__.get(word)
        if chosen is None:
            accepted = ", ".join(channel_names(Channel.ALL))
            raise SettingError(f"{level!r} is not 1, 2, 3, all or channels such as data,grads (from {accepted})")
        channels |= chosen
    return channels


def parse_every(text: str | int) -> Every:
    word = str(text).lower().replace(" ", "")
    if match := re.fullmatch(r"auto(?::(8|16|32|64|128|256))?", word):
        return Every(is_automatic=True, stride=int(match[1]) if match[1] else None)
    if not re.fullmatch(r"\s*0*[1-9]\d{0,17}\s*", str(text)):
        raise SettingError(f"{text!r} is not auto or a whole number above 0, such as 10")
    return Every(int(text))


def parse_directory(text: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(text.strip() if isinstance(text, str) else text))
    try:
        return path.absolute()
    except FileNotFoundError:
        raise SettingError(f"cannot find {path}: the working directory has been deleted") from None


def parse_run(text: str) -> str:
    name = text.strip()
    if name in (".", "..") or not re.fullmatch(r"[^/\\]{1,200}", name) or not name.isprintable():
        raise SettingError(f"{text!r} is not a plain folder name, such as baseline-1")
    return name


def parse_tags(tags: str | Mapping[str, object] | Iterable[str]) -> dict[str, TagValue]:
    """Tags from a mapping, from text such as `lr=0.1, baseline`, or from a list of such. A bare name's value is ""."""
    if isinstance(tags, Mapping):
        pairs = list(tags.items())
    elif isinstance(tags, Iterable):
        entries = _split_outside_brackets(tags) if isinstance(tags, str) else [str(entry) for entry in tags]
        parts = [entry.partition("=") for entry in entries if entry.strip()]
        pairs = [(name, value.strip()) for name, _, value in parts]
    else:
        raise SettingError(f"{tags!r} is not a mapping, a list or text such as lr=0.1,baseline")
    if len(pairs) > MAX_TAGS:
        raise SettingError(f"{len(pairs)} tags are more than the {MAX_TAGS} that a run may have")
    return {_tag_name(name): _tag_value(name, value) for name, value in pairs}


def _split_outside_brackets(text: str) -> list[str]:
    """Split at commas, but keep `betas=(0.9,0.99)` whole."""
    entries, start, depth = [], 0, 0
    for position, character in enumerate(text):
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth = max(depth - 1, 0)
        elif character == "," and depth == 0:
            entries.append(text[start:position])
            start = position + 1
    return [*entries, text[start:]]


def _tag_name(given: object) -> str:
    name = str(given).strip()
    if not re.fullmatch(r"\w[\w ./:+-]{0,99}", name):
        raise SettingError(f"{name[:100]!r} is not a tag's name, as in lr=0.1,baseline")
    return name


def _tag_value(name: object, value: object) -> TagValue:
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):  # JSON has no NaN
        return float(value)
    text = str(value)
    if len(text) > MAX_TAG_LENGTH:
        raise SettingError(f"the tag {name} is longer than {MAX_TAG_LENGTH} characters")
    return text


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is not None:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
        if size >= SMALLEST_MAX_SIZE:
            return size
    raise SettingError(f"{text!r} is not a size of at least 1MB, such as 500MB or 2GB")


def _parse_printing(text: str) -> Printing:
    trace, fold, every = False, True, None
    for word in text.lower().replace(" ", "").split(","):
        if word in ("trace", "trace:all"):
            trace, fold = True, word == "trace"
        elif match := re.fullmatch(r"progress(?::([1-9]\d{0,17}))?", word):
            every = int(match[1] or 10)
        else:
            raise SettingError(f"{text!r} is not trace, trace:all, progress or progress:20")
    return Printing(trace, fold, every)


def _parse_save(text: str) -> Ranges | str:
    word = text.strip().lower().replace("-", "")
    if word in ("incidents", "incident"):
        return "incidents"
    if word in ("nonfinite", "error"):
        return word
    try:
        return Ranges.parse(text)
    except SettingError as error:
        raise SettingError(f"{error}, nor the word incidents, nonfinite or error") from None


#: Each variable, the field of `Settings` that it sets, and its parser.
VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "IGNITE_DEV_DEBUG": ("enabled", parse_switch),
    "IGNITE_DEV_DEBUG_DIR": ("directory", parse_directory),
    "IGNITE_DEV_DEBUG_RUN": ("run", parse_run),
    "IGNITE_DEV_DEBUG_TAGS": ("tags", parse_tags),
    "IGNITE_DEV_DEBUG_LEVEL": ("level", parse_level),
    "IGNITE_DEV_DEBUG_EVERY": ("every", parse_every),
    "IGNITE_DEV_DEBUG_INSPECT": ("inspect", Ranges.parse),
    "IGNITE_DEV_DEBUG_MAX_SIZE": ("max_size", _parse_size),
    "IGNITE_DEV_DEBUG_PRINT": ("printing", _parse_printing),
    "IGNITE_DEV_DEBUG_PRINT_ONLY": ("print_only", Handlers.parse),
    "IGNITE_DEV_DEBUG_PRINT_STATE": ("print_state", lambda text: tuple(text.replace(",", " ").split())),
    "IGNITE_DEV_DEBUG_SAVE": ("save", _parse_save),
    "IGNITE_DEV_DEBUG_ANOMALY": ("anomaly", Ranges.parse),
    "IGNITE_DEV_DEBUG_PROFILE": ("profile", Ranges.parse),
    "IGNITE_DEV_DEBUG_FAKE_DATA": ("fake_data", parse_switch),
    "IGNITE_DEV_DEBUG_DUMP_BEFORE": ("dump_before", Handlers.parse),
    "IGNITE_DEV_DEBUG_DUMP_AFTER": ("dump_after", Handlers.parse),
    "IGNITE_DEV_DEBUG_SKIP": ("skip", Handlers.parse),
    "IGNITE_DEV_DEBUG_STOP_AFTER": ("stop_after", Handlers.parse),
    "IGNITE_DEV_DEBUG_STACKTRACE": ("stacktrace", parse_switch),
    "IGNITE_DEV_DEBUG_STRICT": ("strict", parse_switch),
}


def from_variables(variables: Mapping[str, str]) -> Settings:
    """Parse the variables. A bad value gives a warning and leaves the default in place."""
    values = {}
    for variable, (setting, parse) in VARIABLES.items():
        if text := variables.get(variable, "").strip():
            try:
                values[setting] = parse(text)
            except SettingError as error:
                warn(f"{variable}: {error}; using the default")
    replay = Path(variables[REPLAY]) if REPLAY in variables else None
    return Settings(**values, started_by=variables.get(STARTED_BY), replay=replay)


@cache
def environment() -> Settings:
    return from_variables(os.environ)
