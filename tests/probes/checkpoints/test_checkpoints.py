import gc
import io
import os
import pickle
import weakref
from functools import partial

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, ModelCheckpoint
from ignite.metrics import Accuracy, Average, Fbeta, Precision, Recall
from torch import nn

import event_recorder as er
from event_recorder.analysis import kept_checkpoints
from tests.checks.lab import Lab, Net
from tests.support import idle, recorded, rows


def scored(saver, *scores):
    engine = Engine(idle)
    engine.add_event_handler(
        Events.EPOCH_STARTED, lambda: engine.state.metrics.update(error=scores[engine.state.epoch - 1])
    )
    engine.add_event_handler(Events.EPOCH_COMPLETED, saver)
    engine.run([0], len(scores))


def by_error(engine):
    return -engine.state.metrics["error"]


def test_a_savers_decisions(tmp_path):
    saver = Checkpoint({"net": Net()}, tmp_path, score_function=by_error, score_name="fit")
    recording = recorded(scored, saver, 3.0, 4.0, 2.0)
    assert rows(recording.checkpoints, "action", "file", "score", "epoch") == [
        ("saved", "net_fit=-3.0000.pt", -3.0, 1),
        ("declined", None, -4.0, 2),
        ("removed", "net_fit=-3.0000.pt", None, 3),
        ("saved", "net_fit=-2.0000.pt", -2.0, 3),
    ]
    last = recording.checkpoints.iloc[-1]
    assert (last.score_source, last.score_negated, last.holds) == ("metrics.error", True, "model")
    assert rows(kept_checkpoints(recording), "folder", "file", "score", "iteration") == [
        (str(tmp_path), "net_fit=-2.0000.pt", -2.0, 3)
    ]


class FixedName(DiskSaver):
    """As MONAI's."""

    def __call__(self, checkpoint, filename, metadata=None):
        super().__call__(checkpoint=checkpoint, filename="model.pt", metadata=metadata)

    def remove(self, filename):
        super().remove(filename="model.pt")


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: Checkpoint({"net": Net()}, folder, n_saved=2, score_function=by_error),
        lambda folder: Checkpoint({"net": Net()}, FixedName(folder, atomic=False), score_function=by_error),
        lambda folder: Checkpoint({"net": Net()}, lambda state, name: torch.save(state, folder / name), n_saved=None),
        lambda folder: partial(ModelCheckpoint(folder, n_saved=3), to_save={"net": Net()}),
    ],
    ids=["two best", "fixed name", "own handler", "ModelCheckpoint"],
)
def test_the_kept_files_are_those_on_disk(make, tmp_path):
    (folder := tmp_path / "files").mkdir()
    recording = recorded(scored, make(folder), 3.0, 1.0, 4.0, 2.0, 0.5)
    assert sorted(kept_checkpoints(recording).file) == sorted(os.listdir(folder))


def test_files_that_the_script_renames_and_removes(tmp_path):
    def save(engine):
        torch.save(net.state_dict(), folder / "partial")
        os.replace(folder / "partial", folder / f"{engine.state.epoch}.pt")
        (folder / f"{engine.state.epoch - 2}.pt").unlink(missing_ok=True)

    (folder := tmp_path / "files").mkdir()
    net = Net()
    kept = kept_checkpoints(recorded(scored, save, 1, 2, 3, 4))
    assert rows(kept, "file", "epoch") == [("3.pt", 3), ("4.pt", 4)]


def test_weights_are_tied_to_the_iteration_that_made_them(tmp_path):
    with er.record() as recording:
        lab = Lab()
        lab.each_epoch(
            lambda: torch.save({"net": lab.net.state_dict(), "epoch": 1}, tmp_path / f"{lab.state.epoch}.pt")
        )
        lab.fit(3)
        served = Lab(nn.Sequential(Net()))
        served.net[0].load_state_dict(torch.load(tmp_path / "2.pt")["net"])
        served.validate()
    saved = recording.checkpoints.query("action == 'saved'")
    evaluated = recording.snapshots.query("kind == 'weights'").fingerprint.iloc[-1]
    assert saved.weights.nunique() == 3
    assert rows(saved[saved.weights == evaluated], "iteration", "holds", "keys") == [
        (24, "model, counter", "net, epoch")
    ]
    assert rows(recording.loads, "role", "file", "weights_after", "matched") == [("model", "2.pt", evaluated, 4)]


def test_each_part_of_a_checkpoint_is_known(tmp_path):
    with er.record() as recording:
        lab = Lab()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(lab.optimizer)
        objects = {"a": lab.net, "b": lab.optimizer, "c": scheduler, "d": lab}
        saver = Checkpoint(objects, tmp_path, include_self=True)
        lab.each_epoch(saver).fit(1)
        Checkpoint.load_objects({**objects, "checkpointer": saver}, saver.last_checkpoint)
    assert set(recording.checkpoints.holds) == {"model, optimizer, scheduler, engine, saver"}
    assert rows(recording.loads, "role") == ["model", "optimizer", "scheduler", "engine", "saver"]
    assert set(recording.loads.file) == {"checkpoint_12.pt"}


def test_samples_are_not_checkpoints(tmp_path):
    def step(engine, batch):
        torch.save({"image": torch.ones(3), "label": torch.ones(1), "weight": torch.ones(1)}, tmp_path / "patient.pt")
        torch.load(tmp_path / "patient.pt")
        pickle.loads(pickle.dumps(torch.ones(2)))

    assert recorded(Engine(step).run, [0]).checkpoints.empty


def test_a_load_in_every_step_is_thinned_out():
    source, target = Net(), Net()
    recording = recorded(Engine(lambda engine, batch: target.load_state_dict(source.state_dict())).run, range(100))
    assert rows(recording.loads, "iteration") == [*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96]


def test_patches_change_nothing_and_keep_nothing(tmp_path):
    originals = torch.save, torch.load, nn.Module.load_state_dict, Checkpoint.__call__, vars(Average)["compute"]
    net, bare, seen = Net(), io.BytesIO(), io.BytesIO()
    torch.save(net.state_dict(), bare)
    with er.record():
        torch.save(obj=net.state_dict(), f=seen)
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        with pytest.raises(RuntimeError, match="Missing key"):
            net.load_state_dict({})
        net.load_state_dict(state_dict=net.state_dict())
        metric, saver = Average(), Checkpoint({"net": net}, tmp_path / "files")
        metric.update(1.0)
        assert pickle.loads(pickle.dumps(vars(metric)["accumulator"])) == metric.compute() == 1
        scored(saver, 1.0)
        references = [weakref.ref(thing) for thing in (net, metric, saver)]
        del net, metric, saver
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
    assert seen.getvalue() == bare.getvalue()
    assert originals == (
        torch.save,
        torch.load,
        nn.Module.load_state_dict,
        Checkpoint.__call__,
        vars(Average)["compute"],
    )


def test_attached_metrics_say_which_way_is_better():
    with er.record() as recording:
        engine = Engine(lambda engine, size: (torch.eye(size, 2), torch.zeros(size, dtype=torch.long)))
        Accuracy().attach(engine, "accuracy")
        Fbeta(1, precision=Precision(average=False), recall=Recall(average=False)).attach(engine, "f1")
        engine.run([4, 4, 3], max_epochs=2)
    assert rows(recording.metric_objects, "name", "better") == [("accuracy", "higher"), ("f1", "higher")]
