"""The checkpoints that a recording lists are those on the disk."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from torch import nn

import event_recorder as er
from event_recorder.analysis import kept_checkpoints
from tests.support import TRAINING, idle, posix_only

MODEL = nn.Linear(2, 2)


def through_an_open_file(epoch):
    with open("last.tmp", "wb") as file:
        torch.save(MODEL.state_dict(), file)
    os.replace("last.tmp", "last.pt")


def through_a_temporary_file(epoch):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        torch.save(MODEL.state_dict(), file)
    os.replace(file.name, "last.pt")


def moved_to_another_folder(epoch):
    os.makedirs("runs/kept", exist_ok=True)
    torch.save(MODEL.state_dict(), "new.pt")
    shutil.move("new.pt", f"runs/kept/{epoch}.pt")


def rotated(epoch):
    with suppress(FileNotFoundError):
        os.replace("last.pt", "previous.pt")
    torch.save(MODEL.state_dict(), "last.pt")


def pruned(epoch):
    torch.save(MODEL.state_dict(), f"{epoch}.pt")
    Path(f"{epoch - 1}.pt").unlink(missing_ok=True)


def pruned_behind_a_saver(epoch):
    saver = DiskSaver("saved", require_empty=False)
    Checkpoint({"model": MODEL}, saver, filename_pattern=f"{epoch}.pt")(Engine(idle))
    Path(f"saved/{epoch - 1}.pt").unlink(missing_ok=True)


def failing_at_last(epoch):
    with suppress(Exception):
        torch.save({"model": MODEL.state_dict(), "extra": (lambda: 0) if epoch == 3 else None}, "last.pt")


def by_two_threads(epoch):
    def save(number):
        torch.save(MODEL.state_dict(), f"{number}.tmp")
        os.replace(f"{number}.tmp", f"{number}.pt")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, range(10 * epoch, 10 * epoch + 6)))


def is_sound(path):
    with suppress(Exception):
        return bool(torch.load(path))
    return False


@pytest.mark.parametrize(
    "save",
    [
        *(through_an_open_file, through_a_temporary_file, moved_to_another_folder),
        *(rotated, pruned, pruned_behind_a_saver, failing_at_last),
    ],
)
def test_the_list_matches_the_disk(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = Engine(idle)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: save(trainer.state.epoch))
    with er.record() as recording:
        trainer.run([0], max_epochs=3)
    listed = [Path(row.folder, row.file) for row in kept_checkpoints(recording).itertuples()]
    assert sorted(listed) == sorted(filter(is_sound, tmp_path.resolve().rglob("*.pt")))


def test_two_threads_may_save_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with er.record() as recording:
        by_two_threads(1)
    assert (recording.checkpoints.action.tolist().count("saved"), recording.gaps()) == (6, [])


@posix_only
def test_a_file_that_a_kill_has_emptied_is_not_listed(script, tmp_path):
    source = """
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)
@trainer.on(Events.EPOCH_COMPLETED)
def save():
    torch.save({"model": model.state_dict(), "extra": trainer.state.epoch == 2 and Fatal()}, "last.pt")
trainer.run(loader, 2)
"""
    script(TRAINING + source, status=-9)
    assert kept_checkpoints(er.load(tmp_path / "ignite_debug")).empty
