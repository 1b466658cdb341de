"""Real training steps: what each way of watching gradients adds to them."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import workloads
from harness import in_lockstep, print_table
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import GradsScalarHandler, TensorboardLogger
from torch import nn
from workloads import Workload

import event_recorder as er
from event_recorder.api import activation
from event_recorder.runtime.active import active
from event_recorder.runtime.session import Session
from event_recorder.settings import Settings


@contextmanager
def nothing(trainer: Engine, model: nn.Module) -> Iterator[None]:
    yield


@contextmanager
def recorder(trainer: Engine, model: nn.Module) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, er.record(folder, every="auto"):
        yield


@contextmanager
def saving_incidents(trainer: Engine, model: nn.Module) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        session = Session(Settings(directory=Path(folder), save="incidents"), whole_launch=False)
        activation.begin(session)  # `record` has no such option
        yield
        active.end(session, "finished")


@contextmanager
def grads_scalar_handler(trainer: Engine, model: nn.Module) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        logger.attach(trainer, GradsScalarHandler(model), Events.ITERATION_COMPLETED)
        yield


@contextmanager
def five_items(trainer: Engine, model: nn.Module) -> Iterator[None]:
    @trainer.on(Events.ITERATION_COMPLETED)
    def take_statistics() -> None:
        for grad in (parameter.grad for parameter in model.parameters()):
            for statistic in (grad.norm(), grad.abs().max(), grad.mean(), grad.std(), (~grad.isfinite()).sum()):
                statistic.item()

    yield


@contextmanager
def one_read(trainer: Engine, model: nn.Module) -> Iterator[None]:
    parameters = list(model.parameters())
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: [parameter.grad.sum() for parameter in parameters])
    yield


PEERS = {
    "`GradsScalarHandler`, norms only": grads_scalar_handler,
    "Five statistics with `.item()`": five_items,
    "One `sum` of each gradient": one_read,
    "Nothing (the noise)": nothing,
}


class Case(NamedTuple):
    name: str
    make: Callable[[], Workload]
    #: The recorder's run is long, so that its start and end count as they would in use. The peers get a tenth.
    steps: int
    #: A change of process empties the caches, which a small step would feel.
    steps_in_a_turn: int = 1


CASES = (
    Case("Two small layers; a batch of 4 NumPy arrays", workloads.four_arrays, 20_000, 100),
    Case("The same; a batch of 32 named tuples", workloads.list_of_records, 20_000, 100),
    Case("150 `Linear(64, 64)`; batch of 32", workloads.deep, 1000),
    Case("ResNet-18 shape; 32 images of 32x32", workloads.resnet, 200),
    Case("4 transformer layers, d=256; 16x64 tokens", workloads.transformer, 130),
)


def train(workload: Workload, steps: int, steps_in_a_turn: int, watcher: Any, end_turn: Callable[[], None]) -> None:
    model, loss_of = workload.model, workload.loss
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step(engine: Engine, batch: Any) -> float:
        if engine.state.iteration % steps_in_a_turn == 0:
            end_turn()
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer = Engine(step)
    with watcher(trainer, model):
        trainer.run(workload.batches, epoch_length=steps)


def compare(case: Case, steps: int, watchers: list[Any]) -> tuple[float, list[float]]:
    """The seconds that a bare step takes, and the share that each watcher adds."""
    torch.manual_seed(0)
    workload = case.make()
    bare, *watched = in_lockstep(
        [partial(train, workload, steps, case.steps_in_a_turn, watcher) for watcher in (nothing, *watchers)],
        [partial(train, workload, 2, 1, watcher, lambda: None) for watcher in (nothing, *watchers)],
    )
    return bare / steps, [seconds / bare - 1 for seconds in watched]


def percent(share: float) -> str:
    return f"{share:+.1%}" if share < 0.0995 else f"{share:+.0%}"


def row(case: Case) -> list[str]:
    seconds, (ours,) = compare(case, case.steps, [recorder])
    _, peers = compare(case, case.steps // 10, list(PEERS.values()))
    step = f"{seconds * 1e3:.2g} ms" if seconds < 0.01 else f"{seconds * 1e3:.0f} ms"
    return [case.name, step, f"**{percent(ours)}**", *map(percent, peers)]


def as_the_fixture(trainer: Engine, model: nn.Module) -> AbstractContextManager[object]:
    return er.record()


def main() -> None:
    print_table(["Workload", "Bare step", "This recorder", *PEERS], map(row, CASES))
    small, resnet = CASES[0], CASES[3]
    short = statistics.median(compare(small, 400, [recorder])[1][0] for _ in range(5))
    print(f"\n400 of the small steps take {1 + short:.2f} times as long as bare.")
    tests = (compare(small, 16, [as_the_fixture]) for _ in range(5))
    added = statistics.median(16 * seconds * share for seconds, (share,) in tests)
    print(f"The fixture adds {added:.2f} s to a test of 16 steps.")
    _, (recording, saving) = compare(resnet, resnet.steps // 2, [recorder, saving_incidents])
    print(f"Keeping what an incident would need adds {percent(saving - recording)} to the ResNet's recorded steps.")
