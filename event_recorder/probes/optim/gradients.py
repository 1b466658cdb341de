"""The `grad_stats` and `update_stats` tables: what an optimizer's step starts from, and what it adds."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from event_recorder.introspect.python.objects import attributes
from event_recorder.introspect.torch.optimizers import parameters_of
from event_recorder.introspect.torch.tensors import host_number, local_part, plain, unobserved
from event_recorder.probes.emit import emit
from event_recorder.probes.optim.optimizers import known_optimizer, names_of
from event_recorder.runtime.stream import Site
from event_recorder.stats.columns import MAX_ABS, MEAN, NONFINITE, NORM, PRESENT, SPARE, STD, Floats
from event_recorder.stats.numbers import Numbers, is_null
from event_recorder.stats.summary import measure
from event_recorder.storage.journal.records import NULL

#: `requires_grad`, `has_grad` and the statistics.
_COLUMNS = bytes([SPARE, PRESENT, NORM, MAX_ABS, MEAN, STD, NONFINITE])
_STATISTICS, _SCALED = slice(2, None), slice(2, 6)
_NORM = _COLUMNS.index(NORM)
_gradient_of, _requires_grad = attrgetter("grad"), attrgetter("requires_grad")

Weights = list[torch.Tensor | None]


class Measured(NamedTuple):
    site: Site
    numbers: Numbers


@unobserved
def measure_gradients(optimizer: Optimizer) -> Measured | None:
    # A fused optimizer is handed gradients that are still scaled, and is called even for a step that it will skip.
    own = attributes(optimizer)
    scale, found_inf = own.get("grad_scale"), own.get("found_inf")
    parameters = parameters_of(optimizer)
    if not parameters or (found_inf is not None and host_number(found_inf)):
        return None
    names, sites = names_of(optimizer, parameters), known_optimizer(optimizer).sites
    if "grad_stats" not in sites:
        rows = ({**name, "numel": _size(parameter)} for name, parameter in zip(names, parameters, strict=True))
        sites["grad_stats"] = Site("grad_stats", *rows)
    numbers = measure(list(map(_gradient_of, parameters)), _COLUMNS)
    numbers.put_column(0, map(_requires_grad, parameters))
    if scale is not None or found_inf is not None:
        scaling = Numbers(1, 2)
        scaling.put((0, 0), 1.0 if scale is None else scale)
        scaling.put((0, 1), 0.0 if found_inf is None else found_inf)
        numbers.merge(scaling, _unscale)
    return Measured(sites["grad_stats"], numbers)


def with_total_norm(numbers: Numbers, receive: Callable[[float], None]) -> None:
    """Hand on the norm of all gradients that `measure_gradients` has measured, once that is known."""

    def add_up(values: Floats) -> None:
        norms = values[:, _NORM]
        if len(known := norms[~is_null(norms)]):
            receive(math.hypot(*known.tolist()))

    if numbers.is_plain:  # NumPy would take ten times as long
        total = math.hypot(*memoryview(numbers.cells).cast("d")[_NORM :: len(_COLUMNS)])
        if not math.isnan(total):
            receive(total)
            return
    numbers.when_complete(add_up)


def _size(parameter: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else local_part(parameter).numel()


def _unscale(values: Floats, scaling: Floats) -> None:
    scale, found_inf = scaling[0]
    scaled = values[:, _SCALED]
    np.divide(scaled, scale, out=scaled, where=~is_null(scaled))
    if found_inf:
        values[:, _STATISTICS] = NULL


@unobserved
def copy_weights(optimizer: Optimizer) -> Weights:
    return [None if (values := plain(parameter)) is None else values.clone() for parameter in parameters_of(optimizer)]


@unobserved
def note_updates(optimizer: Optimizer, before: Weights) -> None:
    """`before` is used up."""
    parameters = parameters_of(optimizer)
    if not parameters or len(parameters) != len(before):
        return
    names, sites = names_of(optimizer, parameters), known_optimizer(optimizer).sites
    if "update_stats" not in sites:
        sites["update_stats"] = Site("update_stats", *names)
    numbers = measure(before, bytes([NORM, SPARE]))
    for index, (old, parameter) in enumerate(zip(before, parameters, strict=True)):
        new = plain(parameter)
        if old is None or new is None or new.shape != old.shape:
            before[index] = None
        else:
            before[index] = (old.float() if old.element_size() < 4 else old).sub_(new)
    numbers.put_from((slice(None), 1), measure(before, bytes([NORM])), (slice(None), 0))
    emit(sites["update_stats"], numbers)
