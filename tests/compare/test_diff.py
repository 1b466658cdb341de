import io
import json
import shutil
import time

import pytest
import torch
from ignite.engine import Engine, Events

import event_recorder as er
from tests.checks.lab import Lab, Net, batches
from tests.support import TRAINING, idle, recorded


def experiment(change=lambda lab: None, data=None, epochs=2):
    lab = Lab()

    def score(engine):
        engine.state.metrics["score"], engine.state.elapsed = getattr(engine, "factor", 1.0), time.time()

    lab.add_event_handler(Events.ITERATION_STARTED(once=15), lambda: change(lab))
    lab.each_epoch(lab.validate, score).fit(epochs, data)


def other_batch(factor):
    data = batches()
    data[4].x.mul_(factor)
    return data


def steeper(lab):
    lab.net.head.bias.register_hook(lambda gradient: gradient * 2)


@pytest.fixture(scope="module")
def reference():
    return recorded(experiment)


def test_times_make_no_difference_but_are_reported(steady_clock):
    def run(rare, frequent):
        def save():
            lab.state.elapsed = rare
            time.sleep(rare)

        lab = Lab()
        lab.add_event_handler(Events.STARTED, lambda: time.sleep(9))
        lab.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(frequent))
        lab.each_epoch(save).fit(2)

    difference = recorded(run, 1.0, 0.3).diff(recorded(run, 2.0, 0.1))
    assert difference.identical
    # 24 calls that each save 0.2 s matter more than 2 that each lose 1 s, or a long one that stays as it was.
    assert [(row["event"], round(row["a_s"], 3), round(row["b_s"], 3)) for row in difference.times[:2]] == [
        ("ITERATION_COMPLETED", 0.3, 0.1),
        ("EPOCH_COMPLETED", 1.0, 2.0),
    ]


@pytest.mark.parametrize(
    ("options", "iteration", "what", "subject"),
    [
        ({"data": other_batch(1.001)}, 5, "batch", "batch.x"),
        ({"change": lambda lab: lab.net.head.bias.data.add_(1)}, 15, "output", "output.loss"),
        ({"change": lambda lab: lab.optimizer.param_groups[0].update(lr=0.01)}, 15, "learning rate", "SGD"),
        ({"change": steeper}, 15, "gradient", "head.bias"),
        ({"change": lambda lab: setattr(lab, "factor", 2.0)}, 24, "state", "metrics.score"),
        ({"change": lambda lab: lab.each_epoch(lambda: None)}, 24, "handler", "<lambda>"),
        ({"epochs": 3}, 24, "event", "COMPLETED"),
    ],
)
def test_the_first_difference(reference, cli, options, iteration, what, subject):
    other = recorded(lambda: experiment(**options))
    status, out, _ = cli("diff", reference.path, other.path, "--json")
    found = json.loads(out)
    assert (status, found["identical"], found["engine"]) == (1, False, "lab")
    assert (found["iteration"], found["what"], found["subject"]) == (iteration, what, subject)


def test_tolerances(reference, cli):
    other = recorded(lambda: experiment(data=other_batch(1 + 1e-6)))
    assert [cli("diff", reference.path, other.path, *options)[0] for options in ([], ["--rtol", "1e-3"])] == [1, 0]


@pytest.mark.parametrize("with_momentum", [True, False])
def test_a_resumed_run_is_aligned_on_iteration(with_momentum):
    def make():
        net = Net()
        return Lab(net, torch.optim.SGD(net.parameters(), 0.05, momentum=0.9))

    whole, earlier, lab = recorded(make().fit, 3), make(), make()
    earlier.fit(1)
    lab.net.load_state_dict(earlier.net.state_dict())
    lab.load_state_dict({**earlier.state_dict(), "max_epochs": 3})
    if with_momentum:
        lab.optimizer.load_state_dict(earlier.optimizer.state_dict())
    difference = whole.diff(recorded(lab.fit, 3))
    assert (difference.iteration, difference.what) == ((None, None) if with_momentum else (14, "output"))


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_a_batch_is_compared_whatever_its_keys(make):
    slow, fast = (recorded(lambda speed: Engine(idle).run([{"speed": make(speed)}]), speed) for speed in (1.0, 99.0))
    assert slow.diff(fast).subject == "batch.speed"


def test_an_output_named_like_a_time_is_left_out_only_as_a_plain_number_and_that_is_said():
    def compare(make):
        runs = [recorded(lambda x: Engine(lambda engine, batch: {"speed": make(x)}).run([0]), x) for x in (1.0, 2.0)]
        return runs[0].diff(runs[1])

    assert compare(torch.tensor).subject == "output.speed"
    assert repr(compare(float)).splitlines() == [
        "The runs are identical.",
        "Note: output not compared where it is named like a time: speed",
    ]


def test_state_is_compared_in_all_its_digits():
    def run(value):
        trainer = Engine(idle)
        trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer.state, "best", value))
        trainer.run([0])

    first, second = recorded(run, torch.tensor(0.5)), recorded(run, torch.tensor(0.5 + 1e-7))
    assert (first.diff(second).subject, first.diff(second).a) == ("best", "value 0.5")
    assert first.diff(second, rtol=1e-5).identical


def test_the_step_and_the_data_are_among_the_times_and_small_changes_are_not(steady_clock):
    def run(step, fetch, log):
        trainer = Engine(lambda engine, batch: time.sleep(step))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(log))
        trainer.run((time.sleep(fetch) for _ in range(20)), epoch_length=20)

    quick = recorded(run, 0.001, 0.03, 0.0001)
    assert repr(quick.diff(recorded(run, 0.051, 0.01, 0.0004))).splitlines()[2:] == [
        "Time per call changed most in:",
        "  step (trainer): 1.0 ms -> 51.0 ms",
        "  data fetch (trainer): 30.0 ms -> 10.0 ms",
    ]
    assert quick.diff(recorded(run, 0.001, 0.033, 0.0001)).times == []


JOB = f"""{TRAINING}
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
loader = [(x + rank, y) for x, y in loader]
if sys.argv[1] == "synchronised":
    model = nn.parallel.DistributedDataParallel(model)
@trainer.on(Events.ITERATION_COMPLETED)
def remember(engine):
    engine.state.last = engine.state.output["loss"]
if rank == 0:
    evaluator = Engine(lambda engine, batch: None)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
trainer.run(loader, 2)
dist.destroy_process_group()
"""


def test_a_save_to_a_buffer_leaves_no_file_to_differ_in():
    def recorded(*saves):
        trainer = Engine(lambda engine, batch: None)
        for save in saves:
            trainer.add_event_handler(Events.COMPLETED, save)
        with er.record() as recording:
            trainer.run([0])
        return recording

    weights = torch.nn.Linear(1, 1).state_dict()
    assert recorded(lambda: torch.save(weights, io.BytesIO())).diff(recorded(), ignore=["handler"]).identical


def test_ranks(job, cli, tmp_path):
    runs = {}
    for mode in ("synchronised", "apart"):
        job(JOB, mode, DIR=mode)
        runs[mode] = er.load(tmp_path / mode)
    healthy = runs["synchronised"]

    status, out, _ = cli("diff", healthy.path, "--ranks", 0, 1, "--ignore", "batch")
    assert (status, out.splitlines()[2]) == (0, "The runs are identical.")
    assert "engine not compared where only one of the ranks has it: evaluator" in out
    parted = runs["apart"].diff(runs["apart"], ranks=(0, 1), ignore=["batch"])
    assert (parted.what, parted.iteration) == ("gradient", 1)

    without_rank_0 = shutil.copytree(healthy.path, tmp_path / "copy")
    (process,) = [manifest.process for manifest in healthy.manifests if manifest.global_rank == 0]
    for path in list(without_rank_0.rglob(f"*{process}*")):
        path.unlink()
    found = json.loads(cli("diff", without_rank_0, healthy.path, "--json")[1])
    assert (found["what"], found["a"], found["b"]) == ("ranks", "1 (rank 1)", "2 (rank 0, 1)")


def test_a_slow_first_call_is_no_slowdown_in_a_shorter_run(steady_clock):
    def run(epochs):
        lab = Lab()
        lab.each_epoch(lambda: time.sleep(5 if lab.state.epoch == 1 else 1)).fit(epochs)

    whole = recorded(run, 4)
    assert [whole.diff(recorded(run, epochs)).times for epochs in (1, 2)] == [[], []]


def test_an_evaluators_own_model_is_named_with_the_evaluation_in_which_it_differs():
    def run(shift):
        lab, model = Lab(), Net()
        evaluator = Engine(lambda engine, batch: model(batch.x).sum().item())
        lab.add_event_handler(Events.ITERATION_COMPLETED(once=20), lambda: model.head.bias.data.add_(shift))
        lab.each_epoch(lambda: evaluator.run(batches(1))).fit(3)

    difference = recorded(run, 0).diff(recorded(run, 1))
    assert "at evaluator, iteration 1 (iteration 24 of the outermost engine)" in repr(difference)
    assert list(map(str, difference.causes)) == ["weights: evaluator's model differs after iteration 24"]
