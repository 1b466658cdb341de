"""The incidents that were saved in a run folder. Each is a file for torch, with a description that needs none."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from event_recorder.storage.files import write_whole


@dataclass(frozen=True)
class SavedIncident:
    #: The file that torch opens.
    path: Path
    process: str
    engine: str
    engine_id: int
    engine_run: int
    iteration: int
    kind: str
    size: float
    #: How many backward passes the step had begun, and the number that the last began from, with the scaler's scale.
    passes: int
    scaled_loss: float | None
    scale: float
    #: Of the batch's samples, and whether they lie in that order.
    indices: list[int] | None
    is_in_order: bool
    #: Why it cannot be replayed, or not exactly.
    refusal: str | None
    caveat: str | None

    def write(self) -> None:
        """This comes last, so an incident that a kill cut short is never listed."""
        described = {name: value for name, value in asdict(self).items() if name != "path"}
        write_whole(self.path.with_suffix(".json"), json.dumps(described, indent=1).encode())

    def remove(self) -> None:
        self.path.with_suffix(".json").unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def saved_incidents(run: Path, processes: set[str]) -> list[SavedIncident]:
    """Those of these processes, the worst first. Among equals the earliest is the cause."""
    found = []
    for path in run.glob("saved/**/incident_*.json"):
        with suppress(OSError, ValueError, TypeError):
            found.append(SavedIncident(path.with_suffix(".pt"), **json.loads(path.read_bytes())))
    own = [one for one in found if one.process in processes and one.path.exists()]
    return sorted(own, key=lambda one: (-one.size, one.path.stat().st_mtime_ns))


@dataclass(frozen=True)
class Plan:
    """What `event-recorder replay` tells the script's process."""

    file: str
    engine: str
    #: Given only where several engines have that name.
    engine_id: int | None
    #: Each engine that the sought one runs inside, with the handler that leads on. None stands for its step.
    callers: list[list[str | None]]
    passes: int
    indices: list[int] | None
    is_in_order: bool
    #: The files that the script must not change, besides any that are named like checkpoints.
    protected: list[str]
    debugs: bool


@dataclass
class Result:
    """What that process answers, besides its recording."""

    process: str = ""
    problem: str | None = None
    #: For each sample in the batch: its own loss, times the scaler's scale.
    losses: list[float] | None = None
    #: For each sample in the batch: its index in the data set.
    order: list[int] | None = None
    #: The positions of the samples with NaN or infinity.
    broken: list[int] = field(default_factory=list)
