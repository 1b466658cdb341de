"""Steps that change next to nothing, and evaluations that never see what they changed."""

from collections.abc import Iterator

import numpy as np

from event_recorder.checks.evidence import EngineRun, Evidence, view
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.schema import Channel
from event_recorder.text import listing, plural
from event_recorder.views.tables import Row, grouped

_EFFECTS = ["not-learning", "evaluated-model-not-trained", "early-stopping-misfire"]
#: A step is compared with this where the weights are smaller, as those that start at zero are.
_SMALL_WEIGHT = 0.01
#: Up to this, the rate may be to blame for tiny steps. Above it, only the gradients can be.
_SMALL_RATE = 1e-5


@view
def _changes_by_run(run: Evidence) -> dict[tuple[int, int], list[Row]]:
    return grouped(run.rows("weight_changes"), "engine_id", "engine_run")


def weight_changes(run: Evidence, training: EngineRun) -> list[Row]:
    return _changes_by_run(run).get((training.engine_id, training.engine_run), [])


@view
def _steps(run: Evidence, optimizer_id: int, training: EngineRun) -> Row:
    """As `Evidence.optimizer_steps`, for those of one run that were not skipped."""
    steps = run.optimizer_steps(optimizer_id)
    own = (steps.engine_id == training.engine_id) & (steps.engine_run == training.engine_run) & ~steps.skipped
    return Row(**{name: values[own] for name, values in vars(steps).items()})


def _whole_run(training: EngineRun, optimizer_id: int) -> Row:
    """As a finding's place. It has no iteration, so that a cause from any moment of the run explains it."""
    return Row(engine=training.engine, engine_run=training.engine_run, optimizer_id=optimizer_id)


def _watched(run: Evidence) -> Iterator[tuple[EngineRun, list[Row], Row]]:
    """For each run and optimizer: its readable rows of `weight_changes`, and its steps."""
    for training in run.trainings:
        rows = [row for row in weight_changes(run, training) if np.isfinite(row.drift_rms or 0)]
        for optimizer_id, own in grouped(rows, "optimizer_id").items():
            steps = _steps(run, optimizer_id, training)
            if len(steps.seq) >= 4 and not run.is_rate_search(training):
                yield training, own, steps


@rule(
    "weights-not-moving",
    needs=Channel.OPTIM,
    explains=[*_EFFECTS, "parameter-not-in-optimizer"],
    root=True,
    hint="Check which parameters are frozen with requires_grad, and which ones the optimizer is given.",
)
def optimizer_holds_only_frozen_parameters(run: Evidence) -> Iterator[Finding]:
    """All parameters of all optimizers that stepped in a run are frozen, so that no step can change anything."""
    for training in run.trainings:
        held = [row for row in run.parameters_of(training) if row.optimizer_id in run.optimizers]
        held = [row for row in held if len(_steps(run, row.optimizer_id, training).seq)]
        if held and not any(row.requires_grad for row in held):
            row, names = held[0], run.names(held)
            yield Finding.error(
                row.optimizer,
                f"{row.optimizer} holds only frozen parameters, so its steps change nothing: {listing(names, 8)}.",
                at=_whole_run(training, row.optimizer_id),
                location=run.optimizer_location(row.optimizer_id),
                evidence={"parameters": len(names)},
            )


def relative(change: float | None, row: Row) -> float:
    return float((change or 0) / max(row.weight_rms or 0, _SMALL_WEIGHT))


@rule(
    "weights-not-moving",
    needs=Channel.OPTIM,
    tables="weight_changes",
    explains=_EFFECTS,
    symptom=True,
    hint="Raise the learning rate. If it is as you meant it, check the scheduler, the clipping and the loss.",
)
def steps_are_tiny(run: Evidence, *, tiny_step: float = 1e-6, min_steps: int = 20) -> Iterator[Finding]:
    """No step changed any sampled parameter by `tiny_step` of its size. Below `min_steps` steps, or while the
    rate is still rising, it is a note. A loss that has reached zero is fine."""
    for training, rows, steps in _watched(run):
        largest = max(max(relative(row.update_rms, row), relative(row.drift_rms, row) / len(steps.seq)) for row in rows)
        loss = np.abs(run.loss(training).values)
        rate = np.nan_to_num(steps.lr).max()
        is_converged = rate > _SMALL_RATE and loss.any() and loss[-4:].max() < 1e-4
        if largest >= tiny_step or is_converged or _sample_misses_them(run, training, rows[0], tiny_step):
            continue
        is_rising = steps.lr[-1] > steps.lr[:-1].max()
        row = rows[0]
        change = f"changed the weights by at most {largest:.1g} of their size each" if largest else "changed nothing"
        yield Finding.of(
            "note" if len(steps.seq) < min_steps or is_rising else "warning" if rate else "error",
            row.optimizer,
            f"{row.optimizer}'s {len(steps.seq)} steps, at a rate of at most {rate:.3g}, {change}.",
            at=_whole_run(training, row.optimizer_id),
            location=run.optimizer_location(row.optimizer_id),
            evidence={"steps": len(steps.seq), "rate": rate, "relative_step": largest},
        )


def _sample_misses_them(run: Evidence, training: EngineRun, row: Row, tiny_step: float) -> bool:
    """Whether rate and gradients are large enough to move other weights: an embedding's used rows, or another group."""
    rate = np.nan_to_num(run.arrays("optimizer_steps", ["lr"], training.where, optimizer_id=row.optimizer_id).lr).max()
    if rate <= _SMALL_RATE:
        return False
    norms = run.gradient_norms.get((row.optimizer_id, training))
    return norms is None or bool(rate * np.nan_to_num(norms.values).max() > 10 * tiny_step)


@rule(
    "weights-not-moving",
    needs=Channel.OPTIM,
    tables="weight_changes",
    explains=_EFFECTS,
    hint="Keep the weights in float32 and compute under torch.autocast, or use an optimizer with float32 copies.",
)
def updates_are_rounded_away(run: Evidence, *, moved: float = 0.25, min_steps: int = 20) -> Iterator[Finding]:
    """The weights have 16 bits, and in most parameters less than a share of `moved` of them ever changed: the updates
    are smaller than the gap between two numbers. Below `min_steps` steps it is a note."""
    for training, rows, steps in _watched(run):
        last = [own[-1] for own in grouped(rows, "model", "parameter").values()]
        narrow = [row for row in last if row.dtype in ("bfloat16", "float16") and row.moved is not None]
        if len(narrow) <= len(last) / 2 or not np.nan_to_num(steps.lr).any():
            continue
        if (share := float(np.median([row.moved for row in narrow]))) < moved:
            row = narrow[0]
            yield Finding.of(
                "warning" if len(steps.seq) >= min_steps and steps.lr[-1] <= steps.lr[:-1].max() else "note",
                row.dtype,
                f"Only {share:.0%} of the {row.dtype} weights changed at all in {row.optimizer}'s {len(steps.seq)} "
                f"steps at a rate of up to {np.nanmax(steps.lr):.3g}. The other updates were lost to rounding.",
                at=_whole_run(training, row.optimizer_id),
                location=run.optimizer_location(row.optimizer_id),
                evidence={"moved": share, "steps": len(steps.seq)},
            )


@rule(
    "weights-not-moving",
    needs=Channel.OPTIM | Channel.GRADS,
    explains=[*_EFFECTS, "weights-not-moving"],
    root=True,
    hint="Call scaler.unscale_(optimizer) before clipping.",
)
def gradients_are_clipped_while_scaled(run: Evidence, *, min_scale: float = 256) -> Iterator[Finding]:
    """Gradients were clipped while a `GradScaler`'s scale of at least `min_scale` was still on them, and unscaled
    afterwards, which leaves them that many times too small."""
    for (optimizer_id, training), norms in run.gradient_norms.items():
        if training is None or not (run.optimizer_steps(optimizer_id).scale >= min_scale).any():
            continue
        columns = ["seq", "norm_before_clip", "scale"]
        steps = run.arrays("optimizer_steps", columns, training.where, optimizer_id=optimizer_id, group=0)
        own = np.searchsorted(steps.seq, norms.seq) - 1
        before, scale, after = steps.norm_before_clip[own], steps.scale[own], norms.values
        known = np.isfinite(before) & (scale >= min_scale) & (after > 0)
        # Unscaling alone gives this ratio. No gradient is that many times above its limit step after step.
        wrong = known & (before >= 0.99 * scale * after)
        if wrong.sum() >= max(2, known.sum() / 2):
            first = np.flatnonzero(wrong)[0]
            yield Finding.error(
                "GradScaler",
                f"Clipping saw gradients that were still scaled by {scale[first]:.6g}, with a norm of "
                f"{before[first]:.3g}. {run.optimizers[optimizer_id]} then got a norm of {after[first]:.3g}.",
                at=_whole_run(training, optimizer_id),
                location=run.step_location(optimizer_id),
                evidence={"scale": scale[first], "norm_before_clip": before[first], "norm": after[first]},
            )


@view
def _weights_seen(run: Evidence) -> tuple[list[Row], list[Row]]:
    """The snapshots of the models of the engines that train, and of the others."""
    rows = [row for row in run.rows("snapshots", kind="weights") if row.fingerprint]
    for row in rows:
        row.layout = row.fingerprint.partition("-")[0]
    return [row for row in rows if row.engine_id in run.trainers], [r for r in rows if r.engine_id not in run.trainers]


def _has_trained_twin(trained: list[Row], evaluated: Row) -> bool:
    """Whether a model of the same shapes changed in training."""
    alike = grouped((row for row in trained if row.layout == evaluated.layout), "subject_id")
    return any(len({row.fingerprint for row in rows}) > 1 for rows in alike.values())


def _steps_between(run: Evidence, one: Row, other: Row) -> bool:
    seqs = (run.optimizer_steps(optimizer_id).seq for optimizer_id in run.optimizers)
    return any(((seq > one.seq) & (seq < other.seq)).any() for seq in seqs)


def _unused_by_training(run: Evidence) -> Iterator[list[Row]]:
    """For each evaluator and model of which no trainer knows: its snapshots, if they are all alike.

    An evaluator is left out if any of its models does follow the training, as the student beside a teacher does.
    """
    trained, evaluated = _weights_seen(run)
    in_training = {row.subject_id for row in trained}
    for rows in grouped(evaluated, "engine_id").values():
        models = grouped(rows, "subject_id")
        is_constant = all(len({row.fingerprint for row in own}) == 1 for own in models.values())
        if is_constant and in_training.isdisjoint(models):
            yield from models.values()


_STALE_HINT = "Give the evaluator the model that is trained, or copy its weights over before each evaluation."


def _stale(run: Evidence, row: Row, message: str, evaluations: int) -> Finding:
    return Finding.warning(
        row.engine,
        message,
        at=Row(engine=row.engine),
        location=run.run_location(row.engine_id),
        evidence={"evaluations": evaluations},
    )


@rule(
    "evaluated-model-not-trained",
    needs=Channel.STATE | Channel.OPTIM,
    tables="snapshots",
    explains=["early-stopping-misfire", "wrong-checkpoint-kept", "metric-miswired"],
    hint=_STALE_HINT,
)
def evaluator_keeps_a_stale_copy(run: Evidence) -> Iterator[Finding]:
    """An evaluator ran again and again on the very same weights, while a model of the same shapes was being trained. A
    moving average changes, a teacher is used in training, and a copy of the best epoch's weights is fine."""
    trained, _ = _weights_seen(run)
    for rows in _unused_by_training(run):
        first, last, count = rows[0], rows[-1], len(grouped(rows, "engine_run"))
        starts = {own[0].fingerprint for own in grouped(trained, "subject_id").values()}
        is_kept_best = first.fingerprint in {row.fingerprint for row in trained} - starts
        if count > 1 and not is_kept_best and _steps_between(run, first, last) and _has_trained_twin(trained, first):
            message = (
                f"All {count} runs of {first.engine} used {first.subject} with the very same weights, while another "
                "model of the same shapes was trained."
            )
            yield _stale(run, first, message, count)


@rule("evaluated-model-not-trained", needs=Channel.STATE | Channel.OPTIM, tables="snapshots", hint=_STALE_HINT)
def only_the_initial_weights_are_evaluated(run: Evidence) -> Iterator[Finding]:
    """After training, the only evaluation used a copy of the weights from before it."""
    trained, evaluated = _weights_seen(run)
    if len({row.fingerprint for row in evaluated}) != 1:
        return
    starts = {own[0].fingerprint for own in grouped(trained, "subject_id").values()}
    for rows in _unused_by_training(run):
        row = rows[-1]
        if row.fingerprint in starts and _has_trained_twin([one for one in trained if one.seq < row.seq], row):
            steps = plural(sum(training.steps for training in run.all_trainings), "step")
            message = f"{row.engine} used {row.subject} with the weights that training began with, {steps} earlier."
            yield _stale(run, row, message, len(grouped(rows, "engine_run")))


@rule(
    "evaluated-model-not-trained",
    needs=Channel.STATE | Channel.OPTIM | Channel.OUTPUT,
    tables=["snapshots", "metric_objects"],
    hint="See that the checkpoint is found and loaded: a load behind a test of the path is skipped in silence.",
)
def a_new_model_is_evaluated(run: Evidence, *, factor: float = 2) -> Iterator[Finding]:
    """After training, an evaluator ran another model of the same shapes, into which nothing was loaded. One of Ignite's
    metrics came out `factor` times worse than it last did for the trained model."""
    trained, evaluated = _weights_seen(run)
    in_training, known = {row.subject_id for row in trained}, {row.fingerprint for row in trained}
    validators = {row.engine_id for row in evaluated if row.subject_id in in_training}
    for row, *_ in _unused_by_training(run):
        is_after_training = bool(trained) and trained[-1].seq < row.seq
        if not is_after_training or row.loaded is not False or row.fingerprint in known:
            continue
        if _has_trained_twin(trained, row) and (fall := next(_falls(run, row.engine_id, validators, factor), None)):
            message = (
                f"{row.engine} ran a {row.subject} that was neither trained nor loaded. {fall} for the trained one."
            )
            yield _stale(run, row, message, 1)


def _falls(run: Evidence, engine_id: int, validators: set[int], factor: float) -> Iterator[str]:
    """The metrics that are so many times worse on this engine than on one of the validators."""
    for metric in run.rows("metric_objects", ["name", "better"], engine_id=engine_id, better=["higher", "lower"]):
        own = run.metrics.get((engine_id, metric.name))
        for other in (run.metrics.get((validator, metric.name)) for validator in validators):
            if own and other:
                now, before = own.values[-1], other.values[-1]
                low, high = (now, before) if metric.better == "higher" else (before, now)
                if high > factor * low >= 0:
                    yield f"Its {metric.name} is {now:.4g}, against {before:.4g}"
