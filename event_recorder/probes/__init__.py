"""Reversible patches of Ignite and torch. They record facts and judge nothing."""

from functools import partial
from importlib import import_module

from event_recorder.introspect.torch.compiler import is_compiling, never_compile
from event_recorder.probes import emit
from event_recorder.runtime.patching import Patches

#: A module that has no `install(patches)` patches nothing, and its probes are simply registered.
#: Before a step, probes are called in this order, and after it in reverse.
_MODULES = (
    "engine.runs",
    "engine.dataloader",
    "engine.exceptions",
    "engine.registrations",
    "engine.incidents",
    "data.tensors",
    "process.memory",
    "metrics.values",
    "model.modes",
    "optim.backward",
    "optim.optimizer",
    "optim.clipping",
    "optim.scheduler",
    "model.weights",
    "model.parameters",
    "optim.buffers",
    "optim.cuda_graphs",
    "process.warnings",
    "optim.objectives",
    "metrics.stopping_scores",
    "data.indices",
    "data.passes",
    "checkpoints.files",
    "checkpoints.kept",
    "checkpoints.loads",
    "metrics.objects",
    "checkpoints.snapshots",
    "engine.device_times",
    "model.layers",  # last, so that it follows the step and no other probe
)


def install(patches: Patches) -> None:
    from event_recorder.probes.hooks import probes_in, register  # here, as it may not import with this Ignite

    patches.when_imported("torch._dynamo", partial(never_compile, is_compiling.__code__))
    patches.on_undo(setattr, emit, "has_used_device", False)
    for name in _MODULES:
        module = import_module(f"{__name__}.{name}")
        if hasattr(module, "install"):
            module.install(patches)
        else:
            for probe in probes_in(module):
                register(patches, probe)
