"""What people look for first: how the losses, the metrics and the learning rate went."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from event_recorder.text import plural
from event_recorder.trace.wording import number
from event_recorder.views.metrics import direction, without_class
from event_recorder.views.runs import thinned_trainings
from event_recorder.views.series import Series, loss_series, metric_series, norm_series, output_series, rate_series
from event_recorder.views.tables import Tables

Facts = dict[str, Any]

_MOST_LINES = 12
#: The means at the two ends of a series are printed if each covers this many values.
_FEWEST_TO_AVERAGE = 5
_LOWER_IS_BETTER = re.compile(r"loss|err|nll|perplex|dist|brier|entropy|\b(r?m[sa]p?e|ppl|[wc]er|fid|bce|ce|kl|hd)\b")
_HIGHER_IS_BETTER = re.compile(
    r"acc|prec|recall|dice|iou|auc|bleu|rouge|ssim|psnr|reward|kappa|\b(f1|fbeta|r2|m?ap|top\d*|mcc|ndcg|mrr)\b"
)


def learning(tables: Tables) -> dict[str, list[Facts]]:
    return {
        "losses": [_of_steps(series) for series in loss_series(tables)],
        "outputs": [_of_steps(series) for series in output_series(tables)],
        "metrics": [_of_metric(tables, series) for series in metric_series(tables)],
        "learning_rates": [{"optimizer": series.source.owner, **_facts(series)} for series in rate_series(tables)],
    }


def curves_by_title(tables: Tables) -> dict[str, list[Series]]:
    return {
        "Loss": loss_series(tables),
        "Metric": metric_series(tables),
        "Rate": rate_series(tables),
        "Gradient": norm_series(tables),
    }


def _facts(series: Series) -> Facts:
    """The first, last, lowest and highest value, each with its iteration."""
    curve = series.curve
    positions = {"first": 0, "last": -1, "lowest": -1, "highest": -1}
    if not np.isnan(curve.values).all():
        positions |= {"lowest": int(np.nanargmin(curve.values)), "highest": int(np.nanargmax(curve.values))}
    facts: Facts = {"label": series.label, "name": series.name, "run": series.run or None, "count": len(curve)}
    for word, position in positions.items():
        facts |= {word: float(curve.values[position]), f"{word}_iteration": int(curve.iteration[position])}
    return facts


def _of_steps(series: Series) -> Facts:
    broken = series.curve.iteration[~np.isfinite(series.curve.values)]
    return {
        "engine": series.last_run.engine,
        **_facts(series),
        "window": series.window,
        "first_mean": series.beginning.mean(),
        "last_mean": series.end.mean(),
        "values_in_last_mean": len(series.end),
        "has_gaps": series.has_gaps,
        "first_nonfinite_iteration": int(broken[0]) if len(broken) else None,
    }


def _of_metric(tables: Tables, series: Series) -> Facts:
    facts = {"engine": series.last_run.engine, "data": series.source.data or None, **_facts(series)}
    name = without_class(series.name)
    better = direction(tables, series.last_run.engine_id, name) or _direction_by_name(name)
    best = {"lower": "lowest", "higher": "highest"}.get(better or "")
    facts["is_sampled"] = series.last_run in thinned_trainings(tables)
    return facts | {"best": best and facts[best], "best_iteration": best and facts[f"{best}_iteration"]}


def _direction_by_name(name: str) -> str | None:
    """A guess, which only chooses what is printed."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    if _LOWER_IS_BETTER.search(words):
        return "lower"
    return "higher" if _HIGHER_IS_BETTER.search(words) else None


def learning_rows(summary: dict[str, list[Facts]]) -> list[list[str]]:
    """A kind, a label, the values and a remark for each series."""
    kinds: list[tuple[str, str, Callable[[Facts], tuple[str, str]]]] = [
        ("losses", "Loss", _step_cells),
        ("outputs", "Output", _step_cells),
        ("metrics", "Metric", _metric_cells),
        ("learning_rates", "Rate", _rate_cells),
    ]
    rows = []
    for key, title, cells in kinds:
        rows += [[title, facts["label"], *cells(facts)] for facts in summary[key][:_MOST_LINES]]
        if left_out := len(summary[key][_MOST_LINES:]):
            rows.append([title, f"and {plural(left_out, 'other')}", "", "--json lists them"])
    return rows


def _first_to_last(facts: Facts) -> str:
    if facts["lowest"] == facts["highest"] == facts["first"] == facts["last"]:
        return number(facts["last"])
    return f"{number(facts['first'])} -> {number(facts['last'])}"


def _extreme(facts: Facts, word: str) -> str:
    return f"{number(facts[word])} at iteration {facts[f'{word}_iteration']}"


def _step_cells(facts: Facts) -> tuple[str, str]:
    remarks = []
    if facts["first_nonfinite_iteration"] is not None:
        remarks.append(f"first non-finite at iteration {facts['first_nonfinite_iteration']}")
    elif facts["values_in_last_mean"] >= _FEWEST_TO_AVERAGE and facts["lowest"] != facts["highest"]:
        first, last, count = number(facts["first_mean"]), number(facts["last_mean"]), f"{facts['window']:,}"
        remarks.append(f"the first {count} steps average {first}, the last {count} average {last}")
    if facts["has_gaps"]:
        remarks.append(f"only {facts['count']:,} steps have a value")
    return _first_to_last(facts), "; ".join(remarks)


def _metric_cells(metric: Facts) -> tuple[str, str]:
    if math.isnan(metric["lowest"]):
        return "latest nan", "never a number"
    shown = ["best"] if metric["best"] is not None else ["lowest", "highest"]
    recorded = " recorded" if metric["is_sampled"] else ""
    remarks = [f"{word}{recorded} {_extreme(metric, word)}" for word in shown if metric["count"] > 1]
    return f"latest {number(metric['last'])}", ", ".join(remarks)


def _rate_cells(rate: Facts) -> tuple[str, str]:
    peaks = rate["highest"] > max(rate["first"], rate["last"])
    return _first_to_last(rate), f"peak {_extreme(rate, 'highest')}" if peaks else ""
