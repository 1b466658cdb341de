"""The `incidents` table: steps that raise, turn non-finite, or whose loss or gradient norm leaps out of its range."""

import math
from collections import deque
from collections.abc import Hashable
from statistics import median

from event_recorder.probes.hooks import Incident, Probe
from event_recorder.probes.moments import announce
from event_recorder.probes.run import Run
from event_recorder.runtime.rows import write_row
from event_recorder.schema import Channel

#: The recent range is that of so many values. It is worked out anew after every so many, and is unknown until then.
_WINDOW, _REFRESH = 128, 16
#: A leap goes this many times as far above the median as the second highest recent value, whatever the tail is like.
_TIMES_THE_SPREAD = 4
#: However steady the values were, it also rises by this share of the median.
_LEAST_RISE = {"loss": 0.25, "gradient norm": 2.0}
#: What happens within so many steps of an incident is its aftermath, unless it is far worse.
_AFTERMATH_STEPS, _FAR_WORSE = 8, 10
#: An engine's first incidents of each kind are all kept, and then each that is the worst so far.
_FIRST, _MOST = 8, 24


class _Range:
    """The recent values of one loss or gradient norm."""

    def __init__(self, least_rise: float) -> None:
        self._least_rise = least_rise
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._until_refresh = _REFRESH
        self.level: float | None = None
        self.limit = math.inf

    def add(self, value: float) -> None:
        self._values.append(value)
        self._until_refresh -= 1
        if self._until_refresh and value <= self.limit:
            return
        self._until_refresh = _REFRESH
        ordered = _since_it_settled(list(self._values))
        self.level = level = ordered[len(ordered) // 2]
        high = ordered[-2] if len(ordered) >= _WINDOW // 2 else ordered[-1]  # few values show little of the tail
        self.limit = level + max(_TIMES_THE_SPREAD * (high - level), self._least_rise * abs(level))


def _since_it_settled(values: list[float]) -> list[float]:
    """In order of size. While the loss falls fast, its earlier values would hide a leap."""
    while len(values) >= 2 * _REFRESH:
        older, newer = values[: len(values) // 2], values[len(values) // 2 :]
        level = median(newer)
        if median(older) - level <= abs(level) / 2:
            break
        values = newer
    return sorted(values)


class Incidents(Probe):
    """Other probes tell it their numbers once these are on the host. From a device that is a step or two late."""

    channel = Channel.EVENTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ranges: dict[Hashable, _Range] = {}
        #: The latest that was recorded, and the latest iteration in which anything was not finite.
        self._latest: Incident | None = None
        self._nonfinite_at = -math.inf

    def note(self, iteration: int, quantity: str, source: Hashable, value: float) -> None:
        """`source` tells losses and optimizers apart."""
        recent = self._ranges.get(source)
        if recent is None:
            recent = self._ranges[source] = _Range(_LEAST_RISE[quantity])
        if not math.isfinite(value):
            self.note_nonfinite(iteration, quantity, value, recent.level)
            return
        if value > recent.limit and recent.level is not None:
            size = (value - recent.level) / (abs(recent.level) or recent.limit or 1)
            self._consider(Incident("spike", iteration, size), quantity, value, recent.level)
        recent.add(value)

    def note_nonfinite(self, iteration: int, quantity: str, value: float, usual: float | None = None) -> None:
        is_streak = 0 < iteration - self._nonfinite_at <= _AFTERMATH_STEPS
        if not is_streak and iteration != self._nonfinite_at:
            self._consider(Incident("non-finite", iteration, math.inf), quantity, value, usual)
        self._nonfinite_at = iteration

    def step_failed(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and type(self.run.iteration) is int:
            self._consider(Incident("error", self.run.iteration, math.inf), None, None, None)

    def _consider(self, incident: Incident, quantity: str | None, value: float | None, usual: float | None) -> None:
        latest = self._latest
        is_same = latest is not None and (latest.iteration, latest.kind) == (incident.iteration, incident.kind)
        if not is_same and (self._is_aftermath(incident) or not self._has_room_for(incident)):
            return
        row = {"kind": incident.kind, "quantity": quantity, "value": value, "usual": usual, "size": incident.size}
        write_row("incidents", row | self.run.counters_at(incident.iteration))
        if not is_same:
            self._latest = incident
            self.run.schedule.note_incident()
            announce(self.run.moments.incident, incident)

    def _is_aftermath(self, incident: Incident) -> bool:
        latest = self._latest
        if latest is None or incident.kind != "spike":
            return False
        return incident.iteration - latest.iteration <= _AFTERMATH_STEPS and incident.size < _FAR_WORSE * latest.size

    def _has_room_for(self, incident: Incident) -> bool:
        sizes = self.run.history.incident_sizes.setdefault(incident.kind, [])
        has_room = len(sizes) < _FIRST or (len(sizes) < _MOST and incident.size > max(sizes))
        if has_room:
            sizes.append(incident.size)
        return has_room
