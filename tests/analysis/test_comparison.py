import json
import shutil
import sys

import pytest
import torch

import event_recorder as er
from event_recorder.analysis import compare, iterations
from tests.checks.lab import Lab, Net
from tests.support import recorded, validated_training


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    runs = {"slow": (2, 0.01, "--amp"), "long": (3, 0.5, "data=big"), "wild": (2, float("inf"), "--amp")}
    with pytest.MonkeyPatch.context() as patch:
        for name, (epochs, lr, option) in runs.items():
            patch.setattr(sys, "argv", ["train.py", "--epochs", str(epochs), "--device=cpu", option])
            recorded(validated_training, epochs, lr, directory=folder, name=name, tags=["toy", f"length={epochs}"])
    return folder


def test_compare_gives_results_tags_and_only_the_settings_that_differ(sweep):
    recordings = er.load_all(sweep)
    table = compare(recordings)
    assert table.index.tolist() == ["slow", "long", "wild"]
    assert table.iterations.tolist() == [16, 24, 16]
    assert table.loc["long", "loss"] == pytest.approx(iterations(recordings[1]).loss.tail(2).mean())
    assert table.loc["long", "accuracy"] == recordings[1].metrics.value.iloc[-1]
    assert (table.errors > 0).tolist() == [False, False, True]
    assert table.loc["wild", "findings"] == ", ".join(dict.fromkeys(f.kind for f in recordings[2].check().problems))
    assert table.length.tolist() == table["--epochs"].tolist() == table.max_epochs.tolist() == [2, 3, 2]
    assert table.lr.tolist() == [0.01, 0.5, float("inf")]
    assert (table.loc["slow", "--amp"], table.loc["long", "data"]) == (True, "big")
    assert not {"--device", "batch_size", "optimizer", "command"} & set(table.columns)


def test_settings_that_nobody_tagged_are_found():
    def run(optimizer, seed, scheduled, **settings):
        net = Net()
        torch.manual_seed(seed)
        lab = Lab(net, optimizer(net.parameters(), 0.01, **settings))
        if scheduled:
            scheduler = torch.optim.lr_scheduler.StepLR(lab.optimizer, 5)
            lab.each_epoch(lambda: scheduler.step())
        lab.fit(1)

    first = recorded(lambda: run(torch.optim.AdamW, 1, False, weight_decay=0.3), tags="seed=1")
    second = recorded(lambda: run(torch.optim.SGD, 2, True), tags="seed=2")
    table = compare([first, second], check=False)
    assert table.loc[:, "step_s":].drop(columns="step_s").to_dict("list") == {
        "seed": [1, 2],
        "optimizer": ["AdamW", "SGD"],
        "scheduler": ["none", "StepLR"],
        "weight_decay": [0.3, 0],
    }


def test_list_shows_the_same(sweep, cli):
    table = compare(er.load_all(sweep), check=False)
    listed = {run["name"]: run for run in json.loads(cli("list", sweep, "--json")[1])}
    assert list(listed) == ["wild", "long", "slow"]
    assert listed["long"]["loss"] == table.loc["long", "loss"]
    assert listed["long"]["tags"] == {"toy": "", "length": "3"}
    assert (listed["long"]["findings"], listed["wild"]["findings"][0]["severity"]) == ([], "error")
    line = cli("list", sweep, "--no-check")[1].splitlines()[2]
    assert all(
        text in line for text in ("long", "completed", "toy length=3", "lr=0.5", f"{listed['long']['loss']:.4g}")
    )


@pytest.mark.parametrize("damage", ['{"format_version": 99}', "{", '{"format_version": 1, "tags": {"a": []}}'])
def test_a_damaged_run_does_not_stop_the_rest(sweep, cli, tmp_path, damage, recwarn):
    copy = shutil.copytree(sweep, tmp_path / "copy")
    next(copy.glob("slow/manifest-*.json")).write_text(damage)
    assert compare(er.load_all(copy), check=False).loc["long", "iterations"] == 24
    status, out, _ = cli("list", copy, "--no-check")
    assert (status, [line.split()[0] for line in out.splitlines()[1:4]].count("long")) == (0, 1)
    assert "slow" in out


def test_a_name_that_is_used_again_leaves_the_earlier_recording_as_it_was(tmp_path):
    first, second = (recorded(validated_training, n, directory=tmp_path, name=" best ", tags={"n": n}) for n in (1, 2))
    assert (first.name, first.path) == ("best", second.path)
    assert compare({"a": first, "b": second}, check=False)[["n", "iterations"]].values.tolist() == [[1, 8], [2, 16]]
    assert er.load(tmp_path).tags == {"n": 2}


@pytest.mark.parametrize("options", [{"name": "../up"}, {"name": ""}, {"tags": 3}, {"tags": {"": 1}}], ids=repr)
def test_a_bad_name_or_tag_is_refused(options):
    with pytest.raises(er.SettingError), er.record(**options):
        pass


def settings_of(train):
    other = recorded(lambda: Lab(lr=7).fit(1))
    return compare([recorded(train), other], check=False).iloc[0]


@pytest.mark.parametrize(("runs", "peak"), [(8, 0.04), (2, 0.02)], ids=["a loop", "two stages"])
def test_the_rate_is_the_peak_of_the_last_training(runs, peak):
    def train():
        lab = Lab(lr=0.04)
        for _ in range(runs):
            lab.fit(1)
            lab.optimizer.param_groups[0]["lr"] /= 2

    assert settings_of(train).lr == peak


def test_the_settings_are_those_of_the_last_trainings_optimizers():
    def train():
        net = Net()
        first = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(first, 1)
        Lab(net, first).each_epoch(lambda: scheduler.step()).fit(1)
        Lab(net, torch.optim.SGD(net.parameters(), 0.03, weight_decay=0.5)).fit(1)

    assert settings_of(train).dropna().filter(regex="lr|momentum|decay|cheduler").to_dict() == {
        "lr": 0.03,
        "weight_decay": 0.5,
    }
    assert "4 parameters over 24 steps" in recorded(train).show()
