"""What rules know of one process: its tables, and views of them that are computed once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from event_recorder.schema import Channel
from event_recorder.storage.reader import Reader
from event_recorder.views.tables import Row, Tables, grouped

P = ParamSpec("P")
T = TypeVar("T")
#: A model and a name in it.
ParameterKey = tuple[str | None, str]

_SOME_RUNS = 12

IN_ENGINE = pc.field("engine_run").is_valid()
#: Outputs that are single numbers.
SCALAR_OUTPUT = (
    (pc.field("source") == "output") & (pc.list_value_length(pc.field("shape")) == 0) & pc.field("nonfinite").is_valid()
)


def view(function: Callable[Concatenate["Evidence", P], T]) -> Callable[Concatenate["Evidence", P], T]:
    """Compute a function of the evidence once for each process and arguments, however many rules call it."""

    @wraps(function)
    def cached(run: "Evidence", /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, tuple(kwargs.items()))
        if key not in run.views:
            run.views[key] = function(run, *args, **kwargs)
        found: T = run.views[key]
        return found

    return cached


@dataclass(eq=False)
class EngineRun:
    """One run of one engine. A learning-rate search, a resume and a second `run` are each their own."""

    engine: str
    engine_id: int
    engine_run: int
    #: Its first and last rows in `runs`. None if it began before the recording did, or has not ended.
    start: Row | None = None
    end: Row | None = None
    steps: int = 0
    backward_calls: int = 0
    #: Counted for each parameter group.
    optimizer_steps: int = 0

    @property
    def outcome(self) -> str:
        """`completed`, `terminated`, `interrupted`, `raised` or `unfinished`."""
        return "unfinished" if self.end is None else str(self.end.action)

    @property
    def nested(self) -> bool:
        """A handler or step of another engine ran it."""
        return self.start is not None and self.start.parent_seq is not None

    @property
    def location(self) -> str | None:
        """The user's line that called `run`."""
        return None if self.start is None else self.start.location

    @property
    def where(self) -> Any:
        """A filter for its rows in any table."""
        return (pc.field("engine_id") == self.engine_id) & (pc.field("engine_run") == self.engine_run)


@dataclass(frozen=True)
class Curve:
    """A number over time. `iteration` counts as the engine that gave the number does."""

    seq: NDArray[np.int64]
    iteration: NDArray[np.int64]
    values: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: Any) -> "Curve":
        """By a slice or a mask."""
        return Curve(self.seq[chosen], self.iteration[chosen], self.values[chosen])


class Evidence(Tables):
    """One process of a recording. Treat what its views return as read-only: all rules share it."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.process = reader.processes()[0]
        self.manifest = self.process.manifest
        #: The same rank in each good run that this one is compared with.
        self.baselines: Sequence[Evidence] = ()
        self.views: dict[Hashable, Any] = {}

    @cached_property
    def channels(self) -> Channel:
        names = self.manifest.settings.get("channels", ["events"])
        return Channel(sum(one.value for name, one in Channel.__members__.items() if name.lower() in names))

    def has(self, name: str) -> bool:
        """Whether the release that made the recording knew this `table` or `table.column`."""
        table, _, column = name.partition(".")
        return self.manifest.knows(table, column or None)

    # Engines and their runs

    @cached_property
    def engine_runs(self) -> list[EngineRun]:
        """In the order in which they began."""
        found: dict[tuple[int, int], EngineRun] = {}

        def run_of(row: Row) -> EngineRun:
            return found.setdefault(
                (row.engine_id, row.engine_run), EngineRun(row.engine, row.engine_id, row.engine_run)
            )

        for row in self.runs:
            engine_run = run_of(row)
            if row.action == "start":  # it starts again after `interrupt`
                engine_run.start, engine_run.end = engine_run.start or row, None
            else:
                engine_run.end = row
        for table in ("steps", "backward_calls", "optimizer_steps"):
            for row in self.totals(table, ["engine", "engine_id", "engine_run"], IN_ENGINE, calls=("seq", "count")):
                setattr(run_of(row), table, row.calls)
        return list(found.values())

    @cached_property
    def all_trainings(self) -> list[EngineRun]:
        """The runs that called backward, or stepped an optimizer."""
        return [one for one in self.engine_runs if one.backward_calls or one.optimizer_steps]

    @cached_property
    def trainings(self) -> list[EngineRun]:
        """The same, for rules that read each run's rows: of very many, the first, the last and the longest."""
        every = self.all_trainings
        if len(every) <= 3 * _SOME_RUNS:
            return every
        longest = sorted(every[_SOME_RUNS:-_SOME_RUNS], key=lambda one: -one.steps)[:_SOME_RUNS]
        chosen = {*every[:_SOME_RUNS], *longest, *every[-_SOME_RUNS:]}
        return [one for one in every if one in chosen]

    @cached_property
    def trainers(self) -> set[int]:
        """The `engine_id` of each engine that trained."""
        return {training.engine_id for training in self.all_trainings}

    @cached_property
    def evaluations(self) -> list[EngineRun]:
        """The runs of the engines that never trained."""
        return [engine_run for engine_run in self.engine_runs if engine_run.engine_id not in self.trainers]

    @cached_property
    def _runs_by_number(self) -> dict[tuple[int, int], EngineRun]:
        return {(one.engine_id, one.engine_run): one for one in self.engine_runs}

    def run_of(self, row: Any) -> EngineRun | None:
        """The run in which a row happened."""
        return self._runs_by_number.get((row.engine_id, row.engine_run))

    @cached_property
    def runs(self) -> list[Row]:
        """The `runs` table."""
        return self.rows("runs")

    @cached_property
    def engines(self) -> dict[int, str]:
        """Names by `engine_id`, also of engines that never ran."""
        named = {row.target_engine_id: row.target_engine for row in self.registrations}
        return named | {one.engine_id: one.engine for one in self.engine_runs}

    @cached_property
    def outcomes(self) -> set[str]:
        """How the outermost runs ended."""
        return {one.outcome for one in self.engine_runs if not one.nested} or {"unfinished"}

    @view
    def run_location(self, engine_id: int) -> str | None:
        """The user's line that last ran this engine."""
        return next((one.location for one in reversed(self.engine_runs) if one.engine_id == engine_id), None)

    @view
    def outermost_engines(self, engine: str) -> frozenset[str]:
        """The names of this engine and of the outermost ones during which it ran."""
        names, outer = {engine}, engine
        for one in self.engine_runs:
            if not one.nested:
                outer = one.engine
            elif one.engine == engine:
                names.add(outer)
        return frozenset(names)

    # Handlers and data

    @cached_property
    def registrations(self) -> list[Row]:
        return self.rows("registrations")

    @cached_property
    def accesses(self) -> list[Row]:
        return self.rows("accesses")

    @view
    def calls(self, handler_id: int) -> list[Row]:
        """The calls of a handler that its filter let through."""
        ran = ["ran", "raised", "unfinished"]
        return self.rows("handlers", ["event", "status", "duration_ns"], handler_id=handler_id, status=ran)

    @cached_property
    def handler_totals(self) -> list[Row]:
        """The number of `calls` and their `ns`, by `engine_id`, `event`, `handler_id` and `status`."""
        by = ["engine_id", "event", "handler_id", "status"]
        return self.totals("handlers", by, calls=("seq", "count"), ns=("duration_ns", "sum"))

    @view
    def attached_at(self, seq: int | None) -> str | None:
        """Where the handler was attached whose call has this `seq`, if it is a handler's."""
        call = None if seq is None else self.first("handlers", ["location"], seq=seq)
        return None if call is None else call.location

    @cached_property
    def loads(self) -> list[Row]:
        """The data given to engines, each with its `length`: -1 if it has none."""
        rows = self.rows("dataloader_calls", origin=["run", "set_data"])
        return [Row(**vars(row), length=row.lengths[0]) for row in rows]

    # Numbers over time

    @cached_property
    def _objectives(self) -> dict[tuple[int, int], dict[str | None, Curve]]:
        found: dict[tuple[int, int], dict[str | None, Curve]] = {}
        for line in self.totals("objectives", ["location"], calls=("seq", "count")):
            columns = ["seq", "engine_id", "engine_run", "iteration", "value"]
            rows = self.arrays("objectives", columns, IN_ENGINE, location=line.location)
            curve = Curve(rows.seq, rows.iteration, rows.value / self._scales_at(rows.seq))
            for key, chosen in _positions(rows.engine_id, rows.engine_run).items():
                found.setdefault((key[0], key[1]), {})[line.location] = curve[chosen]
        return found

    def _scales_at(self, seq: NDArray[np.int64]) -> Any:
        """The `GradScaler`'s scale at the next optimizer step after each of these rows, or 1."""
        for optimizer_id in self.optimizers:
            steps = self.optimizer_steps(optimizer_id)
            if not np.isnan(steps.scale).all():
                following = np.minimum(np.searchsorted(steps.seq, seq), len(steps.seq) - 1)
                return np.nan_to_num(steps.scale[following], nan=1)
        return 1

    def objectives(self, training: EngineRun) -> dict[str | None, Curve]:
        """What each backward pass of a run started from, unscaled, by the user's line."""
        return self._objectives.get((training.engine_id, training.engine_run), {})

    @view
    def _objective(self, training: EngineRun) -> Curve:
        """For each iteration, the sum over the lines of the mean of their objectives."""
        curves = list(self.objectives(training).values())
        if not curves:
            return Curve(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        iteration, first = np.unique(np.concatenate([curve.iteration for curve in curves]), return_index=True)
        total = np.zeros(len(iteration))
        for curve in curves:
            position = np.searchsorted(iteration, curve.iteration)
            passes = np.bincount(position, minlength=len(total))
            total += np.bincount(position, curve.values, len(total)) / np.maximum(passes, 1)
        return Curve(np.concatenate([curve.seq for curve in curves])[first], iteration, total)

    @view
    def _output_of_objective(self, engine_id: int) -> str | None:
        """The scalar output that is proportional to the objective, as it also is when gradients are accumulated."""
        training = next((one for one in self.trainings if one.engine_id == engine_id), None)
        if training is None or not len(objective := self._objective(training)[:8]):
            return None
        early = SCALAR_OUTPUT & training.where & (pc.field("iteration") <= int(objective.iteration[-1]))
        errors = {}
        for path, rows in grouped(self.rows("tensors", ["path", "mean"], early), "path").items():
            if [row.iteration for row in rows] == objective.iteration.tolist():
                with np.errstate(all="ignore"):
                    ratios = np.array([row.mean for row in rows], float) / objective.values
                ratios = ratios[np.isfinite(ratios)]
                if len(ratios) and ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-2):
                    errors[path] = abs(np.log(ratios[0]))
        return min(errors, key=errors.__getitem__, default=None)

    @view
    def loss_path(self, engine_id: int) -> str | None:
        """Which of an engine's scalar outputs is its loss. Where no objective shows that, its name has to."""
        if (path := self._output_of_objective(engine_id)) is not None:
            return path
        part = next(self.parts("tensors", ["path"], SCALAR_OUTPUT, engine_id=engine_id), None)
        paths: list[str] = [] if part is None else part["path"].unique().to_pylist()
        return min(
            paths, key=lambda path: (path.lower().split(".")[-1] != "loss", "loss" not in path.lower()), default=None
        )

    @view
    def _outputs(self, engine_id: int, path: str) -> dict[tuple[int, ...], Curve]:
        columns = ["seq", "engine_run", "iteration", "mean"]
        rows = self.arrays("tensors", columns, SCALAR_OUTPUT & IN_ENGINE, engine_id=engine_id, path=path)
        curve = Curve(rows.seq, rows.iteration, rows.mean)
        return {key: curve[chosen] for key, chosen in _positions(rows.engine_run).items()}

    @view
    def loss(self, training: EngineRun) -> Curve:
        """The training loss of each iteration of one run: as the step returns it if it does. Empty if not known."""
        objective = self._objective(training)
        if len(objective) and self._output_of_objective(training.engine_id) is None:
            return objective
        path = self.loss_path(training.engine_id) or ""
        return self._outputs(training.engine_id, path).get((training.engine_run,), objective)

    @cached_property
    def metrics(self) -> dict[tuple[int, str], Curve]:
        """Each metric by `engine_id` and name, over all runs of its engine, against the outermost iteration."""
        rows = self.rows("metrics", ["name", "value"], IN_ENGINE)
        return {
            key: Curve(
                np.array([row.seq for row in own]),
                np.array([row.root_iteration for row in own]),
                np.array([row.value for row in own], float),
            )
            for key, own in grouped(rows, "engine_id", "name").items()
        }

    @cached_property
    def optimizers(self) -> dict[int, str]:
        """The classes of the optimizers that stepped, by `optimizer_id`."""
        rows = self.totals("optimizer_steps", ["optimizer_id", "optimizer"], steps=("seq", "count"))
        return {row.optimizer_id: row.optimizer for row in rows}

    @view
    def optimizer_steps(self, optimizer_id: int) -> Row:
        """Arrays with an entry for each step, skipped ones and those outside any engine included.

        They are `seq`, `engine_id`, `engine_run`, `epoch`, `iteration`, `lr` (of the first group), `skipped`, `scale`.
        """
        columns = ["seq", "engine_id", "engine_run", "epoch", "iteration", "lr", "skipped", "scale"]
        return self.arrays("optimizer_steps", columns, optimizer_id=optimizer_id, group=0)

    @cached_property
    def gradient_norms(self) -> dict[tuple[int, EngineRun | None], Curve]:
        """The total gradient norm at each step, by `optimizer_id` and run."""
        by = ["call_seq", "optimizer_id", "engine_id", "engine_run", "iteration"]
        squares = pc.field("norm") * pc.field("norm")
        steps = self.arrow_totals("grad_stats", by, using=["norm"], squares=(squares, "sum")).sort_by("call_seq")
        seq, optimizer_id, engine_id, engine_run, iteration = (steps[name].fill_null(-1).to_numpy() for name in by)
        whole = Curve(seq, np.maximum(iteration, 0), np.sqrt(steps["squares"].to_numpy()))
        return {
            (key[0], self._runs_by_number.get((key[1], key[2]))): whole[chosen]
            for key, chosen in _positions(optimizer_id, engine_id, engine_run).items()
        }

    @view
    def is_rate_search(self, training: EngineRun | None) -> bool:
        """Whether the rate rose at every step, as in a learning-rate search, which is meant to end in divergence."""
        if training is None:
            return False
        rates = self.arrays("optimizer_steps", ["lr"], training.where, group=0).lr
        if len(rates) < 5 or rates[0] <= 0 or not (np.diff(rates) >= 0).all():
            return False
        # A warm-up that is cut short also only rises, but by equal amounts rather than by equal factors.
        is_geometric = rates[len(rates) // 2] < rates[-1] / 5
        went_on = any(other.start and training.end and other.start.seq > training.end.seq for other in self.trainings)
        keeps_rising = (np.diff(rates) > 0).mean() > 0.9
        return bool(keeps_rising and rates[-1] >= 10 * rates[0] and (is_geometric or went_on))

    def row_at(self, table: str, seq: Any) -> Row | None:
        """The row behind an entry of a curve or of arrays."""
        return self.first(table, seq=int(seq))

    # Parameters

    @cached_property
    def parameters(self) -> list[Row]:
        """The `parameters` table. `key` is a parameter's `(model, parameter)`."""
        columns = [
            "call_seq",
            "timestamp",
            "model",
            "parameter",
            "optimizer",
            "optimizer_id",
            "location",
            "requires_grad",
        ]
        columns += ["in_graph", "rectified", "registered", "training", "sharded", "fingerprint"]
        rows = self.rows("parameters", columns)
        for row in rows:
            row.key = (row.model, row.parameter)
        return rows

    @cached_property
    def _parameters_by_run(self) -> dict[tuple[int, int], list[Row]]:
        return grouped(self.parameters, "engine_id", "engine_run")

    def parameters_of(self, engine_run: EngineRun) -> list[Row]:
        return self._parameters_by_run.get((engine_run.engine_id, engine_run.engine_run), [])

    @view
    def unchanged(self, engine_run: EngineRun | None) -> set[ParameterKey]:
        """The parameters that were looked at several times and never differed: in one run, or with None in any."""
        looks = grouped(self.parameters if engine_run is None else self.parameters_of(engine_run), "key")
        return {
            key
            for key, rows in looks.items()
            if len({row.fingerprint for row in rows} - {None}) <= 1 and rows[0].call_seq != rows[-1].call_seq
        }

    @cached_property
    def _has_several_models(self) -> bool:
        return len({row.model for row in self.parameters} - {None}) > 1

    def names(self, rows: Iterable[Any]) -> list[str]:
        """The parameters in these rows, with their model in front if there are several."""
        several = self._has_several_models
        names = (f"{row.model}.{row.parameter}" if several and row.model else row.parameter for row in rows)
        return list(dict.fromkeys(names))

    @view
    def optimizer_location(self, optimizer_id: int) -> str | None:
        """The user's line that made the optimizer."""
        own = (row for row in self.parameters if row.optimizer_id == optimizer_id)
        return next((row.location for row in own if row.location), None)

    @view
    def step_location(self, optimizer_id: int) -> str | None:
        """The user's line that steps the optimizer."""
        row = self.first("weight_changes", ["location"], optimizer_id=optimizer_id)
        return self.optimizer_location(optimizer_id) if row is None else row.location

    def backward_location(self, place: Any) -> str | None:
        """The user's line of a run's first backward pass, or of the last one at or before a row."""
        lines = self._objectives.get((place.engine_id, place.engine_run), {})
        seq = getattr(place, "seq", -1)
        latest = {line: curve.seq[curve.seq <= seq].max(initial=-curve.seq[0]) for line, curve in lines.items()}
        return max(latest, key=latest.__getitem__, default=None)


def _positions(*columns: Any) -> dict[tuple[int, ...], Any]:
    """For each combination of values in these columns, where it occurs."""
    order = np.lexsort(columns[::-1])
    keys = np.column_stack(columns)[order].astype(np.int64)
    starts = np.flatnonzero((np.diff(keys, axis=0) != 0).any(axis=1)) + 1
    return {
        tuple(keys[at].tolist()): part
        for at, part in zip([0, *starts], np.split(order, starts), strict=True)
        if len(part)
    }


def last_weight(names: Sequence[str]) -> str:
    """The parameter nearest to the loss, by which a layer is known: its weight rather than its bias."""
    return next((name for name in reversed(names) if not name.endswith("bias")), names[-1])
