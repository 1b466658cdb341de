"""Random programs, recorded and not. Their objects count every access, so it shows if we run their code."""

import dataclasses
import itertools
import operator
import random
import warnings
from collections import Counter, UserDict

import numpy as np
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader

import event_recorder as er

accesses = Counter()
_SPECIAL = ("__len__", "__iter__", "__getitem__", "__contains__", "__eq__", "__hash__", "__repr__", "__bool__")


def counting(base):
    """A subclass that counts each attribute that is read and each special method that is called."""

    def special(name):
        def method(self, *args):
            accesses[base.__name__, name] += 1
            return getattr(base, name)(self, *args)

        return method

    def __getattribute__(self, name):
        accesses[base.__name__, name] += 1
        return base.__getattribute__(self, name)

    methods = {name: special(name) for name in _SPECIAL if getattr(base, name, None) is not None}
    return type(f"Counting{base.__name__}", (base,), {**methods, "__getattribute__": __getattribute__})


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor

    def __getitem__(self, key):
        return vars(self)[key]


class Pair:
    def __init__(self, x, y):
        self.parts = {"x": x, "y": y}
        self.x = x

    def __getitem__(self, key):
        return self.parts[key]


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        accesses["tensor", function.__name__] += 1
        return super().__torch_function__(function, types, args, kwargs)


class Samples:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        random.random()
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __iter__(self):
        return iter(self.items)


Dict, List, Tuple, Mapping, Text, Data = map(counting, (dict, list, tuple, UserDict, str, Samples))
CountedRecord, CountedPair = counting(Record), counting(Pair)
#: How to pack a batch, and the keys of its input and its target.
BATCHES = {
    "dict": (lambda x, y: Dict(x=x, y=y, name=Text("sample"), ids=List([1, 2, 3])), "xy"),
    "list": (lambda x, y: List([x, y]), (0, 1)),
    "tuple": (lambda x, y: Tuple((x, y)), (0, 1)),
    "mapping": (lambda x, y: Mapping(x=x, y=y), "xy"),
    "dataclass": (CountedRecord, "xy"),
    "object": (CountedPair, "xy"),
    "plain": (lambda x, y: (x, y), (0, 1)),
    "subclass": (lambda x, y: (x.as_subclass(Watched), y), (0, 1)),
}
LOADERS = {
    "list": list,
    "sequence": Data,
    "loader": lambda batches: DataLoader(Data(batches), batch_size=None, collate_fn=lambda batch: batch),
    "shuffled": lambda batches: DataLoader(Data(batches), 1, shuffle=True, collate_fn=lambda batch: batch[0]),
}
#: Starting a worker takes seconds, so this is tried once. What it is given must be pickled.
SPAWNED = {
    "spawned": lambda batches: DataLoader(
        batches,
        None,
        num_workers=1,
        worker_init_fn=random.seed,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3),
}


@dataclasses.dataclass
class Plan:
    batch: str
    loader: str
    optimizer: str
    closure: bool
    clips: bool
    output: str
    interruption: str | None
    at: int
    evaluates: bool
    reaches_in: bool


PLANS = st.builds(
    Plan,
    *(st.sampled_from(list(options)) for options in (BATCHES, LOADERS, OPTIMIZERS)),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["number", "tensor", "batch"]),
    st.sampled_from([None, "interrupt", "terminate", "raise", "swallow", "ctrl-c"]),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)


class LookAhead:
    """It is true while it has more batches."""

    def __init__(self, source):
        self.source, self.held = source, []

    def __next__(self):
        return self.held.pop() if self.held else next(self.source)

    def __bool__(self):
        if not self.held:
            self.held += itertools.islice(self.source, 1)
        return bool(self.held)


def reach_in(engine, insides):
    batches = engine._dataloader_iter
    insides.append((type(batches), bool(batches), operator.length_hint(batches), type(engine._process_function)))
    if engine.last_event_name == Events.ITERATION_COMPLETED and type(batches) is not LookAhead:
        engine._dataloader_iter = LookAhead(batches)


def play(plan):
    """Everything that a program could tell of its own run."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    accesses.clear()
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2))
    model.register_forward_hook(lambda *_: accesses.update(["forward hook"]))
    optimizer = OPTIMIZERS[plan.optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    pack, (inputs, targets) = BATCHES[plan.batch]
    data = (LOADERS | SPAWNED)[plan.loader]([pack(torch.randn(4, 3), torch.randint(2, (4,))) for _ in range(3)])
    losses, insides, ending = [], [], None

    def step(engine, batch):
        def closure():
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch[inputs]), batch[targets])
            if engine.state.iteration == plan.at and plan.interruption in ("raise", "swallow", "ctrl-c"):
                raise KeyboardInterrupt if plan.interruption == "ctrl-c" else ValueError("in the step")
            loss.backward()
            if plan.clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss

        if plan.closure or plan.optimizer == "lbfgs":
            loss = optimizer.step(closure)
        else:
            loss = closure()
            optimizer.step()
        scheduler.step()
        insides.append((type(engine._dataloader_iter), engine._process_function is step))
        losses.append(loss.item())
        return {"number": losses[-1], "tensor": Dict(loss=loss), "batch": batch}[plan.output]

    trainer, evaluator = Engine(step), Engine(lambda engine, batch: model(batch[inputs]))
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(trainer.state, "extra", Dict(a=List([1]))))
    if plan.reaches_in:
        for event in (Events.GET_BATCH_STARTED, Events.ITERATION_STARTED, Events.ITERATION_COMPLETED, Events.INTERRUPT):
            trainer.add_event_handler(event, reach_in, insides)
    if plan.evaluates:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data))
    if plan.interruption in ("interrupt", "terminate"):
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=plan.at), getattr(trainer, plan.interruption))
    if plan.interruption == "swallow":
        trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            trainer.run(data, max_epochs=2)
            if trainer.last_event_name == Events.INTERRUPT:
                trainer.run(data, max_epochs=2)
        except (ValueError, KeyboardInterrupt) as error:
            ending = repr(error)
    return {
        "accesses": dict(accesses),
        "losses": losses,
        "insides": insides,
        "weights": [tensor.tolist() for tensor in model.state_dict().values()],
        "rng": (torch.rand(1).item(), np.random.rand(), random.random()),
        "ending": (ending, trainer.state.iteration, torch.is_grad_enabled()),
        "warnings": [(str(warning.message), warning.filename, warning.lineno) for warning in warned],
    }


@settings(max_examples=60, phases=[Phase.explicit, Phase.generate])
@given(PLANS, st.sampled_from([None, "all"]))
@example(Plan("plain", "spawned", "adam", False, True, "number", "interrupt", 2, True, True), None)
def test_no_program_can_tell_that_it_is_recorded(plan, level):
    play(
        dataclasses.replace(plan, loader="list") if plan.loader in SPAWNED else plan
    )  # torch warns of some things once
    expected = play(plan)
    with er.record(level=level) as recording:
        found = play(plan)
    for aspect in expected:
        assert found[aspect] == expected[aspect], aspect
    assert recording.row_count("steps") >= len(expected["losses"])
