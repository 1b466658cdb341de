"""Assertions and commands on long recordings. These are wall times, start-up included."""

import time

import torch
from dispatch import no_op_engine
from harness import measured_process, report
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.testing import handler, step


def assertion() -> None:
    with er.record() as recording:
        no_op_engine().run(range(100_000))
    began = time.perf_counter()
    recording.assert_order(Events.ITERATION_STARTED, step(), handler("<lambda>"), each="iteration")
    seconds = time.perf_counter() - began
    report("assert_order in each of 100,000 iterations", f"{seconds:.2f} s", "under 2 s", seconds < 2)


def dispatching(rows: int) -> None:
    no_op_engine().run(range(1000), max_epochs=rows // 12_000 + 1)


def training(rows: int) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(50)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def update(engine: Engine, batch: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = sum(layer(batch).square().mean() for layer in model[:2]) + torch.cat(weights).square().sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    weights = [parameter.view(-1) for parameter in model.parameters()]
    Engine(update).run(list(torch.randn(1000, 8, 4)), max_epochs=rows // 113_000 + 1)


def main() -> None:
    assertion()
    for workload in (dispatching, training):
        seconds = {}
        for rows in (10**6, 10**7):
            with er.record() as recording:
                workload(rows)
            for command, limit in (("show", 3), ("check", 15)):
                runs = [measured_process("-m", "event_recorder", command, recording.path) for _ in range(3)]
                took, megabytes = sorted(runs)[1]
                seconds[command, rows] = took
                met = took < limit and megabytes < 1000 and took <= 10 * seconds[command, 10**6]
                verdict = (f"under {limit} s, 1 GB", met) if rows == 10**7 else ()
                report(f"{command}, {rows:,} rows of {workload.__name__}", f"{took:.1f} s {megabytes:.0f} MB", *verdict)
