"""The kinds of finding. Each is declared once, with its fix and what it can lead to."""

from dataclasses import dataclass

from event_recorder.schema import Channel


@dataclass(frozen=True)
class Kind:
    #: The fix, unless a rule or a finding has its own.
    hint: str = ""
    #: Without these channels, the kind is reported as not checked.
    needs: Channel = Channel.EVENTS
    #: The kinds that become its effects, joined by spaces.
    explains: str = ""
    #: It names no cause, so a finding that nothing explains lists the causes that were ruled out.
    symptom: bool = False
    #: A `table` or `table.column`. In a run with nothing there, it could not have fired, and is not called ruled out.
    given: str = "steps"


_TRAINING = Channel.DATA | Channel.OUTPUT | Channel.OPTIM
_GRADIENTS = Channel.OPTIM | Channel.GRADS

#: What follows when the weights do not change, when they change too much, and when they go towards the wrong thing.
_UNTRAINED = "not-learning weights-not-moving evaluated-model-not-trained early-stopping-misfire"
_UNSTABLE = "not-learning learning-rate-too-high exploding-gradients non-finite dead-relu amp-steps-skipped spike"
_MISTRAINED = "not-learning weights-not-moving learning-rate-too-high dead-relu early-stopping-misfire evaluation-stuck"
#: What follows when an evaluation gives the wrong numbers.
_MISJUDGED = "early-stopping-misfire wrong-checkpoint-kept evaluation-stuck"

KINDS = {
    # Engines and handlers
    "run-failed": Kind("`event-recorder show` prints the first failure's traceback, and recording.errors has all."),
    "swallowed-exception": Kind(
        "Ignite goes on after any EXCEPTION_RAISED handler returns. End yours with `raise error`.",
        explains="handler-never-fires gradients-discarded repeated-batches not-learning",
        given="errors",
    ),
    "duplicate-handler": Kind(
        "Attach it once, outside any loop, or use the handle that add_event_handler returns as a context manager. In a "
        "notebook, make the engine in the cell that attaches its handlers.",
        explains="scheduler-wrong-cadence early-stopping-misfire memory-growth",
        given="registrations",
    ),
    "handler-never-fires": Kind("Check its engine, its event and its filter against the run's length."),
    "handler-order": Kind(
        "Attach the reader after the writer, or to the COMPLETED event of the engine that computes the value.",
        needs=Channel.STATE,
        explains="early-stopping-misfire wrong-checkpoint-kept wrong-state-read",
    ),
    "wrong-state-read": Kind(needs=Channel.STATE | Channel.OUTPUT, explains="early-stopping-misfire"),
    "resume-restarts": Kind("Load the engine's state along with the model's and the optimizer's, before run()."),
    # Data
    "data-exhausted": Kind(
        "Give run() something that can be iterated again, such as a DataLoader or a list, not an iterator.",
        explains="handler-never-fires early-stopping-misfire scheduler-wrong-cadence",
    ),
    "stale-epoch-length": Kind("Set engine.state.epoch_length = len(data) along with the new data."),
    "repeated-batches": Kind(
        "Make the iterator once and keep drawing from it. Give each worker and each rank its own share of the data.",
        needs=Channel.DATA | Channel.OPTIM,
    ),
    "unshuffled-data": Kind(
        "Give the training DataLoader shuffle=True, or shuffle the samples before they are cut into batches.",
        needs=_TRAINING,
        explains="not-learning learning-rate-too-high bad-targets exploding-gradients evaluation-stuck",
        given="sample_labels",
    ),
    "conflicting-labels": Kind(
        "Open two samples with different labels and compare them. Check the paths and indices in __getitem__.",
        needs=_TRAINING,
        explains="not-learning evaluation-stuck",
        given="sample_labels",
    ),
    "bad-targets": Kind(
        "Look for stray labels in the data, at how labels are converted, and at whether the loss fits them.",
        needs=Channel.DATA | Channel.OUTPUT,
        explains=f"{_MISTRAINED} {_UNSTABLE} run-failed swallowed-exception validation-mismatch metric-miswired",
        given="losses",
    ),
    "target-leak": Kind(needs=Channel.OUTPUT, explains="evaluation-stuck", given="losses.same_as_input"),
    "validation-leak": Kind(
        "Split once, before any copying or oversampling, and build both loaders from that split.", needs=_TRAINING
    ),
    "validation-mismatch": Kind(needs=_TRAINING, explains=_MISJUDGED),
    "random-validation": Kind(
        "Give the validation set a transform of its own, without the random steps. Subsets share their parent's.",
        needs=_TRAINING,
        explains="early-stopping-misfire",
    ),
    # Models
    "constant-inputs": Kind(
        "Look at how the inputs are read and scaled: an integer division, a cast, or an index that never changes.",
        needs=Channel.OUTPUT,
        explains=f"{_MISTRAINED} {_UNTRAINED} repeated-batches conflicting-labels validation-leak validation-mismatch "
        "unnormalised-inputs",
        given="layers",
    ),
    "unnormalised-inputs": Kind(
        "Scale the inputs to about zero mean and unit variance before the first layer.",
        needs=Channel.OPTIM,
        explains=_UNSTABLE,
        given="layer_inputs.parameter",
    ),
    "wrong-batch-axis": Kind(
        "Set batch_first to match the input, which needs three axes, or swap the first two of them.",
        needs=Channel.OUTPUT,
        explains=_MISTRAINED,
        given="sequence_layers",
    ),
    "wrong-loss-input": Kind(
        "Give the loss the raw logits. Apply softmax or sigmoid only where you need probabilities.",
        needs=Channel.OUTPUT,
        explains=f"{_MISTRAINED} {_UNSTABLE} validation-mismatch",
        given="losses",
    ),
    "loss-broadcast": Kind(
        "Give predictions and targets one shape, as with prediction.squeeze(1) or target.view_as(prediction).",
        needs=Channel.OUTPUT,
        explains=_MISTRAINED,
        given="layers",
    ),
    "wrong-module-mode": Kind(
        "Call model.train() at the top of the training step, and model.eval() at the top of the evaluation step.",
        needs=Channel.OUTPUT | Channel.OPTIM,
        explains="evaluation-stuck",
        given="modes.sensitive_layers",
    ),
    "output-holds-graph": Kind(
        "Return, add up and store .item() or .detach(), and evaluate under torch.no_grad().",
        needs=Channel.OUTPUT | Channel.OPTIM,
        explains="memory-growth",
    ),
    "non-finite": Kind(
        "Record again with IGNITE_DEV_DEBUG_INSPECT set to its iteration, which names the operation and its line.",
        needs=Channel.DATA | Channel.OUTPUT | Channel.GRADS,
        explains="amp-steps-skipped dead-relu early-stopping-misfire rank-divergence handler-never-fires not-learning "
        "weights-not-moving evaluation-stuck run-failed spike",
    ),
    "parameter-not-in-optimizer": Kind(
        "Build the optimizer after the model is complete and give it these parameters, or freeze them with "
        "requires_grad_(False).",
        needs=Channel.OPTIM,
        explains=_UNTRAINED,
    ),
    "detached-graph": Kind(
        "Look for detach(), item(), .data, torch.tensor(...), no_grad or a trip through numpy on their way to the "
        "loss. If they are unused, remove or freeze them.",
        needs=_GRADIENTS,
        explains=_UNTRAINED,
    ),
    "dead-relu": Kind(
        "Lower the learning rate, check the initialisation and biases, or use LeakyReLU, GELU or Softplus. An output "
        "layer rarely wants a ReLU.",
        needs=_GRADIENTS,
        explains=_UNTRAINED,
        given="parameters.rectified",
    ),
    # Gradients, optimizers and schedules
    "missing-zero-grad": Kind(
        "Call zero_grad() once between an update and the next backward pass.", needs=Channel.OPTIM, explains=_UNSTABLE
    ),
    "gradients-discarded": Kind(
        "Clear gradients right after the optimizer's step, not between a backward pass and the step that needs it.",
        needs=_GRADIENTS,
        explains=f"{_UNTRAINED} dead-relu",
    ),
    "missing-optimizer-step": Kind(
        "Call step() on this optimizer after backward, and check the condition that guards it.",
        needs=Channel.OPTIM,
        explains=f"{_UNTRAINED} gradients-discarded scheduler-no-effect scheduler-wrong-cadence",
    ),
    "spike": Kind(
        "Look at the samples of that batch.", needs=Channel.OPTIM, explains="not-learning dead-relu", given="incidents"
    ),
    "exploding-gradients": Kind(
        "Lower the learning rate, average the loss rather than summing it, or clip the gradients.",
        needs=Channel.GRADS,
        explains=f"{_UNSTABLE} early-stopping-misfire",
    ),
    "amp-steps-skipped": Kind(
        "Make one GradScaler for the whole run and call update() after each step. If its scale only falls, compute the "
        "loss in float32, or use bfloat16.",
        needs=Channel.OPTIM,
        explains="scheduler-no-effect weights-not-moving not-learning",
        given="optimizer_steps.scale",
    ),
    "scheduler-wrong-cadence": Kind(
        "State the schedule in what the scheduler counts: in iterations if it is stepped in each, and else in epochs.",
        needs=Channel.OPTIM,
        explains="early-stopping-misfire weights-not-moving not-learning",
        given="scheduler_steps",
    ),
    "scheduler-no-effect": Kind(
        "Make the scheduler for the optimizer that trains, once that is final, and step it during the run.",
        needs=Channel.OPTIM,
        explains="dead-relu weights-not-moving not-learning",
        given="schedulers",
    ),
    "learning-rate-too-high": Kind(
        "Divide the learning rate by ten until the loss falls, or look for one with FastaiLRFinder.",
        needs=_TRAINING | Channel.GRADS,
        explains="not-learning dead-relu early-stopping-misfire spike",
    ),
    "weights-not-moving": Kind(
        "Raise the learning rate. If it is as you meant it, check the scheduler, the clipping and the loss.",
        needs=_GRADIENTS,
        explains=_UNTRAINED,
    ),
    "not-learning": Kind(
        "Try to overfit one batch: run([batch], max_epochs=200). If that fails, look at the model and the loss. If it "
        "works, check that inputs and targets belong together, and try a rate ten times higher and lower.",
        needs=_TRAINING,
        symptom=True,
    ),
    # Metrics
    "evaluation-stuck": Kind(
        "Run the evaluator on the training data. If it is stuck there too, look at its model, its step and its "
        "metrics. If not, compare how the two sets of data and their labels are made.",
        needs=_TRAINING,
        explains="early-stopping-misfire",
        symptom=True,
    ),
    "metric-miswired": Kind(
        "Make a metric object of its own for each name, engine and usage.",
        needs=Channel.OUTPUT,
        explains="run-failed swallowed-exception",
    ),
    "early-stopping-misfire": Kind(
        "Call it once after each validation, on an evaluator that sees the validation data alone.",
        needs=Channel.STATE | Channel.OUTPUT,
        explains="handler-never-fires",
    ),
    "evaluated-model-not-trained": Kind(
        "Give the evaluator the model that is trained, or copy its weights over before each evaluation.",
        needs=Channel.STATE | Channel.OPTIM | Channel.OUTPUT,
        explains=f"{_MISJUDGED} metric-miswired",
    ),
    # Checkpoints
    "wrong-checkpoint-kept": Kind(needs=Channel.STATE | Channel.OUTPUT),
    "weights-not-loaded": Kind(
        "Load into the module that was saved, or rename the keys; strict=True would have said so.",
        needs=Channel.STATE,
        explains="evaluated-model-not-trained resume-loses-state not-learning evaluation-stuck",
        given="checkpoints",
    ),
    "resume-loses-state": Kind(
        "See that the checkpoint has the state of each part, and load them all once they have been made.",
        needs=Channel.STATE | Channel.OPTIM,
        explains="scheduler-wrong-cadence not-learning",
        given="loads",
    ),
    # Processes
    "memory-growth": Kind(
        "Look for a list, dict or cache that keeps tensors, outputs or figures. If it is a buffer with a limit, ignore "
        "this. tracemalloc or torch.cuda.memory._record_memory_history() shows who allocates.",
        needs=Channel.OUTPUT,
        symptom=True,
    ),
    "slow-data": Kind(
        "Load with workers (num_workers, persistent_workers), cache what is read again, or preprocess ahead. "
        "IGNITE_DEV_DEBUG_FAKE_DATA=1 shows what there is to gain."
    ),
    "slow-handler": Kind(
        "Run it less often, as with Events.ITERATION_COMPLETED(every=100), or move its waiting to a thread."
    ),
    "slowing-down": Kind(
        "Look for something that each step adds to and goes through: a list, hooks that are never removed, a graph.",
        needs=Channel.DATA,
    ),
    "rank-divergence": Kind(
        "Wrap the model in DistributedDataParallel and call the wrapper, not its .module; step and schedule alike on "
        "every rank.",
        needs=_GRADIENTS,
    ),
    "rank-only-collective": Kind(
        "Run it on every rank, and keep only the printing to rank 0. Ignite's metrics and DiskSaver need all ranks.",
        explains="handler-never-fires rank-divergence run-failed",
    ),
    "regression": Kind(
        "`event-recorder diff BASELINE RUN` tells where they part. If it is meant, record a new baseline."
    ),
}
