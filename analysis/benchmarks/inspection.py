"""What recording layers and losses adds to a recorded run."""

import tempfile
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import workloads
from harness import print_table
from ignite.engine import Engine, Events
from models import Case, compare, recorder, train
from torch import nn

import event_recorder as er
from event_recorder import probes
from event_recorder.probes.model.schedule import Schedule

RUN_STEPS = 2000


@contextmanager
def without_layers(trainer: Engine, model: nn.Module) -> Iterator[None]:
    probes._MODULES = tuple(name for name in probes._MODULES if name != "layers")  # in a fork of its own
    with recorder(trainer, model):
        yield


@contextmanager
def always_inspecting(trainer: Engine, model: nn.Module) -> Iterator[None]:
    Schedule.begin_step = lambda schedule, epoch_length: True
    with recorder(trainer, model):
        yield


def added_seconds(case: Case, watcher: object) -> tuple[float, float]:
    """Those of a bare step, and what the layers probe adds to it."""
    bare, (without, including) = compare(case, case.steps, [without_layers, watcher])
    return bare, (including - without) * bare


def time_rows() -> Iterator[list[str]]:
    """An uninspected step's cost does not depend on the model, and only a tiny step lets it show above the noise."""
    _, watching = added_seconds(Case("tiny", workloads.four_arrays, 20_000, 100), recorder)
    yield ["A step that is not inspected", f"{watching * 1e6:.0f} µs"]
    schedule = Schedule()
    schedule.begin_run()
    inspected = sum(schedule.begin_step(RUN_STEPS) for _ in range(RUN_STEPS))
    for case in (Case("ResNet-18", workloads.resnet, 24), Case("300 small layers", workloads.deep, 60)):
        bare, inspecting = added_seconds(case, always_inspecting)
        share = (inspected * inspecting + RUN_STEPS * watching) / (RUN_STEPS * bare)
        yield [f"An inspected step of {case.name}, of {bare * 1e3:.0f} ms", f"{inspecting * 1e3:.0f} ms"]
        yield [f"Together, over {RUN_STEPS:,} steps of which {inspected} are inspected", f"{share:.2%}"]


@contextmanager
def measuring_memory(held: list[int], trainer: Engine, model: nn.Module) -> Iterator[None]:
    @trainer.on(Events.EPOCH_COMPLETED)
    def measure() -> None:
        ours = [tracemalloc.Filter(True, f"*{folder}*") for folder in ("probes/layers/", "event_recorder/introspect/")]
        held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces))

    with tempfile.TemporaryDirectory() as folder, er.record(folder):
        tracemalloc.start()
        yield
        tracemalloc.stop()


def memory_rows() -> Iterator[list[str]]:
    held: list[int] = []
    for steps in (10, RUN_STEPS, 10 * RUN_STEPS):  # the first fills the caches
        train(workloads.four_arrays(), steps, 1, partial(measuring_memory, held), lambda: None)
    yield [
        f"Memory held after {RUN_STEPS:,} steps, and after ten times as many",
        "{:,} and {:,} bytes".format(*held[1:]),
    ]


def main() -> None:
    print_table(["Quantity", "Added"], (row for rows in (time_rows, memory_rows) for row in rows()))
