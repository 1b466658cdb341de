"""Reading Ignite's metric objects. Asking one for an attribute that it lacks would make a new metric."""

import types
from collections.abc import Hashable
from itertools import islice
from typing import TypeGuard

from ignite.metrics import Metric

from event_recorder.introspect.python.frames import is_users
from event_recorder.introspect.python.objects import attributes, closure_of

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
    if (source := source_of(metric)) is not None:
        return better_way(source)
    return "higher" if maker in _COMPOSED else next((way for way, kinds in _BETTER.items() if names & kinds), None)


def source_of(metric: Metric) -> Metric | None:
    """The metric that a `RunningAverage` updates, computes and resets."""
    is_running = any(kind.__name__ == "RunningAverage" for kind in type(metric).__mro__)
    source = attributes(metric).get("src")
    return source if is_running and is_metric(source) else None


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
