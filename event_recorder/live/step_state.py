"""What a step begins with: enough to repeat its forward and backward passes."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from event_recorder.errors import RecorderError
from event_recorder.identity import is_a
from event_recorder.introspect.ignite.checkpoints import ROLES
from event_recorder.introspect.ignite.handlers import step_function
from event_recorder.introspect.torch.models import instances, reachable
from event_recorder.introspect.torch.modules import buffers_of, is_training, parameters_in, parts_of, slots_of
from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.tensors import is_sharded, unobserved
from event_recorder.live.packing import Types, as_plain, copy_of, pack, unpack
from event_recorder.probes.run import Run

#: A state, as it is saved. It holds only what `torch.load(weights_only=True)` opens.
State = dict[str, Any]
#: By model, and then by name.
Tensors = dict[str, dict[str, torch.Tensor | None]]

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
#: Stands for a model in `Tensors`, and holds the parameters that only an optimizer has.
_LOOSE = "(optimizers)"


class StepState:
    """Reads and sets the state of one run's step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        found = reachable(step_function(run.engine), run.engine, (*_GENERATORS, *ROLES["scaler"]))
        #: The generators and scalers that the step can reach.
        self._others = [thing for _, thing in found]

    @unobserved
    def before(self) -> State:
        """All but the parameters, which as a rule stay as they are until an optimizer steps."""
        run = self._run
        modules = {name: [part.module for part in parts_of(model)] for name, model in run.models}
        rng = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": pack(np.random.get_state())}
        rng["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return {
            "engine": run.name,
            "epoch": int(run.epoch),
            "iteration": int(run.iteration),
            "counters": [_numbers_in(vars(each.engine.state)) for each in run.outwards()],
            "batch": pack(run.engine.state.batch),
            "buffers": {name: {key: copy_of(each) for key, each in buffers_of(model)} for name, model in run.models},
            "training": {name: list(map(is_training, own)) for name, own in modules.items()},
            "rng": rng,
            "others": [pack(_state_of(thing)) for thing in self._others],
        }

    @unobserved
    def parameters(self) -> Tensors:
        return {model: {key: copy_of(each) for key, each in own.items()} for model, own in self._live().items()}

    def trainable(self) -> dict[str, list[str]]:
        return {model: [key for key, each in own.items() if each.requires_grad] for model, own in self._live().items()}

    def is_sharded(self) -> bool:
        return any(is_sharded(each) for own in self._live().values() for each in own.values())

    def _live(self) -> dict[str, dict[str, torch.Tensor]]:
        models = self._run.models
        found = {name: {slot.name: slot.tensor for slot in slots_of(name, model)} for name, model in models}
        known = {id(tensor) for own in found.values() for tensor in own.values()}
        held = [each for optimizer in models.optimizers for each in parameters_of(optimizer)]
        loose = {str(index): each for index, each in enumerate(held) if id(each) not in known}
        return found | ({_LOOSE: loose} if loose else {})

    def restore(self, saved: State, types: Types) -> None:
        """Raises `RecorderError` if the script's models are not the saved ones."""
        run = self._run
        for name in saved["parameters"].keys() - self._live().keys():
            run.models.add(_modules_called(name))
        self.load_parameters(saved["parameters"])
        for name, model in run.models:
            _load(name, dict(buffers_of(model)), saved["buffers"].get(name, {}))
            for part, training in zip(parts_of(model), saved["training"].get(name, ()), strict=False):
                part.module.training = training
        for name, own in self._live().items():
            for key, parameter in own.items():
                parameter.grad, parameter.requires_grad = None, key in saved["trainable"].get(name, ())
        for each, counters in zip(run.outwards(), saved["counters"], strict=False):
            vars(each.engine.state).update(counters)
        run.engine.state.batch = unpack(saved["batch"], types)
        for thing, state in zip(self._others, saved["others"], strict=False):
            _set_state(thing, unpack(state, {}))
        rng = saved["rng"]
        torch.set_rng_state(rng["torch"])
        random.setstate(rng["python"])
        np.random.set_state(unpack(rng["numpy"], {}))
        if rng["cuda"] and torch.cuda.is_available():
            torch.cuda.set_rng_state_all(rng["cuda"][: torch.cuda.device_count()])

    def load_parameters(self, saved: Tensors, only: set[int] | None = None) -> None:
        """`only` holds the ids of the parameters to set."""
        live = self._live()
        for name in saved.keys() | live.keys():
            _load(name, live.get(name, {}), saved.get(name, {}), only)


def with_plain_values(state: State, parameters: Tensors) -> State:
    """The state as `IGNITE_DEV_DEBUG_SAVE=nonfinite` documents it."""
    return {
        **{key: state[key] for key in ("engine", "epoch", "iteration")},
        "batch": as_plain(state["batch"]),
        "weights": parameters,
        "rng": state["rng"] | {"numpy": as_plain(state["rng"]["numpy"])},
    }


def _numbers_in(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if type(value) in (int, float, bool) and key != "output"}


def _modules_called(name: str) -> list[nn.Module]:
    """A model that the step does not lead to was found on the heap, and goes by its class."""
    found = [module for module in instances(nn.Module) if type(module).__name__ == name]
    return sorted(found, key=lambda module: len(parameters_in(module)))[-1:]


def _load(model: str, live: dict[str, torch.Tensor], saved: dict[str, Any], only: set[int] | None = None) -> None:
    for key, problem in _misfits(live, saved):
        raise RecorderError(f"the model no longer fits the saved weights: {model}.{key} {problem}")
    for key, tensor in live.items():
        if saved[key] is not None and (only is None or id(tensor) in only):
            tensor.data.copy_(saved[key])


def _misfits(live: dict[str, torch.Tensor], saved: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from ((key, "is gone") for key in saved if key not in live)
    yield from ((key, "was not saved") for key in live if key not in saved)
    for key, tensor in live.items():
        if nn.parameter.is_lazy(tensor):
            yield key, "is lazy, and has no shape before the first step"
        elif saved[key] is not None and saved[key].shape != tensor.shape:
            yield key, f"has the shape {list(tensor.shape)}, and was saved with {list(saved[key].shape)}"


def _state_of(thing: Any) -> object:
    if is_a(thing, np.random.Generator):
        return thing.bit_generator.state
    if is_a(thing, random.Random):
        return None if is_a(thing, random.SystemRandom) else thing.getstate()
    return thing.state_dict() if isinstance(thing, ROLES["scaler"]) else thing.get_state()  # type: ignore[attr-defined]


def _set_state(thing: Any, state: Any) -> None:
    if state is None or (type(state) is dict and not state):
        return
    if is_a(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif is_a(thing, random.Random):
        thing.setstate(state)
    elif isinstance(thing, ROLES["scaler"]):
        thing.load_state_dict(state)  # type: ignore[attr-defined]
    else:
        thing.set_state(state)
