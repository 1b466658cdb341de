"""Loads that bring in no weights, or not the ones that were meant."""

from collections.abc import Iterator

from event_recorder.checks import Evidence, Finding, Row, rule
from event_recorder.views.weights import checkpoints, layout, loads, weights_seen


@rule("weights-not-loaded", tables="loads")
def load_leaves_tensors_out(run: Evidence) -> Iterator[Finding]:
    """With `strict=False`, none of the given keys was the model's. Or some of its tensors were left out although the
    state has unused ones of their shapes, which is a warning. A new head that is then trained is fine, and so is a
    state that is meant to hold a part, such as an adapter's."""
    for load in loads(run, "model"):
        is_trained = load.engine_id in run.trainers or any(training.seq > load.seq for training in run.trainings)
        is_renamed = load.renamed >= min(load.missing, load.unexpected) > 0 and not (load.head_missing and is_trained)
        if load.missing and (is_renamed or not load.matched) and not _is_made_good(run, load):
            message = (
                f"{load.missing} of the {load.missing + load.matched} tensors of {load.target} were not loaded from "
                f"{load.file or 'the given state'}. Missing: {load.missing_keys}. "
                f"The state has {load.unexpected_keys or 'nothing'} instead."
            )
            numbers = {"missing": load.missing, "unexpected": load.unexpected, "renamed": load.renamed}
            yield Finding.of("warning" if load.matched else "error", load.target, message, at=load, evidence=numbers)


def _is_made_good(run: Evidence, load: Row) -> bool:
    """Whether the next load, before any run, was into the same model: a second try, or the next shard."""
    later = next((row for row in loads(run, "model") if row.seq > load.seq and row.model_id == load.model_id), None)
    return later is not None and later.matched > 0 and not any(load.seq < row.seq < later.seq for row in run.runs)


@rule("weights-not-loaded", tables="loads", hint="Hand the state to load_state_dict of the very model that is run.")
def weights_reach_no_model(run: Evidence) -> Iterator[Finding]:
    """Weights were read from a file and no engine ever ran them. The next run used a model of the same shapes that had
    been neither trained nor loaded: the state was filtered away, or went into another instance."""
    seen = [row for row in weights_seen(run) if row.moment == "epoch_start"]
    real_loads = [load for load in loads(run, "model") if not load.aliased]
    for read in checkpoints(run, "read"):
        held = read.weights.split()
        later = [row for row in seen if row.seq > read.seq]
        if not later or layout(later[0].fingerprint) not in map(layout, held):
            continue
        used = later[0]
        is_known = any(row.subject_id == used.subject_id for row in seen if row.seq < read.seq)
        is_loaded = any(load.model_id == used.subject_id for load in real_loads)
        # A teacher may be loaded for use outside any engine, and a resume has a rule of its own.
        is_excused = used.trains and (used.iteration or any(load.seq > read.seq for load in real_loads))
        if not (is_known or is_loaded or is_excused or any(row.fingerprint in held for row in later)):
            message = (
                f"The weights in {read.file or 'a checkpoint'} were read, but never reached {used.subject}, which has "
                f"the same shapes and which {used.engine} then used as it was made."
            )
            yield Finding.warning(used.subject, message, at=used, location=read.location)


@rule(
    "wrong-checkpoint-kept",
    tables="loads",
    hint="state_dict() refers to the live weights. Keep copy.deepcopy(model.state_dict()).",
)
def kept_state_is_not_a_copy(run: Evidence) -> Iterator[Finding]:
    """A trained model was given back its own `state_dict`, which was kept without a copy and has changed along with
    it. The load does nothing, and the last weights stay."""
    trained = {(row.subject_id, row.fingerprint) for row in weights_seen(run) if row.trains and row.moment == "run_end"}
    for load in loads(run, "model"):
        if load.aliased and (load.model_id, load.weights_after) in trained:
            message = (
                f"The state that was loaded into {load.target} is its own live weights and not a copy, so the load "
                "changed nothing and the model keeps the weights of the last iteration."
            )
            yield Finding.error(load.target, message, at=load)
