"""Loads that bring in no weights, or not the ones that were meant."""

from collections.abc import Iterator

from event_recorder.checks.evidence import Evidence
from event_recorder.checks.findings import Finding
from event_recorder.checks.registry import rule
from event_recorder.checks.rules.checkpoints.savers import (
    checkpoints,
    is_training,
    layout,
    model_loads,
    weight_snapshots,
)
from event_recorder.schema import Channel
from event_recorder.views.tables import Row

_KEYS_HINT = "Load into the module that was saved, or rename the keys; strict=True would have said so."
_LOAD_EFFECTS = ["evaluated-model-not-trained", "resume-loses-state", "not-learning"]


def _mismatch(load: Row) -> str:
    given = f"The state has {load.unexpected_keys} instead." if load.unexpected else "The state has no other keys."
    return f"Missing: {load.missing_keys}. {given}"


def _is_made_good(run: Evidence, load: Row) -> bool:
    """Whether the next load, before any run, was into the same model: a second try, or the next shard."""
    later = next((row for row in model_loads(run) if row.seq > load.seq and row.model_id == load.model_id), None)
    return later is not None and later.matched > 0 and not any(load.seq < row.seq < later.seq for row in run.runs)


@rule("weights-not-loaded", tables="state_loads", explains=_LOAD_EFFECTS, hint=_KEYS_HINT)
def load_matches_no_key(run: Evidence) -> Iterator[Finding]:
    """With `strict=False`, none of the given keys was the model's, so it kept the weights that it had."""
    for load in model_loads(run):
        if load.missing and not load.matched and not _is_made_good(run, load):
            yield Finding.error(
                load.target,
                f"None of the {load.missing} tensors of {load.target} was loaded from {load.file or 'the given state'}"
                f". {_mismatch(load)}",
                at=load,
                location=load.location,
                evidence={"missing": load.missing, "unexpected": load.unexpected},
            )


@rule("weights-not-loaded", tables="state_loads", explains=_LOAD_EFFECTS, hint=_KEYS_HINT)
def load_skips_a_part(run: Evidence) -> Iterator[Finding]:
    """With `strict=False`, tensors of the model were left out although the state has unused ones of their shapes. If
    it has none, or the part is a new head that is then trained, this is a note."""
    for load in model_loads(run):
        if not (load.missing and load.matched) or _is_made_good(run, load):
            continue
        is_trained = any(training.start and training.start.seq > load.seq for training in run.trainings)
        is_new_head = load.head_missing and (is_trained or load.engine_id in run.trainers)
        is_renamed = load.renamed >= min(load.missing, load.unexpected) > 0
        yield Finding.of(
            "warning" if is_renamed and not is_new_head else "note",
            load.target,
            f"{load.missing} of the {load.missing + load.matched} tensors of {load.target} were not loaded from "
            f"{load.file or 'the given state'}. {_mismatch(load)}",
            at=load,
            location=load.location,
            evidence={"missing": load.missing, "unexpected": load.unexpected, "renamed": load.renamed},
        )


@rule(
    "weights-not-loaded",
    needs=Channel.EVENTS | Channel.STATE,
    tables="checkpoints",
    explains=["evaluated-model-not-trained", "not-learning"],
    hint="torch.load only returns the state. Hand it to model.load_state_dict, and check that no filter empties it.",
)
def file_is_read_and_not_used(run: Evidence) -> Iterator[Finding]:
    """Weights were read from a file, nothing was loaded, and the next run used a model of the same architecture that
    has been neither trained nor loaded."""
    snapshots = [row for row in weight_snapshots(run) if row.moment == "epoch_start"]
    for read in (row for row in checkpoints(run) if row.action == "read" and row.weights):
        used = next((row for row in snapshots if row.seq > read.seq), None)
        held = read.weights.split()
        if used is None or (is_training(run, used) and used.iteration):  # a resume has its own rule
            continue
        is_loaded = any(load.seq > read.seq and not load.aliased for load in model_loads(run))
        is_seen = any(row.fingerprint in held and row.seq > read.seq for row in snapshots)
        is_new = not any(row.subject_id == used.subject_id and row.seq < read.seq for row in snapshots)
        has_own = any(load.model_id == used.subject_id and not load.aliased for load in model_loads(run))
        if layout(used.fingerprint) in map(layout, held) and is_new and not (is_loaded or is_seen or has_own):
            yield Finding.warning(
                used.subject,
                f"The weights in {read.file or 'a checkpoint'} were read, but never reached {used.subject}, which has "
                f"the same shapes and which {used.engine} then used as it was made.",
                at=used,
                location=read.location,
            )


@rule(
    "evaluated-model-not-trained",
    needs=Channel.EVENTS | Channel.STATE,
    tables="checkpoints",
    hint="Load the file that the latest training saved.",
)
def older_training_is_evaluated_again(run: Evidence) -> Iterator[Finding]:
    """After a further training, an evaluator was given a file from before it that had been evaluated already, and
    nothing from the further training was evaluated at all."""
    evaluated = [row for row in weight_snapshots(run) if row.moment == "epoch_start" and not is_training(run, row)]
    for load in (row for row in model_loads(run) if row.file and row.engine is None):
        same = [row for row in evaluated if row.fingerprint == load.weights_after]
        before, after = [row for row in same if row.seq < load.seq], [row for row in same if row.seq > load.seq]
        if not (before and after):
            continue
        newer = [row for row in checkpoints(run) if row.action == "saved" and before[-1].seq < row.seq < load.seq]
        newer = [row for row in newer if row.weights and load.weights not in row.weights.split()]
        newer = [row for row in newer if layout(load.weights) in map(layout, row.weights.split())]
        others = [row for row in evaluated if row.seq > before[-1].seq and row.fingerprint != load.weights_after]
        if newer and not others:
            yield Finding.warning(
                after[0].subject,
                f"{after[0].engine} evaluated the weights of {load.file} for a second time, although training has "
                f"since saved {newer[-1].file}, which was never evaluated.",
                at=after[0],
                location=load.location,
            )


@rule(
    "weights-not-loaded",
    needs=Channel.EVENTS | Channel.STATE,
    tables="snapshots",
    explains=_LOAD_EFFECTS,
    hint="Initialise the model first and load it last, or initialise only its new part.",
)
def loaded_weights_are_replaced(run: Evidence) -> Iterator[Finding]:
    """Between the load and the first run, the model's weights were all drawn anew, as by `model.apply(init)`."""
    for row in (row for row in weight_snapshots(run) if row.reinitialised):
        load = [load for load in model_loads(run) if load.model_id == row.subject_id and load.seq < row.seq][-1:]
        if load and load[0].matched:
            yield Finding.warning(
                row.subject,
                f"{row.subject} was loaded from {load[0].file or 'a state_dict'}, but nothing of those weights was "
                f"left when {row.engine} began: they were initialised again.",
                at=row,
                location=load[0].location,
            )


@rule(
    "weights-not-loaded",
    needs=Channel.EVENTS | Channel.STATE,
    tables="snapshots",
    explains="evaluated-model-not-trained",
    hint="Load into the very object that the evaluator was made with.",
)
def another_instance_is_loaded(run: Evidence) -> Iterator[Finding]:
    """A file was loaded into a model that no engine ever used, and an evaluator then ran another one of the same
    shapes that was neither trained nor loaded."""
    snapshots = weight_snapshots(run)
    trained = [row for row in snapshots if is_training(run, row)]
    known = {row.subject_id for row in trained} | {row.fingerprint for row in trained if row.iteration}
    used = {row.subject_id for row in snapshots}
    for load in model_loads(run):
        if not (load.file and load.matched) or load.model_id in used:
            continue
        if any(row.seq > load.seq and row.fingerprint == load.weights_after for row in snapshots):
            continue  # its weights were copied on into a model that is used
        row = next((row for row in snapshots if row.seq > load.seq and row.moment == "epoch_start"), None)
        if row is None or row.loaded is not False or known & {row.subject_id, row.fingerprint}:
            continue
        if layout(row.fingerprint) == layout(load.weights_after or ""):
            yield Finding.warning(
                row.subject,
                f"{load.file} was loaded into one {load.target}, but {row.engine} ran another, which has its initial "
                "weights.",
                at=row,
                location=load.location,
            )
