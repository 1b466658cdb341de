"""Reading Ignite's metric objects. Asking one for an attribute that it lacks would make a new metric."""

import sys
import types
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any, TypeGuard

from ignite.metrics import Metric

from event_recorder.introspect.python.frames import is_machinery, is_users, user_frames, variables_of
from event_recorder.introspect.python.objects import attributes, class_attribute, closure_of
from event_recorder.introspect.torch.tensors import host_number, is_tensor, unobserved

#: Ignite's classes, by which way is better.
_BETTER = {
    "lower": {
        *("Loss", "MeanAbsoluteError", "MeanSquaredError", "MeanPairwiseDistance", "KLDivergence", "FID"),
        *("MaximumMeanDiscrepancy", "CanberraMetric", "FractionalAbsoluteError", "GeometricMeanAbsoluteError"),
        *("ManhattanDistance", "MaximumAbsoluteError", "MeanAbsoluteRelativeError", "MedianAbsoluteError"),
        *("MedianAbsolutePercentageError", "MedianRelativeAbsoluteError", "WaveHedgesDistance"),
    },
    "higher": {
        *("Accuracy", "TopKCategoricalAccuracy", "Precision", "Recall", "ROC_AUC", "AveragePrecision", "R2Score"),
        *("MeanAveragePrecision", "CohenKappa", "MatthewsCorrCoef", "PSNR", "SSIM", "Bleu", "InceptionScore"),
        *("PearsonCorrelation", "SpearmanRankCorrelation", "KendallRankCorrelation", "CosineSimilarity"),
    },
}
#: Ignite's functions that make a metric of others, all of them better when higher.
_COMPOSED = {"Fbeta", "IoU", "mIoU", "DiceCoefficient", "JaccardIndex", "cmAccuracy"}
_MAX_FIELDS = 64


def is_metric(value: object) -> TypeGuard[Metric]:
    return issubclass(type(value), Metric)


def better_way(metric: Metric, maker: str | None = None) -> str | None:
    """`lower` or `higher`, if its class or the function of Ignite's that made it tells."""
    names = {kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("ignite.")}
    if "RunningAverage" in names and is_metric(source := attributes(metric).get("src")):
        return better_way(source)
    return "higher" if maker in _COMPOSED else next((way for way, kinds in _BETTER.items() if names & kinds), None)


def is_running(metric: Metric) -> bool:
    """Whether it is meant to carry on from one epoch to the next."""
    return any(kind.__name__ == "RunningAverage" for kind in type(metric).__mro__)


def users_transform(metric: Metric) -> types.FunctionType | None:
    """The `output_transform`, if it is a function of the user's."""
    transform = attributes(metric).get("_output_transform")
    return transform if type(transform) is types.FunctionType and is_users(transform.__code__.co_filename) else None


def recipe(metric: Metric) -> Hashable | None:
    """Equal for metrics that have one class, the same settings, and transforms that read the same things."""
    transform = users_transform(metric)
    if transform is None:
        return None
    code = transform.__code__
    bound = [*(transform.__defaults__ or ()), *closure_of(transform).values()]
    settings = islice(attributes(metric).items(), _MAX_FIELDS)
    return (
        id(type(metric)),
        code.co_code,
        code.co_names,
        tuple(map(_identity, [*code.co_consts, *bound])),
        tuple((name, _identity(value)) for name, value in settings if _is_setting(value) and value is not transform),
    )


def _is_setting(value: object) -> bool:
    return type(value) in (str, bool) or (callable(value) and not is_metric(value))


def _identity(value: object) -> Hashable:
    if type(value) is types.FunctionType and not is_users(value.__code__.co_filename):
        return value.__code__  # Ignite makes some functions anew for each metric
    return value if type(value) in (str, int, float, bool) else id(value)


@unobserved
def examples_in(output: Any) -> int:
    """The length of the first tensor in what `update` was given. A bare number is one example."""
    for _ in range(3):
        if type(output) in (tuple, list) and output:
            output = output[0]
    return int(output.shape[0]) if is_tensor(output) and not output.is_nested and output.ndim else 1


def references_to_results(engine: object) -> int | None:
    """It rises with each list that `state.metrics` itself is put into, rather than a copy."""
    results = attributes(attributes(engine).get("state")).get("metrics")
    return None if results is None else sys.getrefcount(results)


def accumulators(metric: Metric) -> dict[str, float]:
    """The value or length of each field that a `compute` of the user's own mentions."""
    compute = _innermost(class_attribute(type(metric), "compute"))
    if type(compute) is not types.FunctionType or not is_users(compute.__code__.co_filename):
        return {}
    own = attributes(metric)
    sizes = {name: _size(own[name]) for name in compute.__code__.co_names if name in own}
    return {name: size for name, size in sizes.items() if size is not None}


def _size(value: Any) -> float | None:
    return len(value) if type(value) is list else host_number(value)


def _innermost(function: object) -> object:
    for _ in range(8):
        function = attributes(function).get("__wrapped__", function)
    return function


def is_mentioned(transform: types.FunctionType) -> bool:
    """Whether the calling code, or a function that it names, names this transform and so may have applied it.

    The code that runs the engine does not count, as that is where the transform is handed to the metric.
    """
    for frame in _calling_frames():
        names = _names_in(frame.f_code)
        values = [value for name, value in variables_of(frame) if name in names]
        values += [inner for value in values for inner in _named_by(value)]
        if "_output_transform" in names or any(value is transform for value in values):
            return True
    return False


def _calling_frames() -> list[types.FrameType]:
    frames = user_frames()[:1]
    outer = frames[0].f_back
    while outer is not None and outer.f_code.co_name != "<module>" and not is_machinery(outer.f_code.co_filename):
        frames += [outer] if is_users(outer.f_code.co_filename) else []
        outer = outer.f_back
    return frames


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}


def _named_by(function: object) -> Iterator[object]:
    function = _innermost(function.__func__ if type(function) is types.MethodType else function)
    if type(function) is types.FunctionType and is_users(function.__code__.co_filename):
        yield from closure_of(function).values()
        yield from (function.__globals__.get(name) for name in function.__code__.co_names)
