"""Parameters that no longer learn, and inputs of another shape or scale."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks import Finding, rule
from event_recorder.checks.evidence import IN_ENGINE, Evidence, ParameterKey, view
from event_recorder.checks.samples import leaf_name
from event_recorder.compare.pairing import last_iteration, our_names
from event_recorder.compare.tolerances import in_baselines
from event_recorder.schema import Channel
from event_recorder.text import listing
from event_recorder.views.tables import Row, grouped

_INPUT_HINT = "Compare the transforms, the collate function and the batch size. If it is meant, record a new baseline."
#: The inputs are judged by this many batches of each engine.
_FIRST_BATCHES = 50


@rule(
    "regression",
    needs=Channel.GRADS,
    tables="weights",
    baseline=True,
    hint="See to it that it requires a gradient, reaches the loss, and is in an optimizer with a rate above zero.",
)
def parameter_no_longer_learns(run: Evidence) -> Iterator[Finding]:
    """A parameter that the baseline had trained by the same iteration gets no gradient, or never changes."""
    until = last_iteration(run)
    ours = _weights(run)
    with_gradient = _with_gradient(run, until)
    # A script may rename its model's variable.
    one_model = all(len({model for model, _ in _with_gradient(one, until)}) <= 1 for one in (run, *run.baselines))
    one_model &= len({model for model, _ in ours}) == 1

    def name(key: ParameterKey) -> tuple[str | None, str]:
        return (None, key[1]) if one_model else key

    learned = set.intersection(*({name(key) for key in _with_gradient(one, until)} for one in run.baselines))
    for baseline in run.baselines:
        learned -= {name(key) for key, row in _weights(baseline).items() if not row.changed}
    stuck = []
    for key, row in ours.items():
        if name(key) not in learned or (key in with_gradient and row.changed):
            continue
        if not row.trainable:
            reason = "requires_grad is off"
        elif key not in with_gradient:
            reason = "no optimizer gets a gradient other than zero"
        else:
            reason = "the steps change nothing"
        stuck.append(Row(**vars(row), reason=reason))
    for reason, rows in grouped(stuck, "reason").items():
        names = run.names(rows)
        optimizer_id = next(iter(run.optimizers), None)
        yield Finding.warning(
            listing(names),
            f"The baseline trains {listing(names)}, and this run does not: {reason}.",
            at=rows[0],
            location=None if optimizer_id is None else run.optimizer_location(optimizer_id),
            about={"parameter": names},
            evidence={"parameters": len(names)},
        )


@view
def _weights(run: Evidence) -> dict[ParameterKey, Row]:
    """The parameters that were seen at least twice, in the model's order."""
    rows = run.totals(
        "weights",
        ["model", "parameter"],
        pc.field("in_step"),
        seq=("seq", "min"),
        engine=("engine", "min"),
        iteration=("root_iteration", "min"),
        looks=("fingerprint", "count"),
        trainable=("requires_grad", "sum"),
        low=("fingerprint", "min"),
        high=("fingerprint", "max"),
        low_mean=("mean", "min"),
        high_mean=("mean", "max"),
    )
    for row in rows:
        row.changed = row.low != row.high or row.low_mean != row.high_mean
    return {(row.model, row.parameter): row for row in sorted(rows, key=lambda row: row.seq) if row.looks > 1}


@view
def _with_gradient(run: Evidence, until: int) -> set[ParameterKey]:
    chosen = (pc.field("norm") != 0) & (pc.field("root_iteration") <= until)
    rows = run.totals("grad_stats", ["model", "parameter"], chosen, steps=("seq", "count"))
    return {(row.model, row.parameter) for row in rows}


class _Leaf:
    """One tensor or array of an engine's first batches."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.engine: str = rows[0].engine
        self.name = leaf_name(rows[0].path)
        self.dtype = str(rows[0].dtype)
        shapes = [row.shape for row in rows if len(row.shape) == len(rows[0].shape)]
        #: For each axis, how often it has each size.
        self.sizes: list[Counter[int]] = [Counter(sizes) for sizes in zip(*shapes, strict=True)]
        self.shape = [sizes.most_common(1)[0][0] for sizes in self.sizes]
        self.values = sum(int(np.prod(row.shape)) for row in rows)
        self.mean = float(np.median([row.mean for row in rows]))
        self.std = float(np.median([row.std for row in rows]))


@view
def _leaves(run: Evidence) -> dict[tuple[str, str], _Leaf]:
    """By engine and path."""
    every = run.manifest.settings.get("every", 1)
    is_early = (pc.field("iteration") <= _FIRST_BATCHES * every) & (pc.field("engine_run") <= 2)
    is_array = pc.field("device").is_valid() & (pc.field("nonfinite") == 0) & pc.field("std").is_valid()
    columns = ["path", "shape", "dtype", "mean", "std"]
    rows = run.rows("tensors", columns, IN_ENGINE & is_early & is_array, source="batch")
    return {key: _Leaf(own) for key, own in grouped(rows, "engine", "path").items()}


def _paired_leaves(run: Evidence) -> Iterator[tuple[_Leaf, list[_Leaf]]]:
    renamed = [
        {(our_names(run, baseline)[engine], path): leaf for (engine, path), leaf in _leaves(baseline).items()}
        for baseline in run.baselines
    ]
    for key, leaf in _leaves(run).items():
        if theirs := [leaves[key] for leaves in renamed if key in leaves]:
            yield leaf, theirs


@rule("regression", needs=Channel.DATA, baseline=True, hint=_INPUT_HINT)
def inputs_have_another_shape(run: Evidence) -> Iterator[Finding]:
    """A tensor of the batch has another dtype or shape. An axis whose size varies, as with padding, counts only if its
    sizes are at least twice or at most half the baseline's."""
    changed = [
        Row(leaf=leaf, before=theirs[0])
        for leaf, theirs in _paired_leaves(run)
        if all(_other_shape(leaf, one) for one in theirs)
    ]
    for own in grouped(changed, "leaf.engine").values():  # another batch size changes them all
        leaf, before = own[0].leaf, own[0].before
        message = f"{leaf.name} is {leaf.dtype}{leaf.shape}, and in the baseline {before.dtype}{before.shape}."
        if len(own) > 1:
            message += f" It is not alone: {listing(one.leaf.name for one in own[1:])} changed too."
        yield Finding.warning(leaf.name, message, at=leaf.rows[0])


def _other_shape(ours: _Leaf, theirs: _Leaf) -> bool:
    if ours.dtype != theirs.dtype or len(ours.sizes) != len(theirs.sizes):
        return True
    for a, b in zip(ours.sizes, theirs.sizes, strict=True):
        (size_a, times_a), (size_b, times_b) = a.most_common(1)[0], b.most_common(1)[0]
        # The last batch of an epoch may be short. One batch alone does not show whether a size is fixed.
        is_fixed = len(a) <= 2 and len(b) <= 2 and min(times_a, times_b) >= 2 and (size_a, size_b) == (max(a), max(b))
        if (is_fixed and size_a != size_b) or max(a) >= 2 * max(b) or max(b) >= 2 * max(a):
            return size_a != size_b
    return False


@rule("regression", needs=Channel.DATA, baseline=True, hint=_INPUT_HINT)
def inputs_have_another_scale(run: Evidence, *, scale_factor: float = 1.7, min_values: int = 200) -> Iterator[Finding]:
    """The largest floating-point tensor of the batch has a spread that is `scale_factor` times wider or narrower, or
    a mean that has moved by most of that spread. Others, such as targets, must differ by the square of the factor. It
    takes `min_values` values to tell."""
    pairs = [(leaf, theirs) for leaf, theirs in _paired_leaves(run) if "float" in leaf.dtype]
    for leaf, theirs in pairs:
        is_largest = leaf.values == max(one.values for one, _ in pairs if one.engine == leaf.engine)
        factor = scale_factor if is_largest else scale_factor**2
        if min(one.values for one in (leaf, *theirs)) >= min_values and all(
            _other_scale(leaf, one, factor) for one in theirs
        ):
            means, stds = (
                [f"{x:.3g}" for x in sorted(getattr(one, name) for one in theirs)] for name in ("mean", "std")
            )
            yield Finding.warning(
                leaf.name,
                f"{leaf.name} has a standard deviation of {leaf.std:.3g}, against {in_baselines(stds)}, and a mean of "
                f"{leaf.mean:.3g}, against {in_baselines(means)}.",
                at=leaf.rows[0],
                evidence={
                    "mean": leaf.mean,
                    "std": leaf.std,
                    "baseline_mean": theirs[0].mean,
                    "baseline_std": theirs[0].std,
                },
            )


def _other_scale(ours: _Leaf, theirs: _Leaf, factor: float) -> bool:
    narrow, wide = sorted([ours.std, theirs.std])
    # Where the batches' means scatter, as with a batch of one, their spread is the scale.
    scale = max(wide, *(float(np.std([row.mean for row in leaf.rows])) for leaf in (ours, theirs)))
    return wide > factor * narrow or abs(ours.mean - theirs.mean) > scale * factor / 2
