"""Gradients that grow without bound, or that a GradScaler cannot deal with."""

from collections.abc import Iterator

import numpy as np

from event_recorder.checks import Evidence, Finding, rule


@rule("exploding-gradients")
def gradient_norm_keeps_growing(run: Evidence, *, growth: float = 100, loss_growth: float = 3) -> Iterator[Finding]:
    """The total gradient norm ended above `growth`, and as many times its early value, while the loss rose to
    `loss_growth` times its first. Gradients that grow while the loss falls, as behind a layer that starts at zero,
    are fine, and so is a learning-rate search."""
    for (optimizer_id, training), curve in run.gradient_norms.items():
        norms = curve[np.isfinite(curve.values) & (curve.values > 0)]
        values = norms.values
        if len(values) < 2 or training is None or run.is_rate_search(training):
            continue
        early = min(values[0], np.median(values[:10]))
        late = np.median(values[-max(1, min(5, len(values) // 4)) :])
        # A norm that rose early and has stayed level since is held to a limit up to ten times as high.
        usual = np.clip(np.median(values[: len(values) // 2]) / 10, max(early, 1), 10 * max(early, 1))
        loss = abs(run.loss(training).values)
        if late >= growth * usual and not (len(loss) > 1 and loss[-5:].max() < loss_growth * loss[0]):
            at_peak = run.rows("grad_stats", call_seq=int(norms.seq[values.argmax()]))
            (name,) = run.names([max(at_peak, key=lambda row: row.norm or 0)])
            message = (
                f"The total gradient norm went from {early:.3g} to {values.max():.3g} in {len(values)} steps and did "
                f"not come back. It is largest in {name}."
            )
            at = run.row_at("grad_stats", norms.seq[min(np.flatnonzero(values < 10 * early)[-1] + 1, len(values) - 1)])
            yield Finding.error(name, message, at=at, location=run.optimizer_location(optimizer_id))


@rule("amp-steps-skipped")
def scaler_keeps_skipping(run: Evidence, *, min_stuck: int = 4, min_skipped: int = 8) -> Iterator[Finding]:
    """A `GradScaler` skipped `min_stuck` steps without lowering its scale. Or it skipped `min_skipped` at a scale below
    1, or as many and over half of all since its first good step. Skipping is healthy while the scale falls: that is how
    a scaler finds it."""
    for optimizer_id, name in run.optimizers.items():
        steps = run.optimizer_steps(optimizer_id)
        skipped = steps.skipped
        is_stuck = (skipped[:-1] & (np.diff(steps.scale) >= 0)).sum() >= min_stuck
        has_collapsed = (skipped & (steps.scale < 1)).sum() >= min_skipped
        settled = skipped[np.cumsum(~skipped) > 0]
        if is_stuck or has_collapsed or settled.sum() >= max(min_skipped, len(settled) // 2 + 1):
            message = (
                f"GradScaler skipped {skipped.sum()} of {name}'s {len(skipped)} steps. Its scale began at "
                f"{steps.scale[0]:.6g} and ended at {steps.scale[-1]:.6g}."
            )
            at = run.row_at("optimizer_steps", steps.seq[skipped][0])
            yield Finding.error("GradScaler", message, at=at, location=run.optimizer_location(optimizer_id))


@rule("weights-not-moving", root=True, hint="Call scaler.unscale_(optimizer) before clipping.")
def gradients_are_clipped_while_scaled(run: Evidence, *, min_scale: float = 256) -> Iterator[Finding]:
    """Gradients were clipped while a `GradScaler`'s scale of at least `min_scale` was still on them, and unscaled
    afterwards, which leaves them that many times too small."""
    for (optimizer_id, training), norms in run.gradient_norms.items():
        if training is None or not (run.optimizer_steps(optimizer_id).scale >= min_scale).any():
            continue
        columns = ["seq", "norm_before_clip", "scale"]
        steps = run.arrays("optimizer_steps", columns, training.where, optimizer_id=optimizer_id, group=0)
        own = np.searchsorted(steps.seq, norms.seq) - 1
        known = np.isfinite(steps.norm_before_clip[own]) & (steps.scale[own] >= min_scale) & (norms.values > 0)
        # Unscaling alone gives this ratio. No gradient is that many times above its limit step after step.
        wrong = known & (steps.norm_before_clip[own] >= 0.99 * steps.scale[own] * norms.values)
        if wrong.sum() >= max(2, known.sum() / 2):
            message = (
                f"Clipping saw gradients that were still scaled by {steps.scale[own][wrong][0]:.6g}. "
                f"{run.optimizers[optimizer_id]} then got a norm of {norms.values[wrong][0]:.3g}."
            )
            yield Finding.error("GradScaler", message, at=training, location=run.step_location(optimizer_id))
