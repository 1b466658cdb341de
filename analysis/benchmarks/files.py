"""How many files a long run makes, and how soon `where` answers for a large job."""

import json
import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from harness import measured_process, print_table
from ignite.engine import Engine, Events

import event_recorder as er
from event_recorder.storage import locks
from event_recorder.storage.folder import RunFolder
from event_recorder.storage.write import archive

RANKS = 1024
STEPS_A_SECOND = 10


def trainer_of(tensors: int) -> Engine:
    """Gradients are set by hand, as only their number matters here."""
    model = torch.nn.ParameterList(torch.randn(4) for _ in range(tensors))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=True)
    gradients = torch.zeros(tensors, 4)
    for parameter, gradient in zip(model, gradients, strict=True):
        parameter.grad = gradient

    def update(engine: Engine, batch: torch.Tensor) -> float:
        gradients.normal_()
        loss = (model[0] * batch).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    return Engine(update)


def files_an_hour() -> None:
    """A whole hour's steps, on a clock that each step moves on by a tenth of a second."""
    trainer = trainer_of(1000)

    def clock() -> float:
        return trainer.state.iteration / STEPS_A_SECOND

    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(archive, "monotonic", clock), er.record(folder) as recording:
            trainer.run(list(torch.randn(600 * STEPS_A_SECOND, 4)), max_epochs=6)
        assert recording.row_count("grad_stats") == 1000 * 3600 * STEPS_A_SECOND
        files = sum(path.is_file() for path in Path(folder).rglob("*"))
    print(f"\nAn hour of 1,000 tensors at {STEPS_A_SECOND} steps a second makes {files:,} files.")


def one_rank(folder: Path, tensors: int) -> tuple[Path, Path]:
    """A process as it is with a full-size journal that is nearly full, which is the worst case, and after its end."""
    trainer, hung = trainer_of(tensors), folder / "hung"

    @trainer.on(Events.ITERATION_COMPLETED(every=max(1, 500 // tensors)))
    def copy_when_nearly_full() -> None:
        (journal,) = recording.path.glob("_journals/*.journal")
        with journal.open("rb") as file:
            file.seek(1_900_000)
            if any(file.read(256)):
                shutil.copytree(recording.path, hung)
                trainer.terminate()

    with er.record(folder / "runs") as recording:
        trainer.run(list(torch.randn(100, 4)), max_epochs=1000)
    return hung, recording.path


def as_job(rank: Path, job: Path) -> RunFolder:
    """That process's files, linked once for each rank."""
    (manifest,) = rank.glob("manifest-*.json")
    stated = json.loads(manifest.read_text())
    files = [path.relative_to(rank) for path in rank.glob(f"*/{stated['process']}*")]
    for path in files:
        (job / path).parent.mkdir(parents=True, exist_ok=True)
    for number in range(RANKS):
        name = f"rank{number}"
        own = stated | {"process": name, "global_rank": number, "world_size": RANKS}
        RunFolder(job).manifest(name).write_text(json.dumps(own))
        for path in files:
            place = shutil.copy if path.suffix == ".lock" else os.link
            place(rank / path, job / path.with_name(path.name.replace(stated["process"], name)))
    return RunFolder(job)


def where() -> Iterator[list[str]]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for tensors in (6, 1000):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as open_files:
            hung, ended = (as_job(rank, Path(folder, f"job-{rank.name}")) for rank in one_rank(Path(folder), tensors))
            for lock in hung.journal_folder.glob("*.lock"):
                locks.hold(open_files.enter_context(lock.open("r+b")).fileno())
            cells = [f"{tensors:,} tensors"]
            for job in (hung, ended):
                runs = sorted(measured_process("-m", "event_recorder", "where", job.path) for _ in range(3))
                cells.append("{:.1f} s, {:.0f} MB".format(*runs[1]))
            yield cells


def main() -> None:
    print_table([f"`where` on {RANKS:,} ranks", "Hung", "Ended"], where())
    files_an_hour()
