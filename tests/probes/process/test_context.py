import hashlib
import random
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine

import event_recorder as er
from event_recorder.stats.weights import weights_fingerprint
from tests.checks.lab import Lab
from tests.support import TRAINING, idle, recorded, rows


def facts(recording, kind):
    return {(row.subject, row.name): row.value for row in recording.context.itertuples() if row.kind == kind}


@pytest.mark.parametrize("dirty", [False, True])
def test_the_commit_and_the_sources(dirty, script, program, tmp_path):
    def git(*args):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output([program("git"), *identity, *args], cwd=tmp_path, text=True).strip()

    (tmp_path / "helper.py").write_text("")
    (tmp_path / "unused.py").write_text("")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(*command)
    (tmp_path / "helper.py").write_text("x = 1" if dirty else "")
    script(TRAINING + "import helper; trainer.run(loader)")
    code = facts(er.load(tmp_path / "ignite_debug"), "code")
    assert (code["git", "commit"], code["git", "dirty"]) == (git("rev-parse", "HEAD"), str(dirty))
    assert [name for subject, name in code if subject == "file"] == ["helper.py"] * dirty
    assert ("source", "unused") not in code
    for module, file in (("__main__", "train.py"), ("helper", "helper.py")):
        assert hashlib.sha256((tmp_path / file).read_bytes()).hexdigest().startswith(code["source", module])


def test_seeds_and_settings():
    with er.record() as recording:
        lab = Lab()
        scheduler = torch.optim.lr_scheduler.MultiStepLR(lab.optimizer, [1, 5])
        torch.manual_seed(3)
        lab.each_epoch(lambda: scheduler.step()).fit(3)
    assert facts(recording, "rng") == {("torch", "seed"): "3"}
    assert facts(recording, "environment")["torch", "threads"] == str(torch.get_num_threads())
    assert facts(recording, "scheduler")["MultiStepLR", "milestones"] == "[1, 5]"
    rates = recording.context.query("kind == 'optimizer' and name == 'lr'")
    assert [(epoch, float(value)) for epoch, value in rows(rates, "epoch", "value")] == [(1, 0.05), (2, 0.05 * 0.1)]


def test_snapshots_follow_what_changes_and_draw_nothing():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def run():
        lab = Lab()
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        lab.each_epoch(lambda: np.random.rand()).fit(2)

    run()
    expected = draws()
    snapshots = recorded(run).snapshots
    assert draws() == expected
    assert rows(snapshots.query("kind == 'weights'"), "moment") == [
        "run_start",
        "epoch_start",
        "epoch_start",
        "run_end",
    ]
    assert snapshots.groupby("subject").fingerprint.nunique().to_dict() == {
        "net": 3,
        "torch": 1,
        "NumPy": 3,
        "Python": 1,
        "SGD": 0,
    }


def test_very_short_epochs_are_thinned_out():
    snapshots = recorded(Engine(idle).run, [0], 130).snapshots.query("subject == 'torch' and moment == 'epoch_start'")
    assert rows(snapshots, "epoch") == [*range(1, 33), *range(34, 64, 2), *range(64, 129, 4)]


def test_each_recording_gets_the_context():
    engine = Engine(idle)
    for _ in range(40):
        engine.run([0])
    with er.record():
        engine.run([0])
        inner = recorded(engine.run, [0])
    assert ("torch", "threads") in facts(inner, "environment")


@given(st.lists(st.lists(st.integers(0, 40), max_size=3), min_size=1, max_size=4), st.randoms())
def test_a_fingerprint_depends_on_values_alone(shapes, chance):
    tensors = [torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in shapes]
    strided = [tensor.permute(*reversed(range(tensor.ndim))) if tensor.ndim else tensor for tensor in tensors]
    copies = [tensor.contiguous().double() for tensor in strided]
    chance.shuffle(copies)
    layout, values = weights_fingerprint(strided).split("-")
    assert weights_fingerprint(copies) == f"{layout}-{values}"
    other_layout, other_values = weights_fingerprint(tensor + 1e-3 for tensor in strided).split("-")
    assert other_layout == layout
    assert (other_values != values) == any(tensor.numel() for tensor in tensors)
