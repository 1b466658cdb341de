"""How far two numbers may lie apart: by a tolerance that was given, or by what another seed could do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from event_recorder.views.curves import Curve

Mask = NDArray[np.bool_]

#: The sign that makes a worse value a higher one. Zero stands for a direction that is not known.
HIGHER_IS_BETTER = -1
LOWER_IS_BETTER = 1

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)(?!\w)")


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    @property
    def is_exact(self) -> bool:
        return self.rtol == self.atol == 0

    def exceeded(
        self, a: NDArray[np.float64], b: NDArray[np.float64], scale: NDArray[np.float64] | float = 0, terms: int = 1
    ) -> Mask:
        """`scale` is a size that the relative tolerance also applies to. NaN equals NaN."""
        with np.errstate(invalid="ignore", over="ignore"):
            allowed = self.rtol * abs(b) + terms * (self.atol + self.rtol * scale)
            close = np.isfinite(b) & (abs(a - b) <= allowed)
        same: Mask = (a == b) | (np.isnan(a) & np.isnan(b)) | close
        return ~same

    def allows_summaries(self, a: str | None, b: str | None) -> bool:
        """Of a list or a tensor in the state, a summary in words is all that is stored."""
        if a == b or a is None or b is None or _NUMBER.sub("#", a) != _NUMBER.sub("#", b):
            return a == b
        first, second = (np.array(_NUMBER.findall(text), float) for text in (a, b))
        return len(first) == len(second) and not self.exceeded(first, second).any()


def upper_limit(values: Sequence[float], lone_margin: float) -> float:
    """The highest value that is still like these. `lone_margin` is what one good run alone has to allow for."""
    count = len(values)
    if count == 1:
        return values[0] + lone_margin
    # A few runs understate the spread, and two can agree by chance.
    by_spread = (3 + 9 / (count - 1)) * float(np.std(values, ddof=1))
    margin = max(min(by_spread, lone_margin), lone_margin / min(count, 4), max(values) - min(values))
    return max(values) + margin


def in_baselines(texts: Sequence[str]) -> str:
    """`0.31 in the baseline`, or `0.29 to 0.34 in the 3 baselines`, for values in rising order."""
    values = texts[0] if texts[0] == texts[-1] else f"{texts[0]} to {texts[-1]}"
    return f"{values} in the baseline" if len(texts) == 1 else f"{values} in the {len(texts)} baselines"


def last_quarter(curve: Curve) -> Curve:
    return curve[-max(len(curve) // 4, 1) :]


def loss_margin(baseline: Curve, share: float) -> float:
    """How much worse another seed can be."""
    end = last_quarter(baseline)
    level = end.mean()
    gain = baseline[: max(len(baseline) // 20, 2)].mean() - level
    with np.errstate(all="ignore"):
        scatter = float(end.values.std())
    if not gain > scatter:  # as with an adversarial loss, or a model that starts converged
        return max(abs(level) / 2, 3 * scatter)
    # Another seed may be a little behind, which matters while the loss still falls.
    behind = baseline[len(baseline) // 4 : len(baseline) // 2 + 1].mean() - level
    # A seed that also draws the data or a teacher moves the level at which the loss settles.
    settles_higher = min(abs(level), gain) / 2
    return float(max(share * gain, behind, settles_higher, 5 * scatter / np.sqrt(len(end))))


def metric_margin(baseline: Curve, direction: int, share: float, examples: int) -> float:
    """How much worse another seed can be."""
    value = abs(float(baseline.values[-1]))
    recent = baseline.values[-max(len(baseline) // 2 + 1, 3) :]
    with np.errstate(all="ignore"):
        # With one value there is no telling how settled it is.
        unsettled = 1.5 * float(np.ptp(recent)) if len(recent) > 1 else 0.25 * value
    if direction != LOWER_IS_BETTER and value <= 1:  # a share of the examples, as a rule
        chance = 4 * np.sqrt(max(value * (1 - value), 0.09) / examples)
        return float(max(share * value, np.hypot(unsettled, chance), 0 if direction else value / 4))
    # An error or a loss differs between seeds by a factor, all the more when little is left of it.
    gain = abs(float(baseline.values[0] - baseline.values[-1]))
    factor = 10 * share + 5 / np.sqrt(examples) if direction != HIGHER_IS_BETTER else 2 * share
    return float(max(factor * value, unsettled, gain / 4))


def direction_by_trend(baselines: Sequence[Curve]) -> int:
    """A good run gets better, so a steady trend shows the better way."""
    directions = set()
    for curve in baselines:
        with np.errstate(all="ignore"):
            change = curve.values[-1] - curve.values[0]
            path = np.abs(np.diff(curve.values)).sum()
        is_steady = len(curve) >= 3 and abs(change) > max(path / 2, 0.1 * abs(curve.values[-1]))
        if not is_steady:
            return 0
        directions.add(HIGHER_IS_BETTER if change > 0 else LOWER_IS_BETTER)
    return directions.pop() if len(directions) == 1 else 0
