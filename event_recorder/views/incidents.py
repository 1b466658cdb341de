"""The steps that raised, turned non-finite, or whose loss or gradient norm leapt."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from event_recorder.storage.manifest import Manifest
from event_recorder.storage.saved import SavedIncident, saved_incidents
from event_recorder.trace.wording import leap
from event_recorder.views.losses import losses
from event_recorder.views.runs import EngineRun, runs_by_key
from event_recorder.views.tables import RUN, Row, Tables, grouped, view

_GRAVEST_FIRST = ["error", "non-finite", "spike"]


@dataclass(frozen=True)
class Incident:
    run: EngineRun
    #: Its rows in `incidents`: one for each number that leapt, and one for an error.
    rows: list[Row]
    #: Of the samples in its batch. None if they are not known.
    indices: list[int] | None
    saved: SavedIncident | None

    @property
    def at(self) -> Row:
        """The row that stands for it: the loss comes before the gradients."""
        return self.rows[0]

    @property
    def kind(self) -> str:
        return str(min((row.kind for row in self.rows), key=_GRAVEST_FIRST.index))

    @property
    def size(self) -> float:
        return float(self.at.size if self.kind == "spike" else math.inf)

    @property
    def step(self) -> dict[str, int]:
        """The keywords that choose the step's rows in any table."""
        return {name: getattr(self.at, name) for name in (*RUN, "iteration")}

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(leap(vars(row)) for row in self.rows))


@view
def incidents(tables: Tables) -> list[Incident]:
    """In order, one for each step."""
    batches = grouped(tables.rows("batch_indices"), *RUN, "iteration")
    saved = grouped(saved_incidents(tables.reader.folder.path, {tables.manifest.process}), *RUN, "iteration")
    found = []
    for step, rows in grouped(tables.rows("incidents"), *RUN, "iteration").items():
        if run := runs_by_key(tables).get(step[:2]):
            for row in rows:
                _undivide(tables, run, row)
            indices = next((batch.indices for batch in batches.get(step, ())), None)
            found.append(Incident(run, rows, indices, next(iter(saved.get(step, ())), None)))
    return found


def worst_first(found: list[Incident]) -> list[Incident]:
    """Among equals the earliest is the cause."""
    return sorted(found, key=lambda incident: -incident.size)


def saving_command(manifest: Manifest) -> str:
    """The command that trains again, and saves the incidents."""
    return f"IGNITE_DEV_DEBUG=1 IGNITE_DEV_DEBUG_SAVE=incidents {_program(manifest)}"


def next_step(tables: Tables, incident: Incident) -> str:
    """How to get from an incident to its sample: a sentence, and a command on the next line."""
    if incident.saved is None:
        return f"To replay the step and rank its samples, save it:\n{saving_command(tables.manifest)}"
    options = f"{shlex.quote(str(tables.reader.folder.path))} --iteration {incident.at.iteration}"
    return f"Replay the step and rank its samples:\nevent-recorder replay {options} -- {_program(tables.manifest)}"


def _program(manifest: Manifest) -> str:
    """The manifest knows neither a launcher nor a notebook's cells."""
    script = shlex.join(manifest.command)
    if not script or "ipykernel" in script:
        return "python train.py"
    return f"python {script}" if manifest.world_size == 1 else f"LAUNCHER {script}"


def _undivide(tables: Tables, run: EngineRun, row: Row) -> None:
    """Accumulation divides the loss before backward, and every other view gives it whole."""
    if row.kind != "spike" or row.quantity != "loss" or not row.value:
        return
    for curve in losses(tables, run).values():
        factor = float(curve.at(np.array([row.iteration]))[0]) / row.value
        if factor > 1.5 and math.isfinite(factor) and math.isclose(factor, round(factor), rel_tol=1e-4):
            row.value *= factor
            row.usual *= factor
            return
