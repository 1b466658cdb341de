"""The tables of batches and samples. They hold summaries, indices and counts, and never a sample or its hash."""

from event_recorder.schema.columns import FINGERPRINT, SHAPE, SPREAD
from event_recorder.schema.definitions import BY_FUNCTION, Channel, Column, Compared, Table

_LOADER = Column("location", "text", "The user's `file:line` that made the `DataLoader`, if there is one")
_PASS = Column("pass_id", "int", "Numbers a process's passes in the order in which they began")
_PATH = Column("path", "text", "The leaf of the batch, as in `tensors`")
_COMPARED = ("path", "shape", "dtype"), ("mean", "std", "min", "max", "fingerprint")

MAIN = (
    Table(
        "tensors",
        Channel.DATA | Channel.OUTPUT,
        "Leaf of a batch or an output",
        (
            Column("source", "text", "`batch` or `output`"),
            Column("path", "text", "Keys and indices joined by dots; empty if the leaf is the whole"),
            SHAPE,
            Column("dtype", "text", "Such as `float32`; the Python type of anything but an array"),
            Column("device", "text", "Null for anything but an array"),
            Column("has_graph", "bool", "It holds an autograd graph"),
        ),
        (
            *SPREAD,
            FINGERPRINT,
            Column("live_graphs", "int", "Graphs of earlier outputs at this path that are still alive, up to 64"),
        ),
        sampled=True,
        grouped=True,
        is_detail=True,
        trace=BY_FUNCTION,
        compared=(
            Compared("batch", *_COMPARED, order=3, part=(Channel.DATA, "batch")),
            Compared("output", *_COMPARED, order=4, part=(Channel.OUTPUT, "output")),
        ),
    ),
)

EVIDENCE = (
    Table(
        "batch_indices",
        Channel.DATA,
        "Batch from a `DataLoader` whose step was an incident or was asked for, or on which a fetch or a metric raised",
        (
            Column("reason", "text", "`requested`, `fetch`, or the kind of incident"),
            Column("count", "int", "How many indices the sampler gave"),
            Column("indices", "ints", "The first 65,536 of them, which index `loader.dataset`"),
            Column("nonfinite_indices", "ints", "Those of samples with NaN or infinity, where that is certain"),
        ),
    ),
    Table(
        "sample_passes",
        Channel.DATA,
        "First pass of an engine over some data, as far as its samples were hashed",
        (
            _PASS,
            _LOADER,
            Column("dataset_id", "int", "The same for one data set in every loader"),
            Column("trains", "bool", "Its steps called backward"),
            Column("began", "int", "The outermost engine's iteration at its first step"),
            Column("batches", "int", "How many were hashed"),
            Column("available", "int", "How many the data has; -1 if unknown"),
            Column("samples", "int", "How many were hashed"),
            Column("dropped", "int", "How many samples the loader's `drop_last` leaves out"),
            Column("inputs", "text", "The leaves by which samples are told apart, joined by commas"),
            Column("exact", "bool", "Every value of every leaf was hashed"),
            Column("variety", "int", "Different values within one input: the median over the first samples"),
            Column("distinct", "int", "Different inputs"),
            Column(
                "distinct_indices", "int", "Different indices: fewer than samples if they are drawn with replacement"
            ),
            Column("repeated", "int", "Samples whose input occurs more than once"),
            Column("equal_pairs", "int", "Pairs of samples with equal inputs"),
        ),
    ),
    Table(
        "sample_labels",
        Channel.DATA,
        "Leaf with one whole number, or one one-hot row, for each sample of such a pass",
        (
            _PASS,
            _PATH,
            Column("classes", "int", "Different labels"),
            Column("singletons", "int", "Labels that one sample alone has"),
            Column("chance", "float", "Probability that two samples drawn at random have the same label"),
            Column("changes", "int", "Samples whose label differs from that of the sample before"),
            Column("uniform_batches", "int", "Batches that hold one label"),
            Column("equal_pairs", "int", "Pairs of samples that are equal in all other leaves; null if there are none"),
            Column("agreeing_pairs", "int", "Those of them with the same label"),
        ),
    ),
    Table(
        "sample_comparisons",
        Channel.DATA,
        "Evaluation pass against a training pass, or a leaf of a pass against the second pass over its data set",
        (
            Column("kind", "text", "`overlap` of inputs, `labels` of both passes, or `repeat`"),
            Column("pass_id", "int", "The evaluation pass; of a repeat, the first pass"),
            Column("training_pass_id", "int", "The training pass; null for a repeat"),
            _PATH,
            Column("shared", "int", "Of an overlap: evaluated samples that are also in the training pass"),
            Column("shared_indices", "int", "Those whose index is, if both are parts of one data set; else null"),
            Column("unseen_classes", "int", "Of labels: those that the training pass does not have"),
            Column("unseen_samples", "int", "Evaluated samples with these labels"),
            Column("holds", "text", "Of a repeat: `label`, `number`, `floats`, `bytes`, `integers` or `text`"),
            Column("shape", "ints", "Of one sample"),
            Column("by_index", "bool", "Samples were matched by their index, rather than by their position"),
            Column("compared", "int", "Samples of the second pass that have a match in the first"),
            Column("changed", "int", "Those of them in which this leaf differs"),
        ),
    ),
)
