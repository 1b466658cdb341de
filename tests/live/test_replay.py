"""Saving an incident and replaying it, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import event_recorder as er
from event_recorder import analysis
from event_recorder.cli.signals import Exit
from event_recorder.live.sample_losses import sample_losses
from event_recorder.live.sample_order import sample_order
from tests.support import needs_cpu_scaler, needs_torchscript

#: A shuffled, augmented run. In its fourth epoch the sample 77 is read wrongly, in the way that the argument says.
DATA = """
import dataclasses, random, sys, typing, numpy as np, torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from torch import nn
torch.manual_seed(0), np.random.seed(0), random.seed(0)
X = torch.randn(192, 6)
Y = (X[:, 0] + X[:, 1] > 0).long()

class Samples(torch.utils.data.Dataset):
    epoch = 0
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        x, y = X[index] + 0.05 * torch.randn(6), Y[index]
        if index == 77 and self.epoch == 4:
            x, y = {"spike": (-300 * x, y), "nan": (x * np.nan, y), "crash": (x, y + 5)}[sys.argv[1]]
        return x, y

samples = Samples()
options = dict(batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
skip = nn.Linear(6, 2)
optimizer = torch.optim.Adam([*model.parameters(), *skip.parameters()], 0.02)
generator = np.random.default_rng(1)

def loss_of(x, y):
    noisy = x * (1 + 0.01 * (np.random.randn() + random.random() + generator.normal()))
    return nn.functional.cross_entropy(model(x) + skip(noisy), y)

def step(engine, batch):
    optimizer.zero_grad()
    loss = loss_of(*batch)
    loss.backward()
    optimizer.step()
    return loss.item()
"""
RUN = """
trainer = Engine(step)
trainer.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(samples, "epoch", trainer.state.epoch))
saver = Checkpoint({"model": model}, DiskSaver("checkpoints"), n_saved=1)
trainer.add_event_handler(Events.ITERATION_COMPLETED(every=24) | Events.STARTED, saver)
print("set up")
try:
    trainer.run(torch.utils.data.DataLoader(samples, **options), 5)
finally:
    torch.save(model.state_dict(), "last.pt")
    print([weight.sum().item() for weight in model.parameters()])
"""
ACCUMULATION = """
def step(engine, batch):
    loss = loss_of(*batch)
    (loss / 3).backward()
    if engine.state.iteration % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()
"""
AMP = """
scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_interval=10)
def step(engine, batch):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(*batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
TWO_OPTIMIZERS = """
first = torch.optim.Adam(model[-1].parameters(), 0.01)
second, one_step = optimizer, step
def step(engine, batch):
    first.zero_grad()
    model(batch[0].clamp(-3, 3)).square().mean().backward()
    first.step()
    return one_step(engine, batch)
"""
OWN_TYPES = """
class Pair(typing.NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
@dataclasses.dataclass(frozen=True)
class Batch:
    parts: dict
    device: torch.device = torch.device("cpu")
    def unpack(self):
        return self.parts["pair"].x.to(self.device.type), self.parts["pair"].y
options["collate_fn"] = lambda own: Batch({"pair": Pair(*torch.utils.data.default_collate(own)), "names": ["a"]})
one_step = step
def step(engine, batch):
    return one_step(engine, batch.unpack())
"""


@pytest.fixture
def replay(cli, warm, tmp_path, monkeypatch):
    """Replay train.py, in a fork of the warm interpreter. Returns the exit status, stdout and stderr."""

    def launch(command, variables, stdout):
        (done,) = warm.run(command[1:], tmp_path, [variables | {"IGNITE_DEV_DEBUG_STRICT": "1"}])
        print(done.stderr, end="", file=sys.stderr)
        return Exit(done.returncode, None)

    monkeypatch.setattr("event_recorder.cli.replay.launch", launch)
    monkeypatch.chdir(tmp_path)
    return lambda argument, *options: cli("replay", *options, "--", "python", "train.py", argument)


def as_json(replayed):
    status, out, err = replayed
    assert status == 0, out + err
    return json.loads(out)


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*.pt")}


def test_a_spike_is_found_replayed_and_ranked_first_and_no_checkpoint_is_touched(script, tmp_path, capfd, monkeypatch):
    from event_recorder.cli import main

    source = DATA + "options |= {'num_workers': 2, 'multiprocessing_context': 'fork'}" + RUN
    saving = script(source, "spike", SAVE="incidents")
    recording = er.load(tmp_path / "ignite_debug")
    (finding,) = recording.check(["slow-data"]).problems
    assert (finding.kind, (finding.iteration - 1) // 24 + 1) == ("spike", 4)
    assert finding.hint.endswith(f"--iteration {finding.iteration} -- python train.py spike")

    before = files_in(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["replay", "--json", "--", sys.executable, "train.py", "spike"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)
    loss = analysis.iterations(recording).loss[finding.iteration - 1]
    assert (found["iteration"], found["reproduced"]) == (finding.iteration, True)
    assert found["recorded_loss"] == found["replayed_loss"] == loss
    assert found["samples"][0]["index"] == 77
    assert sum(sample["loss"] for sample in found["samples"]) / 8 == pytest.approx(loss, rel=1e-5)
    assert "set up" in err
    assert "set-up runs again" in err
    assert files_in(tmp_path) == before

    next((tmp_path / "checkpoints").iterdir()).unlink()
    assert script(source, "spike", on=None).stdout == saving.stdout


def test_a_nan_is_traced_to_its_sample_through_batch_norm(script, replay):
    script(DATA + RUN, "nan", SAVE="incidents")
    status, out, _ = replay("nan")
    assert status == 0
    assert out.split("index")[1].splitlines()[1].split() == ["77", "nan", "its", "input", "is", "not", "finite"]
    assert "first here" in out
    assert "usual std" in out


def test_a_crash_is_reproduced(script, replay):
    script(DATA + RUN, "crash", SAVE="incidents", status=1)
    status, out, _ = replay("crash")
    assert (status, "it raised the same error" in out) == (0, True)
    assert "in loss_of" in out
    assert "is out of bounds" in out


@pytest.mark.parametrize(
    "variant",
    [ACCUMULATION, pytest.param(AMP, marks=needs_cpu_scaler), TWO_OPTIMIZERS, OWN_TYPES],
    ids=["accumulation", "amp", "two optimizers", "own types"],
)
def test_other_steps_reproduce_to_the_bit(script, replay, variant):
    script(DATA + variant + RUN, "spike", SAVE="incidents")
    found = as_json(replay("spike", "--json"))
    assert found["reproduced"]
    assert found["recorded_loss"] == found["replayed_loss"] > 1
    assert found["samples"][0]["index"] == 77


def test_an_evaluators_step_is_reached_without_training(script, replay, tmp_path):
    source = (
        DATA
        + """
def predict(engine, batch):
    model.eval()
    return nn.functional.cross_entropy(model(batch[0]), batch[1]).item()
def counted(engine, batch):
    open("steps", "a").write(".")
    model.train()
    return step(engine, batch)
trainer, evaluator = Engine(counted), Engine(predict)
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: print(f"{trainer.state.output:.3f}"))
@trainer.on(Events.EPOCH_COMPLETED(every=2))
def validate():
    samples.epoch = trainer.state.epoch
    evaluator.run(torch.utils.data.DataLoader(samples, 8))
    samples.epoch = 0
trainer.run(torch.utils.data.DataLoader(samples, **options), 5)
"""
    )
    script(source, "nan", SAVE="incidents")
    found = as_json(replay("nan", "--json", "--engine", " Evaluator"))
    assert (found["iteration"], found["reproduced"], found["samples"][0]["index"]) == (10, True, 77)
    assert len((tmp_path / "steps").read_text()) == 5 * 24


def test_a_monai_workflow(script, replay):
    pytest.importorskip("monai")
    source = """
import monai, torch
from ignite.engine import Events
from monai.transforms import Compose, EnsureTyped, Lambdad, RandFlipd, RandGaussianNoised
monai.utils.set_determinism(0)
images = torch.rand(96, 1, 8, 8)
data = [{"image": image, "label": (image > 0.5).float()} for image in images]
transform = Compose([EnsureTyped(["image", "label"]), RandGaussianNoised("image"), RandFlipd(["image", "label"])])
loader = monai.data.DataLoader(monai.data.Dataset(data, transform), batch_size=4, shuffle=True)
net = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 1), torch.nn.Dropout(0.1), torch.nn.Conv2d(4, 1, 1))
optimizer, loss = torch.optim.Adam(net.parameters(), 0.05), torch.nn.BCEWithLogitsLoss()
saver = monai.handlers.CheckpointSaver("checkpoints", {"net": net}, save_interval=1, save_final=True)
trainer = monai.engines.SupervisedTrainer("cpu", 4, loader, net, optimizer, loss, train_handlers=[saver])
trainer.add_event_handler(monai.engines.IterationEvents.LOSS_COMPLETED, lambda: trainer.state.batch["image"].meta)
trainer.on(Events.EPOCH_STARTED(once=4))(lambda: data[77]["image"].mul_(-300))
trainer.run()
"""
    script(source, "spike", SAVE="incidents")
    found = as_json(replay("spike", "--json"))
    assert (found["reproduced"], found["samples"][0]["index"]) == (True, 77)


SET_UP_WITH_FILES = """
import os, shutil, tempfile
tempfile.TemporaryFile(dir=".")
with tempfile.TemporaryDirectory() as folder:
    X.numpy().tofile(f"{folder}/train.bin")
    torch.save(X, f"{folder}/x.pt")
    X = torch.load(f"{folder}/x.pt")
torch.save(Y, "y.tmp")
os.replace("y.tmp", "y.pt")
Y = torch.load("y.pt")
with tempfile.NamedTemporaryFile(suffix=".pt") as file:
    torch.save(X, file.name)
    X = torch.load(file.name)
shutil.rmtree("plots", ignore_errors=True)
shutil.rmtree("logs.old", ignore_errors=True)
if os.path.exists("logs"):
    os.rename("logs", "logs.old")
    os.remove("latest")
os.mkdir("logs")
os.symlink(tempfile.mkdtemp(dir="."), "latest")
log, notes = open("history.csv", "w"), open("logs/notes", "w")
"""
RESULTS = """
print("epoch,loss", file=log, flush=True)
print("done", file=notes, flush=True)
os.mkdir("plots")
open("plots/loss.svg", "w").write("<svg/>")
os.remove("y.pt")
"""


def test_a_set_up_may_make_and_clear_files_and_the_runs_own_are_as_they_were(script, replay, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    script(DATA + SET_UP_WITH_FILES + RUN + RESULTS, "spike", SAVE="incidents")
    before, latest = contents(), (tmp_path / "latest").readlink()
    assert before[tmp_path / "history.csv"]
    assert as_json(replay("spike", "--json"))["reproduced"]
    assert contents() == before | {tmp_path / "logs.old" / "notes": b"done\n"}
    assert (tmp_path / "latest").readlink() == latest


@pytest.mark.parametrize(
    "save",
    [
        "save_file(skip.state_dict(), 'model.safetensors')",
        pytest.param("torch.jit.save(torch.jit.script(skip), 'model.safetensors')", marks=needs_torchscript),
    ],
)
def test_a_checkpoint_from_native_code_is_not_written_over_at_the_start(script, replay, tmp_path, save):
    pytest.importorskip("safetensors")
    handler = f"trainer.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lambda: {save})\n"
    run = RUN.replace("saver = ", f"from safetensors.torch import save_file\n{handler}saver = ")
    script(DATA + run, "spike", SAVE="incidents")
    trained = (tmp_path / "model.safetensors").read_bytes()
    assert as_json(replay("spike", "--json"))["reproduced"]
    assert (tmp_path / "model.safetensors").read_bytes() == trained


@pytest.mark.parametrize(
    "change", ["open('last.pt', 'ab')", "os.remove('last.pt')", "torch.save(X, 'new'); os.replace('new', 'last.pt')"]
)
def test_a_script_that_changes_a_checkpoint_by_hand_is_stopped(script, replay, tmp_path, change):
    script(DATA + RUN, "spike", SAVE="incidents")
    before = files_in(tmp_path)
    (tmp_path / "train.py").write_text(f"{DATA}import os; {change}{RUN}")
    status, _, err = replay("spike")
    assert (status, "about to change" in err, files_in(tmp_path)) == (2, True, before)


def test_what_stands_in_the_way_gets_one_line(script, replay, tmp_path):
    def problem(source, *options):
        (tmp_path / "train.py").write_text(source)
        status, out, err = replay("spike", *options)
        assert (status, out) == (2, "")
        return err.splitlines()[-1]

    script(DATA + RUN.replace('"checkpoints"', '"first"'), "spike")
    assert "IGNITE_DEV_DEBUG_SAVE=incidents python train.py spike" in problem(DATA + RUN)
    script(DATA + RUN, "spike", SAVE="incidents")
    assert "these were: iteration" in problem(DATA + RUN, "--iteration", "1")
    assert "model.0.weight has the shape [32, 6]" in problem((DATA + RUN).replace("16", "32"))
    assert "before it reached a step of trainer" in problem(DATA)
    before = files_in(tmp_path)
    assert "about to change" in problem(DATA + "import shutil; shutil.rmtree('checkpoints')" + RUN)
    assert files_in(tmp_path) == before

    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    for path in tmp_path.rglob("incident_*.pt"):
        torch.save({"batch": Trap()}, path)
    assert "is not a saved incident" in problem(DATA + RUN)
    assert not (tmp_path / "sprung").exists()


def test_a_changed_step_is_not_said_to_reproduce(script, replay, tmp_path):
    script(DATA + RUN, "spike", SAVE="incidents")
    (tmp_path / "train.py").write_text(DATA.replace("0.01 *", "0.02 *") + RUN)
    status, out, _ = replay("spike")
    assert (status, "Did not reproduce" in out) == (1, True)


def test_the_debugger_stops_in_the_users_step(script, tmp_path):
    script(DATA + RUN, "spike", SAVE="incidents")
    command = [sys.executable, "-m", "event_recorder", "replay", "--pdb", "--", sys.executable, "train.py", "spike"]
    typed = "p batch[0].abs().max().item() > 50\nc\n"
    done = subprocess.run(command, cwd=tmp_path, input=typed, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert ")step()\n-> optimizer.zero_grad()\n(Pdb) True" in done.stdout


MANY = """
import os, torch
from ignite.engine import Engine
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], 0.0)
def step(engine, size):
    (weight * size).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
sizes = [size for leap in (10, 50, 20, 90, 30, 70, 15) for size in [1.0] * 199 + [float(leap)]]
"""


def test_the_first_and_the_worst_few_are_kept(script, tmp_path):
    script(MANY + "Engine(step).run(sizes)", SAVE="incidents")
    found = analysis.incidents(er.load(tmp_path / "ignite_debug"))
    assert list(found[found.saved.notna()].value) == [10, 50, 90, 70]
    assert len(list(tmp_path.rglob("incident_*"))) == 2 * 4


@pytest.mark.parametrize(("failure", "status"), [("raise OSError(28, 'No space')", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_a_full_disk_or_a_kill_while_saving_harms_nothing_else(script, tmp_path, failure, status):
    failing = f"def fail(*args):\n    {failure}\ntorch.serialization._save = fail\n"
    script(MANY + failing + "Engine(step).run(sizes)", SAVE="incidents", status=status)
    recording = er.load(tmp_path / "ignite_debug")
    assert len(recording.steps) == (200 if status else 1400)
    assert analysis.incidents(recording).saved.isna().tolist() == [True] * (1 if status else 7)


def test_each_rank_saves_its_own(job, tmp_path):
    job(MANY + "Engine(step).run(sizes[:200])", SAVE="incidents")
    found = analysis.incidents(er.load(tmp_path / "ignite_debug"))
    assert len(set(found.saved.dropna())) == 2


@pytest.mark.parametrize("augments", [False, True])
def test_a_collate_function_that_sorts_and_pads(augments):
    class Words(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.full([1 + index % 5], float(index)) + augments * torch.rand(1)

    def collate(words):
        return {"ids": torch.nn.utils.rnn.pad_sequence(sorted(words, key=len), batch_first=True)}

    loader = torch.utils.data.DataLoader(Words(), batch_sampler=[[9, 3, 5, 1]], collate_fn=collate)
    assert sample_order(loader, [9, 3, 5, 1], next(iter(loader))) == (None if augments else [5, 1, 3, 9])


def test_a_samples_own_loss_leaves_out_its_padding_and_a_penalty_on_the_weights():
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(5, 3), torch.randn(3, 4, 5)
    targets = torch.tensor([[0, 1, 2, 0], [1, -100, -100, -100], [2, 0, -100, -100]])

    def step():
        loss = cross_entropy(model(inputs).view(-1, 3), targets.view(-1))
        (loss + sum(weight.pow(2).sum() for weight in model.parameters())).backward()

    alone = [cross_entropy(model(x), y).item() for x, y in zip(inputs, targets, strict=True)]
    assert sample_losses(step, (inputs, targets), 3, 1) == pytest.approx(alone)


def test_time_steps_are_not_taken_for_samples():
    model, inputs, targets = torch.nn.Linear(5, 1), torch.randn(4, 4, 5), torch.randn(4, 4, 1)

    def step(time_first):
        x, y = (each.transpose(0, time_first) for each in (inputs, targets))
        (model(x) - y).square().mean().backward()

    assert len(sample_losses(lambda: step(0), (inputs, targets), 4, 1)) == 4
    assert sample_losses(lambda: step(1), (inputs, targets), 4, 1) is None


def test_outputs_that_are_written_over_unseen_are_kept_as_they_were(script, replay, tmp_path):
    set_up = """
import os, pyarrow, pyarrow.parquet
os.makedirs("logs", exist_ok=True)
def write_history(losses):
    pyarrow.parquet.write_table(pyarrow.table({"loss": losses}), "logs/history.parquet")
write_history([])
log, growing = open("log.csv", "a+"), open("growing.txt", "a")
log.truncate(0)
print("begun", file=growing, flush=True)
"""
    script(DATA + set_up + RUN + "write_history([0.5]); print(0.5, file=log, flush=True)", "spike", SAVE="incidents")
    before = {name: (tmp_path / name).read_bytes() for name in ("logs/history.parquet", "log.csv")}
    status, _, err = replay("spike")
    assert (status, "changed during the replay" in err) == (0, True)
    (kept,) = er.load().path.glob("saved/before_replay_*")
    files = (path for path in kept.rglob("*") if path.is_file())
    assert {path.relative_to(kept).as_posix(): path.read_bytes() for path in files} == before
    assert (tmp_path / "growing.txt").read_text() == "begun\n" * 2


def test_what_another_program_writes_during_a_replay_stays(script, replay, tmp_path):
    other_job = "import os; os.system('echo $$ > other.txt')\n"
    script(DATA + other_job + RUN, "spike", SAVE="incidents")
    before = (tmp_path / "other.txt").read_text()
    assert replay("spike")[0] == 0
    assert (tmp_path / "other.txt").read_text() != before


def test_the_spike_that_spoilt_the_weights_is_replayed_and_not_its_worse_effect(script, replay):
    source = """
import torch
from ignite.engine import create_supervised_trainer
torch.manual_seed(0)
x = torch.randn(800, 4)
y = x.sum(1, keepdim=True) + torch.randn(800, 1)
y[500] = 30
model = torch.nn.Linear(4, 1)
class Reckless(torch.optim.SGD):
    def step(self):
        super().step()
        if trainer.state.iteration == 63:
            model.weight.data += 1000
trainer = create_supervised_trainer(model, Reckless(model.parameters(), 0.05), torch.nn.MSELoss())
trainer.run(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8))
"""
    script(source, "x", SAVE="incidents")
    found = analysis.incidents(er.load()).set_index("iteration")
    assert found.value[64] > 100 * found.value[63]
    replayed = as_json(replay("x", "--json"))
    assert (replayed["iteration"], replayed["samples"][0]["index"]) == (63, 500)


def test_a_later_pass_that_differs_is_not_passed_over(script, replay):
    later_pass = """
one_step = step
def step(engine, batch):
    one_step(engine, batch)
    model(batch[0]).square().mean().backward()
"""
    script(DATA + later_pass + RUN, "spike", SAVE="incidents")
    status, out, _ = replay("spike")
    assert (status, "to the bit" in out, "later backward passes differ" in out) == (0, True, True)


def test_a_run_without_an_incident_is_not_told_to_save_them(script, replay):
    script(DATA + RUN.replace("**options), 5)", "**options), 1, epoch_length=10)"), "spike", SAVE="incidents")
    status, _, err = replay("spike")
    assert (status, "no step raised, turned non-finite or leapt" in err) == (2, True)
