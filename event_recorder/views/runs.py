"""Which engines there were, and each one's runs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.views.curves import Curve, joined
from event_recorder.views.tables import IN_ENGINE, RUN, Row, Tables, grouped, view


@dataclass(eq=False)
class EngineRun:
    """One run of one engine. A learning-rate search, a resume and a second `run` are each their own."""

    engine: str
    engine_id: int
    engine_run: int
    #: The `seq` of its first row.
    seq: int
    #: Its first and last rows in `runs`. None if it began before the recording did, or has not ended.
    start: Row | None = None
    end: Row | None = None
    #: The outermost run during which it ran, if that is another.
    outer: "EngineRun | None" = None
    steps: int = 0
    #: Those of its first and its last step.
    first_iteration: int = 1
    last_iteration: int = 0
    backward_calls: int = 0
    #: Counted for each parameter group.
    optimizer_steps: int = 0

    @property
    def key(self) -> tuple[int, int]:
        """Its values in the columns `RUN`."""
        return self.engine_id, self.engine_run

    @property
    def outcome(self) -> str:
        """`completed`, `terminated`, `interrupted`, `raised` or `unfinished`."""
        return "unfinished" if self.end is None else str(self.end.action)

    @property
    def nested(self) -> bool:
        """A handler or step of another engine ran it."""
        return self.start is not None and self.start.parent_seq is not None

    @property
    def outermost(self) -> "EngineRun":
        return self.outer or self

    @property
    def location(self) -> str | None:
        """The user's line that called `run`."""
        return None if self.start is None else self.start.location

    @property
    def where(self) -> Any:
        """A filter for its rows in any table."""
        return (pc.field("engine_id") == self.engine_id) & (pc.field("engine_run") == self.engine_run)

    def in_outermost(self, curve: Curve) -> Curve:
        """A curve of this run, against the iterations of the outermost one."""
        if self.start is None or not self.nested:
            return curve
        return replace(curve, iteration=np.full(len(curve), self.start.root_iteration or 0))


@view
def run_calls(tables: Tables) -> list[Row]:
    """The `runs` table."""
    return tables.rows("runs")


@view
def runs_by_key(tables: Tables) -> dict[tuple[int, int], EngineRun]:
    found: dict[tuple[int, int], EngineRun] = {}

    def run_of(row: Row) -> EngineRun:
        key = (row.engine_id, row.engine_run)
        if key not in found:
            found[key] = EngineRun(row.engine, *key, row.seq)
        return found[key]

    def totals(table: str, **more: Any) -> list[Row]:
        return tables.totals(table, ["engine", *RUN], IN_ENGINE, seq=("seq", "min"), calls=("seq", "count"), **more)

    for row in totals("steps", first=("iteration", "min"), last=("iteration", "max")):
        run = run_of(row)
        run.steps += row.calls
        run.first_iteration = row.first or 0
        run.last_iteration = row.last or 0
    for row in totals("backward_calls"):
        run_of(row).backward_calls += row.calls
    for row in totals("optimizer_steps"):
        run_of(row).optimizer_steps += row.calls

    # A run that began before the recording did has no start.
    started = {(row.engine_id, row.engine_run) for row in run_calls(tables)}
    outer = next((run for key, run in found.items() if key not in started), None)
    for row in run_calls(tables):
        run = run_of(row)
        run.seq = min(run.seq, row.seq)
        if row.action != "start":
            run.end = row
            continue
        run.start = run.start or row
        run.end = None  # it starts again after `interrupt`
        if run.nested:
            run.outer = outer
        else:
            outer = run
    return found


@view
def engine_runs(tables: Tables) -> list[EngineRun]:
    """Every run, in the order in which they began."""
    return sorted(runs_by_key(tables).values(), key=lambda run: run.seq)


@view
def trainings(tables: Tables) -> list[EngineRun]:
    """The runs that called backward or stepped an optimizer, unless they only measured."""
    found = [run for run in engine_runs(tables) if run.backward_calls or run.optimizer_steps]
    updating = {run.engine_id for run in found if run.optimizer_steps}
    if not updating or all(run.engine_id in updating for run in found):
        return found
    # An attack, a saliency map or a Fisher estimate takes gradients in eval mode, of what another engine trains.
    modes = tables.totals("parameters", ["engine_id"], in_train_mode=("training", "sum"))
    measuring = {row.engine_id for row in modes if row.in_train_mode == 0} - updating
    return [run for run in found if run.engine_id not in measuring]


@view
def thinned_trainings(tables: Tables) -> list[EngineRun]:
    """Those with plain steps, in which what a handler writes at every step is not recorded."""
    thinned = {(row.engine_id, row.engine_run) for row in tables.totals("steps", RUN, ~pc.field("detailed"))}
    return [training for training in trainings(tables) if training.key in thinned]


@view
def trainers(tables: Tables) -> set[int]:
    """The `engine_id` of each engine that trained."""
    return {training.engine_id for training in trainings(tables)}


@view
def main_runs(tables: Tables) -> list[EngineRun]:
    """The runs whose numbers are the results: those that stepped an optimizer, else any training, else the outermost.

    An evaluator may call backward too, as for a saliency map or an attack.
    """
    updating = [training for training in trainings(tables) if training.optimizer_steps]
    return updating or trainings(tables) or [run for run in engine_runs(tables) if run.steps and not run.nested]


@view
def registrations(tables: Tables) -> list[Row]:
    return tables.rows("registrations")


@view
def engine_names(tables: Tables) -> dict[int, str]:
    """Names by `engine_id`, also of engines that never ran. An engine's own rows know its name best."""
    ran: list[Any] = engine_runs(tables) or tables.totals("events", ["engine_id", "engine"], IN_ENGINE)
    named = {row.target_engine_id: row.target_engine for row in registrations(tables)}
    return named | {row.engine_id: row.engine for row in ran}


@view
def engine_labels(tables: Tables) -> dict[int, str]:
    """By `engine_id`: the name, and where engines share one, what else the user called it: `evaluator (teacher)`."""
    labels = {}
    for name, runs in grouped(engine_runs(tables), "engine").items():
        aliases = {run.engine_id: run.start and run.start.alias for run in runs}
        tell_apart = len(set(aliases.values())) > 1
        for engine_id, alias in aliases.items():
            labels[engine_id] = f"{name} ({alias})" if alias and tell_apart else name
    return labels


def curves_by_run(
    tables: Tables, table: str, name: str, value: str, where: Any = IN_ENGINE
) -> dict[EngineRun, dict[Any, Curve]]:
    """The numbers in a table's column `value`, by run and then by the column `name`."""
    found: dict[EngineRun, dict[Any, Curve]] = {}
    for key, rows in tables.groups(table, [*RUN, name], ["seq", "iteration", value], where).items():
        if run := runs_by_key(tables).get(key[:2]):
            iteration = np.nan_to_num(rows.iteration).astype(np.int64, copy=False)  # null if it was no plain number
            found.setdefault(run, {})[key[2]] = Curve(rows.seq, iteration, getattr(rows, value))
    return found


@view
def steps(tables: Tables) -> dict[EngineRun, Curve]:
    """Each step's duration in nanoseconds. It is NaN for a step that has not ended."""
    return {run: joined(own.values()) for run, own in curves_by_run(tables, "steps", "function", "duration_ns").items()}


@view
def blind_spots(tables: Tables) -> list[Row]:
    """What could not be looked at: the `engine`, `what` and the `reason`, once each."""
    return tables.totals("blind_spots", ["engine", "what", "reason"])
