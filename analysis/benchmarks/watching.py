"""A refresh of `watch`, early and late in a live run. These are CPU times."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import interleaved, print_table, ratio

import event_recorder as er
from event_recorder.reports.status import Status

LENGTHS = (1000, 100_000, 1_000_000)
#: It trains so many steps, and then a hundred more for each line that it is given.
TRAINING = """
import sys, torch, event_recorder
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
model = torch.nn.Linear(8, 2)
data = [(x, (x[:, 0] > 0).long()) for x in torch.randn(500, 16, 8)]
trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.01), torch.nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data[:2]))

@trainer.on(Events.ITERATION_COMPLETED(every=100))
def wait():
    if trainer.state.iteration >= int(sys.argv[2]):
        print(flush=True)
        if not sys.stdin.readline():
            trainer.terminate()

with event_recorder.record(sys.argv[1]):
    trainer.run(data, 10**4)
"""


def refresh(training: subprocess.Popen[str], status: Status) -> None:
    print(file=training.stdin, flush=True)
    training.stdout.readline()
    status.look()


def first_look(folder: Path) -> None:
    Status(er.load(folder)).look()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        trainings, contenders = [], {}
        for length in LENGTHS:
            folder = Path(temporary, str(length))
            trainings.append(subprocess.Popen([sys.executable, "-c", TRAINING, folder, str(length)], **pipes))
            trainings[-1].stdout.readline()
            contenders[f"refresh {length}"] = partial(refresh, trainings[-1], Status(er.load(folder)))
            contenders[f"first {length}"] = partial(first_look, folder)
        times = interleaved(contenders, 15)
        for training in trainings:
            training.communicate()

    def cell(what: str, length: int) -> str:
        name = f"{what} {length}"
        return f"{statistics.median(times[name]) * 1e3:.0f} ms, {ratio(times, name, f'{what} {LENGTHS[0]}'):.2f} times"

    rows = [[f"{length:,}", cell("refresh", length), cell("first", length)] for length in LENGTHS]
    print_table(["After so many steps", "A refresh", "The first look"], rows)
