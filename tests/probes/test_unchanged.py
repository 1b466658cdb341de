"""Programs that do the same recorded and not: none of their code is run for us, and their objects stay theirs."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickletools
import weakref

import cloudpickle
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, Dataset

import event_recorder as er
from tests.support import idle, needs, needs_torchscript, rows


def unchanged(program, **options):
    """Returns the recording, after checking that the program's result and the RNG's state do not depend on it."""
    torch.manual_seed(0)
    expected = program(), torch.rand(1).item()
    torch.manual_seed(0)
    with er.record(**options) as recording:
        assert (program(), torch.rand(1).item()) == expected
    assert recording.gaps() == []
    return recording


def as_step(function):
    return Engine(lambda engine, batch: function()).run([0]).output


def test_a_graph_too_deep_to_walk_is_cut_short_and_says_so(script, tmp_path):
    script("""
        import torch
        from ignite.engine import Engine
        first, last = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        model = torch.nn.ModuleList([first, last])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def step(engine, batch):
            hidden = model[0](batch)
            for _ in range(80_000):
                hidden = -hidden
            model[1](hidden).sum().backward()
            optimizer.step()
        Engine(step).run([torch.ones(2)])
    """)
    recording = er.load(tmp_path / "ignite_debug")
    assert "autograd graph" in rows(recording.blind_spots, "what")
    assert set(rows(recording.parameters, "in_graph")) == {True, None}  # None at the run's end


class Growing(Dataset):
    """Only running it tells its length, and that draws a random number."""

    def __init__(self):
        self.size = 4

    def __len__(self):
        torch.rand(1)
        return self.size

    def __getitem__(self, index):
        return torch.tensor(index)


@pytest.mark.parametrize("shuffle", [False, True])
def test_lengths_are_overheard_rather_than_asked_for(shuffle):
    def program():
        data, engine = Growing(), Engine(lambda engine, batch: batch.tolist())
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: setattr(data, "size", 8))
        return engine.run(DataLoader(data, 2, shuffle=shuffle), max_epochs=2).output

    calls = unchanged(program).dataloader_calls
    assert [list(lengths) for lengths in calls.query("call != 'next'").lengths] == [[2], [2], [4]]


def test_a_length_that_nobody_asks_for_stays_unknown():
    class Batches(Growing):
        def __iter__(self):
            return iter(range(3))

    calls = unchanged(lambda: Engine(idle).run(Batches(), epoch_length=3).iteration).dataloader_calls
    assert {tuple(lengths) for lengths in calls.lengths} == {(-1,)}


def test_only_the_loaded_fields_of_a_batch_are_read():
    @dataclasses.dataclass
    class Sample:
        label: torch.Tensor
        image: torch.Tensor = dataclasses.field(init=False)

        def __getattr__(self, name):
            return torch.rand(3)

    recording = unchanged(lambda: Engine(idle).run([Sample(torch.ones(2))]).iteration)
    assert rows(recording.tensors, "path") == ["label"]


def test_a_tensor_without_storage_has_a_shape_and_no_statistics():
    def offloaded():
        tensor = torch.ones(4096)
        tensor.untyped_storage().resize_(0)
        return tensor

    (output,) = unchanged(lambda: as_step(offloaded).shape).tensors.query("source == 'output'").itertuples()
    assert list(output.shape) == [4096]
    assert output.mean != output.mean


@pytest.mark.parametrize("as_keyword", [False, True])
@pytest.mark.parametrize("argument", [nn.Linear(1, 1), lambda backward=True: None], ids=["model", "closure"])
def test_an_optimizer_gets_the_very_object_that_it_was_given(recording, argument, as_keyword):
    class Returning(torch.optim.Optimizer):
        def step(self, closure):
            return closure

    optimizer = Returning(nn.Linear(1, 1).parameters(), {})
    assert as_step(lambda: optimizer.step(closure=argument) if as_keyword else optimizer.step(argument)) is argument
    assert len(recording.optimizer_steps) == 1


@pytest.mark.parametrize("key", ["output", "batch", "features"])
def test_what_a_handler_drops_from_the_state_is_freed_at_once(recording, key):
    def step(engine, batch):
        engine.state.features = torch.ones(3)
        return torch.ones(3)

    trainer, alive = Engine(step), []

    @trainer.on(Events.ITERATION_COMPLETED)
    def drop():
        reference = weakref.ref(getattr(trainer.state, key))
        trainer.state.output = trainer.state.batch = None
        del trainer.state.features
        alive.append(reference() is not None)

    trainer.run(torch.ones(3) for _ in range(1))
    assert alive == [False]
    changes = recording.state_changes.query("handler == 'drop' and key == @key")
    assert rows(changes, "before_text") == ["tensor(float32[3])"]


def test_a_handler_that_may_rebind_a_value_and_does_not_changes_nothing(recording):
    trainer = Engine(lambda engine, batch: torch.ones(3))

    @trainer.on(Events.ITERATION_COMPLETED)
    def sometimes():
        if trainer.state.iteration == 2:
            trainer.state.output = trainer.state.output * 2

    trainer.run(range(3))
    assert rows(recording.state_changes.query("handler == 'sometimes'"), "iteration", "key") == [(2, "output")]


def test_a_running_engine_is_copied_and_pickled_without_us(recording, monkeypatch):
    monkeypatch.setattr(Engine, "interrupt_resume_enabled", False)  # a generator cannot be copied
    trainer = Engine(idle)
    with trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: copies.append(copy.deepcopy(trainer))):
        copies, pickles = [], []
        trainer.run([1, 2])
    assert (copies[0]._process_function, list(copies[0]._dataloader_iter)) == (idle, [2])

    parts = lambda engine, batch: pickles.append(cloudpickle.dumps((engine._process_function, engine._dataloader_iter)))  # noqa: E731
    Engine(parts).run([1])
    assert not modules_of_ours(pickles[0])


def modules_of_ours(pickled):
    texts = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
    return [text for text in texts if text.startswith("event_recorder")]


def test_the_steps_signature_can_be_read_while_it_runs(recording):
    def step(engine, batch, scale=2):
        return list(inspect.signature(engine._process_function).parameters)

    assert Engine(step).run([0]).output == ["engine", "batch", "scale"]


def test_a_users_scheduler_class_is_pickled_without_our_patches(recording):
    class Halving(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [group["lr"] / 2 for group in self.optimizer.param_groups]

        def step(self):
            super().step()

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler = Halving(optimizer)
    as_step(lambda: (optimizer.step(), scheduler.step()))
    assert rows(recording.scheduler_steps, "before", "after") == [(0.5, 0.25)]
    assert not modules_of_ours(cloudpickle.dumps(scheduler))


@needs("torch", "2.3", "a function below `backward` that can be patched")
@needs_torchscript
def test_torchscript_still_knows_backward_and_grad():
    def differentiate(values):
        torch.autograd.backward([values.sum()])
        return torch.autograd.grad([(values * 2).sum()], [values])[0]

    unchanged(lambda: torch.jit.script(differentiate)(torch.ones(2, requires_grad=True)).tolist())


@needs("torch", "2.3", "`compile` leaves the optimizers' hooks in place")
def test_tracking_an_event_does_not_split_a_compiled_graph(recording):
    recorder = er.get_recorder()

    def total(values):
        recorder.track_event("summed")
        return values.sum()

    assert as_step(lambda: torch.compile(total, backend="eager", fullgraph=True)(torch.ones(2))) == 2
    total(torch.ones(2))
    assert recorder.count_events("summed") == 1


def test_a_tensor_subclass_and_a_mode_see_none_of_our_operations():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    class Logging(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(engine, batch):
            loss = nn.functional.mse_loss(model(batch), batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            return loss

        batches = [torch.ones(3, 2).as_subclass(Logged)] * 2
        seen.clear()
        with Logging():
            Engine(step).run(batches)
        return seen.copy()

    unchanged(program, level="all")


@pytest.mark.parametrize(
    "transform", [functools.partial(torch.func.vmap, randomness="same"), torch.func.grad, torch.inference_mode()]
)
def test_an_engine_inside_a_transform_or_inference_mode(transform):
    def evaluate(values):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
        return Engine(lambda engine, batch: model(batch).sum()).run([values.reshape(-1, 3)] * 2).output

    assert len(unchanged(lambda: transform(evaluate)(torch.ones(2, 3)).tolist()).steps) == 2


def test_short_lived_optimizers_share_a_few_searches_of_the_heap(recording, monkeypatch):
    searches = []
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or [])
    monkeypatch.setattr("event_recorder.probes.optim.optimizers.monotonic", lambda: 0.0)
    for _ in range(12):
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        as_step(lambda: (weight.sum().backward(), optimizer.step()))  # noqa: B023
    assert len(searches) <= 5
    assert len(recording.grad_stats) == 12
