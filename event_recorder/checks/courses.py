"""How a training's loss went, and what a model that ignores its input would get.

Many healthy losses do not fall: those of adversaries, and of reinforcement learning. So only a run that minimises one
objective, on data that is given rather than made as it goes, has a course.
"""

import math
from dataclasses import dataclass

import numpy as np

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.checks.samples import OVER_CLASSES, losses
from event_recorder.views.curves import Floats
from event_recorder.views.data import data_of, first_batches
from event_recorder.views.tables import Row, grouped

#: Fewer steps say nothing.
_FEWEST_STEPS = 16
#: The median size of second differences, for noise with a standard deviation of 1.
_MEDIAN_JITTER = 1.65


@dataclass(frozen=True)
class Course:
    training: EngineRun
    loss: Floats
    #: The loss's mean in up to four equal stretches, and how much two of those would differ by chance.
    stages: Floats
    noise: float
    #: The loss of a model that ignores its input, if the loss function is known.
    chance: float | None
    #: The same, or else the least that ignoring the input could give for any array of the batch.
    lowest_chance: float

    @property
    def start(self) -> float:
        return float(self.loss[:3].mean())

    @property
    def end(self) -> float:
        return float(self.stages[-1])

    def has_fallen(self, share: float, since: int = 0) -> bool:
        return bool(self.stages[since] - self.end > max(share * abs(self.end), 2 * self.noise))

    def __str__(self) -> str:
        return (
            f"The training loss averaged {self.start:.4g} in the first 3 of {self.training.steps} steps, and "
            f"{self.end:.4g} towards the end"
        )

    def numbers(self) -> dict[str, float | None]:
        return {"first_loss": self.start, "last_loss": self.end, "steps": self.training.steps, "chance": self.chance}


@view
def courses(run: Evidence) -> dict[EngineRun, Course]:
    found = {}
    for training in run.trainings:
        loss = run.loss(training).values
        if len(loss) < _FEWEST_STEPS or not np.isfinite(loss).all() or run.is_rate_search(training):
            continue
        calls = [call for call in losses(run, training.engine_id) if call.engine_run == training.engine_run]
        if _has_given_data(run, training, calls) and not _has_adversaries(run, training):
            chance = _chance(run, training, calls)
            stages, noise = _stages(loss, data_of(run, training).length)
            found[training] = Course(training, loss, stages, noise, chance, chance or _lowest_chance(run, training))
    return found


def loss_fell(run: Evidence, training: EngineRun, share: float = 0) -> bool:
    """Whether any training's loss, course or not, is lower by this share in its last quarter than in its first."""
    loss = run.loss(training).values
    quarter = len(loss) // 4
    return bool(quarter and loss[-quarter:].mean() < loss[:quarter].mean() - share * abs(loss[:quarter].mean()))


def _stages(values: Floats, length: int) -> tuple[Floats, float]:
    """Whole passes over one data set hold the same samples, so their means differ far less than their batches do."""
    if (passes := len(values) // length) >= 3:
        values = values[: passes * length].reshape(passes, length).mean(axis=1)
    parts = np.array_split(values, min(4, len(values)))
    jitter = 0.0
    if len(values) >= 4:  # second differences leave out a slow trend
        jitter = float(np.median(np.abs(np.diff(values, 2)))) / _MEDIAN_JITTER
    return np.array([part.mean() for part in parts]), jitter * math.sqrt(2 / len(parts[-1]))


def _has_adversaries(run: Evidence, training: EngineRun) -> bool:
    """Several optimizers, each with a backward pass of its own."""
    steps = [count for number in run.optimizers if (count := len(run.steps_in(number, training).seq))]
    return len(steps) > 1 and (len(run.objectives(training)) > 1 or training.backward_calls > max(steps))


def _has_given_data(run: Evidence, training: EngineRun, calls: list[Row]) -> bool:
    """Its batches hold arrays; and they come from a set of known size, or hold the targets of a known loss."""
    has_arrays = any(leaf.device and leaf.shape for leaf in first_batches(run, training))
    has_targets = bool(calls) and all(call.target_path is not None for call in calls)
    is_faked = run.manifest.settings.get("fake_data")
    return has_arrays and not is_faked and (data_of(run, training).length > 0 or has_targets)


def _chance(run: Evidence, training: EngineRun, calls: list[Row]) -> float | None:
    if len(grouped(calls, "function", "location")) != 1 or calls[0].reduction != "mean":
        return None
    function = calls[0].function
    if function in OVER_CLASSES and calls[0].input_shape:
        return math.log(max(calls[0].input_shape[:2][-1], 2))
    variance = _target_variance(run, training, calls)
    if function.startswith("binary_cross_entropy") and variance > 0:
        rarer = 0.5 - math.sqrt(max(0.25 - variance, 0))
        return -rarer * math.log(rarer or 1) - (1 - rarer) * math.log(1 - rarer) or None
    return {"mse_loss": variance, "l1_loss": math.sqrt(2 * variance / math.pi)}.get(function) or None


def _target_variance(run: Evidence, training: EngineRun, calls: list[Row]) -> float:
    """Over the later batches. If they hold no targets, the inspected steps give a rough figure."""
    batches = run.arrays("tensors", ["mean", "std"], training.where, source="batch", path=[calls[0].target_path])
    if len(batches.std) and np.isfinite(batches.std).all():
        late = slice(len(batches.std) * 3 // 4, None)
        return float(np.mean(batches.std[late] ** 2) + np.var(batches.mean[late]))
    return float(np.mean([(call.target_std or 0) ** 2 for call in calls]))


def _lowest_chance(run: Evidence, training: EngineRun) -> float:
    guesses = []
    for leaves in grouped((leaf for leaf in first_batches(run, training) if leaf.device), "path").values():
        spread = float(np.mean([leaf.std or 0 for leaf in leaves]))
        if spread and "int" in leaves[0].dtype:
            guesses.append(math.log(max(2, *((leaf.max or 0) + 1 for leaf in leaves))))
        elif spread:
            guesses.append(min(spread, spread**2))
    return min(guesses, default=math.inf)
