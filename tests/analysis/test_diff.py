import json
import time

import pytest
import torch
from ignite.engine import Events

from tests.checks.lab import Lab, Net, batches
from tests.support import recorded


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
    assert [(row["event"], round(row["a_s"], 3), round(row["b_s"], 3)) for row in difference.handler_times[:2]] == [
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
