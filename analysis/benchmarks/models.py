"""Real training steps: what each way of watching gradients adds to them."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from harness import in_lockstep, report
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import GradsScalarHandler, TensorboardLogger
from torch import nn

import event_recorder as er

Workload = tuple[nn.Module, torch.Tensor, torch.Tensor]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs))
        self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, stride) if stride > 1 else [])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet() -> Workload:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    return model, torch.randn(32, 3, 32, 32), torch.randn(32, 10)


def transformer() -> Workload:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)))
    return model, torch.randn(16, 64, 256), torch.randn(16, 64, 256)


def deep() -> Workload:
    layers = [nn.Linear(64, 64) for _ in range(150)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)  # or the gradients vanish into denormal numbers, which slow the step
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
    return model, torch.randn(32, 64), torch.randn(32, 64)


def item_statistics(model: nn.Module) -> list[list[float]]:
    gradients = (parameter.grad for parameter in model.parameters())
    return [[s.item() for s in (g.norm(), g.abs().max(), g.mean(), g.std(), (~g.isfinite()).sum())] for g in gradients]


def train(workload: Workload, steps: int, watcher: str, pause: Callable[[], None]) -> None:
    model, x, y = workload
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step(engine: Engine, batch: tuple[torch.Tensor, torch.Tensor]) -> float:
        pause()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer = Engine(step)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if watcher == "this recorder, default level":
            stack.enter_context(er.record(folder))
        elif watcher == "GradsScalarHandler, norms only":
            logger = stack.enter_context(TensorboardLogger(folder))
            logger.attach(trainer, GradsScalarHandler(model), Events.ITERATION_COMPLETED)
        elif watcher == "five statistics with .item()":
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: item_statistics(model))
        elif watcher == "one read of the gradients":
            parameters = list(model.parameters())
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: [p.grad.sum() for p in parameters])
        trainer.run([(x, y)] * steps)


WATCHERS = (
    "this recorder, default level",
    "GradsScalarHandler, norms only",
    "five statistics with .item()",
    "one read of the gradients",
    "nothing again (the noise)",
)


def warm_up(workload: Workload) -> None:
    for watcher in WATCHERS:
        train(workload, 2, watcher, time.process_time)


def main() -> None:
    for name, make, steps, target in (
        ("ResNet-18 shape", resnet, 200, 0.04),
        ("Transformer, 4 layers", transformer, 200, 0.02),
        ("150 Linear(64, 64)", deep, 1000, 0.10),
    ):
        torch.manual_seed(0)
        workload = make()
        contenders = {watcher: partial(train, workload, steps, watcher) for watcher in ("nothing", *WATCHERS)}
        times = in_lockstep(contenders, partial(warm_up, workload))
        report(f"{name}: the step", f"{times['nothing'] / steps * 1e3:.1f} ms")
        for watcher in WATCHERS:
            added = times[watcher] / times["nothing"] - 1
            verdict = (f"at most {target:.0%}", added <= target) if watcher == WATCHERS[0] else ()
            report(f"  {watcher}", f"{added:+.1%}", *verdict)
