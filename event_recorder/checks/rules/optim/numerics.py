"""Numbers that grow without bound, or were never in a sensible range."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from event_recorder.checks.evidence import Curve, EngineRun, Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.views.tables import Row, as_rows, grouped


def gradients_of_step(run: Evidence, seq: int) -> list[Row]:
    """The rows of `grad_stats` from this one to the end of its step."""
    nearby = (pc.field("seq") >= seq) & (pc.field("seq") < seq + 10_000)
    rows = run.arrow("grad_stats", ["timestamp", "model", "parameter", "norm", "nonfinite"], nearby)
    return as_rows(rows.filter(pc.equal(rows["timestamp"], rows["timestamp"][0])))


def _usable(norms: Curve) -> Curve:
    return norms[np.isfinite(norms.values) & (norms.values > 0)]


def _explosion(run: Evidence, optimizer_id: int, norms: Curve, begins: int, message: str) -> Finding:
    at_peak = gradients_of_step(run, int(norms.seq[norms.values.argmax()]))
    (name,) = run.names([max(at_peak, key=lambda row: row.norm or 0)])
    return Finding.error(
        name,
        f"{message} It is largest in {name}.",
        at=run.row_at("grad_stats", norms.seq[begins]),
        location=run.optimizer_location(optimizer_id),
        evidence={"first_norm": norms.values[0], "largest_norm": norms.values.max(), "steps": len(norms)},
    )


_EXPLOSION_EFFECTS = [
    *("non-finite", "dead-relu", "amp-steps-skipped", "early-stopping-misfire"),
    *("learning-rate-too-high", "not-learning"),
]
_EXPLOSION_HINT = "Lower the learning rate, average the loss rather than summing it, or clip the gradients."


@rule("exploding-gradients", needs=Channel.GRADS, explains=_EXPLOSION_EFFECTS, hint=_EXPLOSION_HINT)
def gradient_norm_keeps_growing(run: Evidence, *, growth: float = 100, loss_growth: float = 3) -> Iterator[Finding]:
    """The total gradient norm ended above 100 and `growth` times its early value, while the loss rose to
    `loss_growth` times its first. Gradients that grow while the loss falls, as behind a layer that starts at zero,
    are fine, and so is a learning-rate search."""
    for (optimizer_id, training), curve in run.gradient_norms.items():
        norms = _usable(curve)
        if len(norms) < 2 or run.is_rate_search(training):
            continue
        values = norms.values
        early = min(values[0], np.median(values[:10]))
        first_half = np.median(values[: len(values) // 2])
        late = np.median(values[-max(1, min(5, len(values) // 4)) :])
        # A norm that rose early and has stayed level since is held to a limit up to ten times as high.
        usual = min(max(early, first_half / 10, 1), 10 * max(early, 1))
        if late >= growth * usual and _loss_ends_above(run, training, loss_growth):
            last_calm = np.flatnonzero(values < 10 * early)[-1]
            message = (
                f"The total gradient norm went from {early:.3g} to {values.max():.3g} in {len(values)} steps and did "
                "not come back."
            )
            yield _explosion(run, optimizer_id, norms, min(last_calm + 1, len(values) - 1), message)


def _loss_ends_above(run: Evidence, training: EngineRun | None, factor: float) -> bool:
    """One of the last losses is `factor` times the first or more, or that is not known."""
    loss = np.empty(0) if training is None else run.loss(training).values
    return len(loss) < 2 or not np.abs(loss[-5:]).max() < factor * abs(loss[0])


@rule("exploding-gradients", needs=Channel.GRADS, explains=_EXPLOSION_EFFECTS, hint=_EXPLOSION_HINT)
def gradient_norm_is_huge(run: Evidence, *, huge_norm: float = 1e8) -> Iterator[Finding]:
    """The median total gradient norm is above `huge_norm`, where its square nears what float32 can sum. It is a note if
    the loss halved all the same, as it does when Adam meets a heavily weighted loss."""
    for (optimizer_id, training), curve in run.gradient_norms.items():
        norms = _usable(curve)
        if len(norms) >= 2 and (median := np.median(norms.values)) >= huge_norm and not run.is_rate_search(training):
            message = f"The total gradient norm has a median of {median:.3g} over {len(norms)} steps."
            finding = _explosion(run, optimizer_id, norms, 0, message)
            yield finding if _loss_ends_above(run, training, 0.5) else replace(finding, severity="note")


_SCALER_EFFECTS = ["scheduler-no-effect", "weights-not-moving", "not-learning"]


def _scaled_steps(run: Evidence) -> Iterator[tuple[int, Curve, Any]]:
    """For each optimizer that a scaler skipped: the scale at each step, and whether that step was skipped."""
    for optimizer_id in run.optimizers:
        steps = run.optimizer_steps(optimizer_id)
        scaled = ~np.isnan(steps.scale)
        if steps.skipped[scaled].any():
            yield optimizer_id, Curve(steps.seq, steps.iteration, steps.scale)[scaled], steps.skipped[scaled]


def _skipped_steps(run: Evidence, optimizer_id: int, scale: Curve, skipped: Any) -> Finding:
    first, last = scale.values[0], scale.values[-1]
    return Finding.error(
        "GradScaler",
        f"GradScaler skipped {skipped.sum()} of {run.optimizers[optimizer_id]}'s {len(scale)} steps. Its scale began "
        f"at {first:.6g} and ended at {last:.6g}.",
        at=run.row_at("optimizer_steps", scale.seq[skipped][0]),
        location=run.optimizer_location(optimizer_id),
        evidence={"skipped": skipped.sum(), "steps": len(scale), "first_scale": first, "last_scale": last},
    )


@rule(
    "amp-steps-skipped",
    needs=Channel.OPTIM,
    explains=_SCALER_EFFECTS,
    hint="Make one GradScaler for the whole run and call update() after each step.",
)
def scale_is_not_lowered(run: Evidence, *, min_stuck: int = 4) -> Iterator[Finding]:
    """A `GradScaler` skipped `min_stuck` steps without lowering its scale. Skipping is healthy while the scale falls:
    that is how a scaler finds it."""
    for optimizer_id, scale, skipped in _scaled_steps(run):
        if (skipped[:-1] & (np.diff(scale.values) >= 0)).sum() >= min_stuck:
            yield _skipped_steps(run, optimizer_id, scale, skipped)


@rule(
    "amp-steps-skipped",
    needs=Channel.OPTIM,
    explains=_SCALER_EFFECTS,
    hint="Compute the loss in float32, or use bfloat16.",
)
def no_scale_is_low_enough(run: Evidence, *, min_skipped: int = 8) -> Iterator[Finding]:
    """A `GradScaler` skipped `min_skipped` steps at a scale below 1, or as many and over half of all since its first
    good step. The gradients overflow whatever the scale."""
    for optimizer_id, scale, skipped in _scaled_steps(run):
        has_collapsed = (skipped & (scale.values < 1)).sum() >= min_skipped
        settled = skipped[:0] if skipped.all() else skipped[skipped.argmin() :]
        if has_collapsed or (settled.sum() >= min_skipped and settled.mean() > 0.5):
            yield _skipped_steps(run, optimizer_id, scale, skipped)


@rule(
    "unnormalised-inputs",
    needs=Channel.OPTIM,
    explains=["exploding-gradients", "dead-relu", "amp-steps-skipped", "learning-rate-too-high", "not-learning"],
    hint="Scale the inputs to about zero mean and unit variance before the first layer.",
)
def first_layer_gets_large_values(run: Evidence, *, rms: float = 20) -> Iterator[Finding]:
    """The input of a first trainable layer has a root mean square of `rms` or more, and no normalisation layer follows
    it. Initialisations and default learning rates assume values near 1."""
    inputs = [row for row in run.rows("layer_inputs") if not row.normalised_next and row.std is not None]
    for row, *_ in grouped((row for row in inputs if math.hypot(row.mean, row.std) >= rms), "engine_id").values():
        message = (
            f"The batch reaches the first layer, {run.names([row])[0]}, with values from {row.min:.4g} to "
            f"{row.max:.4g} (mean {row.mean:.4g}, standard deviation {row.std:.4g})."
        )
        numbers = {"min": row.min, "max": row.max, "mean": row.mean, "std": row.std}
        yield Finding.warning("batch", message, at=row, location=run.run_location(row.engine_id), evidence=numbers)
