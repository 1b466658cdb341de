import random
import subprocess

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, CosineAnnealingScheduler, create_lr_scheduler_with_warmup
from torch import nn
from torch.optim import lr_scheduler

import event_recorder as er
from event_recorder.compare.repository import Checkout
from event_recorder.views.settings import Subject
from tests.support import TRAINING, recorded

DATA = [(x, x.sum(1, keepdim=True)) for x in torch.randn(5, 8, 4, generator=torch.Generator().manual_seed(0))]


def build(seed=0, width=8, dropout=0.0, noise=lambda: 0.0, gamma=0.9, kind=torch.optim.AdamW, **settings):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, 1))
    optimizer = kind(model.parameters(), **{"lr": 0.01, **settings})
    scheduler = lr_scheduler.StepLR(optimizer, 2, gamma)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch[0] + noise()), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer = Engine(step)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    return trainer, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "trainer": trainer}


def train(prepare=lambda objects: None, epochs=6, **options):
    trainer, objects = build(**options)
    prepare(objects)
    trainer.run(DATA, epochs)
    return objects


def causes(a, b):
    difference = recorded(a).diff(recorded(b))
    assert not difference.identical
    return [(cause.kind, cause.message) for cause in difference.causes]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"weight_decay": 0.3}, ("optimizer", "AdamW weight_decay 0.01 -> 0.3")),
        ({"lr": 0.02}, ("optimizer", "AdamW lr 0.01 -> 0.02")),
        ({"kind": torch.optim.SGD}, ("optimizer", "AdamW -> SGD")),
        ({"gamma": 0.5}, ("scheduler", "StepLR gamma 0.9 -> 0.5")),
        ({"seed": 1}, ("rng", "torch's RNG differs from the start: seed 0 -> 1")),
        ({"width": 9}, ("weights", "model has other shapes")),
    ],
)
def test_one_change_is_one_cause(change, expected):
    assert causes(train, lambda: train(**change)) == [expected]


def test_a_generator_counts_only_if_it_is_used():
    def unseeded():
        np.random.seed()
        random.seed()
        train(noise=np.random.rand)

    assert causes(unseeded, unseeded) == [("rng", "NumPy's RNG differs from the start: it has another seed, or none")]


def test_a_draw_before_the_run_is_a_cause_only_for_want_of_a_better():
    def after_a_draw(**change):
        random.seed()
        random.random()
        train(**change)

    assert causes(after_a_draw, lambda: after_a_draw(lr=0.02)) == [("optimizer", "AdamW lr 0.01 -> 0.02")]


def test_a_seed_that_cannot_be_read_is_not_called_missing():
    def seeded(seed):
        random.seed(seed)
        train(noise=random.random)

    expected = "Python's RNG differs from the start: it has another seed, or none"
    assert causes(lambda: seeded(1), lambda: seeded(2)) == [("rng", expected)]


def test_weights_loaded_in_one_run():
    state = train()["model"].state_dict()
    found = causes(train, lambda: train(lambda objects: objects["model"].load_state_dict(state)))
    assert found == [("weights", "model differs from the start: state was loaded into it in B only")]


@pytest.mark.parametrize(
    ("forgotten", "options", "kind", "message"),
    [
        ("model", {}, "weights", "model differs after iteration 15: nothing was loaded into it"),
        ("optimizer", {"gamma": 1.0}, "optimizer", "AdamW has no history in B after iteration 15"),
        ("scheduler", {}, "scheduler", "StepLR has counted 3 calls in A and 0 in B after iteration 15"),
        (None, {"dropout": 0.2}, "rng", "torch's RNG differs after iteration 15: the run that was resumed"),
    ],
)
def test_what_a_resume_has_lost(forgotten, options, kind, message):
    saved = {name: part.state_dict() for name, part in train(epochs=3, **options).items()}

    def restore(objects):
        Checkpoint.load_objects({name: part for name, part in objects.items() if name != forgotten}, saved)

    ((found_kind, found),) = causes(lambda: train(**options), lambda: train(restore, **options))
    assert (found_kind, found[: len(message)]) == (kind, message)


def test_a_whole_resume_has_no_difference():
    saved = {name: part.state_dict() for name, part in train(epochs=3).items()}
    difference = recorded(train).diff(recorded(train, lambda objects: Checkpoint.load_objects(objects, saved)))
    assert difference.identical
    assert difference.causes == []


def test_an_evaluation_before_the_training_does_not_hide_where_it_was_resumed():
    def run(saved=None):
        trainer, objects = build()
        if saved:
            Checkpoint.load_objects(objects, saved)
        Engine(lambda engine, batch: None).run([0])
        trainer.run(DATA, 6)

    saved = {name: part.state_dict() for name, part in train(epochs=3).items()}
    assert recorded(run).diff(recorded(run, saved)).identical


def test_runs_that_leave_different_files_differ(tmp_path):
    def keeping(folder, files):
        def attach(objects):
            objects["trainer"].add_event_handler(Events.EPOCH_COMPLETED, Checkpoint(objects, folder, n_saved=files))

        return recorded(train, attach)

    assert keeping(tmp_path / "a", 1).diff(keeping(tmp_path / "b", 1)).identical
    difference = keeping(tmp_path / "c", 1).diff(keeping(tmp_path / "d", 2))
    assert (difference.what, difference.iteration) == ("checkpoint", 10)


def test_code_command_and_environment(script, tmp_path):
    source = TRAINING + "torch.use_deterministic_algorithms(len(sys.argv) > 1)\ntrainer.run(loader[START:])"
    script(source.replace("START", "0"), RUN="a")
    script(source.replace("START", "1"), "--exact", RUN="b")
    difference = er.load(tmp_path / "ignite_debug/a").diff(er.load(tmp_path / "ignite_debug/b"))
    assert list(map(str, difference.causes)) == [
        "code: the source of the script differs",
        "command: arguments (none) -> --exact",
        "environment: deterministic_algorithms False -> True",
    ]
    assert "--exact" in str(difference)


def test_a_correct_resume_after_a_warm_up_has_no_cause():
    def run(epochs, saved=None, data=DATA):
        trainer, objects = build(gamma=1.0)
        cosine = CosineAnnealingScheduler(objects["optimizer"], "lr", 0.01, 0.0, 30)
        objects["warm_up"] = create_lr_scheduler_with_warmup(cosine, 0.001, 4)
        trainer.add_event_handler(Events.ITERATION_STARTED, objects["warm_up"])
        if saved:
            Checkpoint.load_objects(objects, saved)
        trainer.run(data, epochs)
        return {name: part.state_dict() for name, part in objects.items()}

    saved = run(2)
    assert causes(lambda: run(4), lambda: run(4, saved, DATA[::-1])) == []


def test_the_tracked_files_that_differ_are_named(script, tmp_path, program):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run([program("git"), *identity, *words], cwd=tmp_path, check=True, capture_output=True)

    def run(name, start):
        script(source, RUN=name, env={"START": start})

    def code_causes(a, b):
        difference = er.load(tmp_path / "ignite_debug" / a).diff(er.load(tmp_path / "ignite_debug" / b))
        return [cause.message for cause in difference.causes if cause.kind == "code"]

    source = TRAINING + "trainer.run(loader[int(os.environ['START']):])"
    for name in ("config.yaml", "split.csv"):
        (tmp_path / name).write_text("old")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    run("first", "0")
    (tmp_path / "config.yaml").write_text("new")
    run("edited", "1")
    (tmp_path / "split.csv").write_text("new")
    git("commit", "-am", "second")
    run("second", "2")

    named = [code_causes(*pair) for pair in (("first", "edited"), ("first", "second"), ("edited", "second"))]
    assert [message.rpartition("): ")[2] for (message,) in named] == [
        "config.yaml",
        "config.yaml, split.csv",
        "split.csv",
    ]
    (tmp_path / ".git").rename(tmp_path / "moved")
    assert code_causes("first", "second")[0].startswith("the commits differ (git ")
    assert code_causes("first", "edited") == named[0]


def test_a_stored_commit_that_is_no_hash_never_reaches_git():
    assert Checkout.of({Subject("code", "git"): {"commit": "--output=file", "root": "/"}}) is None
