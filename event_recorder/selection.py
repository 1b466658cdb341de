"""Choosing iterations (`1,50-52`) and handlers (`trainer:log_*@EPOCH_COMPLETED#1-20`)."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from event_recorder.errors import SettingError


@dataclass(frozen=True)
class Ranges:
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        spans = []
        for part in text.split(","):
            match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
            if match is None or int(match[1]) > int(match[2] or match[1]):
                raise SettingError(f"{text!r} is not a list of iterations, such as 1,50-52")
            spans.append((int(match[1]), int(match[2] or match[1])))
        return cls(tuple(spans))

    def __contains__(self, iteration: int | None) -> bool:
        return iteration is not None and any(first <= iteration <= last for first, last in self.spans)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self.spans)


_PATTERN = re.compile(r"(?:(?P<engine>[^:@#]+):)?(?P<name>[^:@#]+)(?:@(?P<event>[^@#]+))?(?:#(?P<ranges>.+))?")


@dataclass(frozen=True)
class HandlerPattern:
    text: str
    engine: str
    name: str
    event: str | None
    iterations: Ranges | None

    @classmethod
    def parse(cls, text: str) -> "HandlerPattern":
        match = _PATTERN.fullmatch(text.strip())
        refusal = SettingError(f"{text!r} is not a choice of handlers, such as trainer:log_*@EPOCH_COMPLETED#1-20")
        if match is None or not match["name"].strip():
            raise refusal
        try:
            iterations = Ranges.parse(match["ranges"]) if match["ranges"] else None
        except SettingError:
            raise refusal from None
        name = match["name"].strip()
        return cls(
            text=text.strip(),
            engine=(match["engine"] or "*").strip(),
            name="*" if name.upper() == "ALL" else name,
            event=match["event"] and match["event"].strip().upper().removeprefix("EVENTS."),
            iterations=iterations,
        )

    def matches(self, engine: str | None, handler: str, event: str, iteration: int | None) -> bool:
        return (
            (handler == self.name or fnmatchcase(handler, self.name))
            and fnmatchcase(engine or "", self.engine)
            and self.event in (None, event.upper())
            and (self.iterations is None or iteration in self.iterations)
        )


@dataclass(frozen=True)
class Handlers:
    patterns: tuple[HandlerPattern, ...]

    @classmethod
    def parse(cls, text: str) -> "Handlers":
        parts = [part for part in text.split(";") if part.strip()] or [text]
        return cls(tuple(HandlerPattern.parse(part) for part in parts))

    def matching(self, engine: str | None, handler: str, event: str, iteration: int | None) -> list[HandlerPattern]:
        return [pattern for pattern in self.patterns if pattern.matches(engine, handler, event, iteration)]

    def __str__(self) -> str:
        return ";".join(pattern.text for pattern in self.patterns)
