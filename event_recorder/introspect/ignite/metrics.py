"""Reading Ignite's metric objects. Asking one for an attribute that it lacks would make a new metric."""

from typing import TypeGuard

from ignite.metrics import Metric

from event_recorder.introspect.python.objects import attributes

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


def is_metric(value: object) -> TypeGuard[Metric]:
    return issubclass(type(value), Metric)


def better_way(metric: Metric, maker: str | None = None) -> str | None:
    """`lower` or `higher`, if its class or the function of Ignite's that made it tells."""
    names = {kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("ignite.")}
    if (source := source_of(metric)) is not None:
        return better_way(source)
    if maker in _COMPOSED:
        return "higher"
    return next((way for way, kinds in _BETTER.items() if names & kinds), None)


def source_of(metric: Metric) -> Metric | None:
    """The metric that a `RunningAverage` updates, computes and resets."""
    is_running = any(kind.__name__ == "RunningAverage" for kind in type(metric).__mro__)
    source = attributes(metric).get("src")
    return source if is_running and is_metric(source) else None
