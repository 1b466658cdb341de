"""Calls of modules, as their frames show them."""

import traceback
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from event_recorder.identity import is_a, is_one_of
from event_recorder.introspect.python.definitions import construction_site
from event_recorder.introspect.python.frames import is_users, user_frames
from event_recorder.introspect.python.objects import attributes, field
from event_recorder.introspect.python.values import leaves
from event_recorder.introspect.torch.modules import parts_of, unwrapped
from event_recorder.introspect.torch.tensors import dtype_name, is_tensor, shape_of, unobserved

#: Every call of a module passes through this, before any of its hooks.
MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
DROPOUT_CALLS = frozenset(id(getattr(functional, name).__code__) for name in _DROPOUTS)

_BOUNDS: dict[type, tuple[float, float]] = {
    nn.Sigmoid: (0, 1),
    nn.Hardsigmoid: (0, 1),
    nn.Tanh: (-1, 1),
    nn.Softsign: (-1, 1),
    nn.RNNBase: (-1, 1),
    nn.LSTMCell: (-1, 1),
    nn.GRUCell: (-1, 1),
}
#: The layers that pass `batch_first` on to the attention inside them, innermost first.
_TRANSFORMER_PARTS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.Transformer)


class LayerName(NamedTuple):
    model: str | None
    layer: str


def layer_names(models: Iterable[tuple[str, nn.Module]]) -> dict[int, LayerName]:
    """By the id of the module."""
    names: dict[int, LayerName] = {}
    for model_name, model in models:
        for part in parts_of(model, unregistered=True):
            names.setdefault(id(part.module), LayerName(model_name, part.name))
    return names


def name_of(module: nn.Module, names: dict[int, LayerName]) -> LayerName:
    inner = unwrapped(module)
    return names.get(id(inner)) or LayerName(None, type(inner).__name__)


def called_module(frame: FrameType) -> tuple[nn.Module, list[tuple[str, torch.Tensor]]]:
    """The module of a `MODULE_CALL` frame, and the tensors among its arguments with their paths."""
    variables = frame.f_locals  # a snapshot, but of arguments, which the frame keeps alive anyway
    arguments = {**dict(enumerate(variables["args"])), **variables["kwargs"]}
    return variables["self"], tensors_in(arguments)


def tensors_in(value: object) -> list[tuple[str, torch.Tensor]]:
    if is_tensor(value):
        return [("", value)]
    return [(path, leaf) for path, leaf in leaves(value) if is_tensor(leaf)]


def bounds_of(module: nn.Module) -> tuple[float, float] | None:
    """The range that its output cannot leave."""
    settings = attributes(module)
    if is_a(module, nn.Hardtanh):
        return settings["min_val"], settings["max_val"]
    if is_a(module, nn.RNNBase) and (settings["mode"] == "RNN_RELU" or settings["proj_size"]):
        return None
    return next((bounds for kind, bounds in _BOUNDS.items() if is_a(module, kind)), None)


def is_sequence_layer(module: nn.Module) -> bool:
    return is_one_of(module, nn.RNNBase, nn.MultiheadAttention)


def made_at(chain: list[tuple[nn.Module, LayerName]], frame: FrameType) -> str | None:
    """The user's line that made the last of these modules, each of which calls the next."""
    files = [file for module, _ in reversed(chain) if (file := _source_file(module)) is not None]
    files += [user.f_code.co_filename for user in user_frames(frame)]
    files = [file for file in dict.fromkeys(files) if is_users(file)]
    makers = [link for link in reversed(chain) if is_one_of(link[0], *_TRANSFORMER_PARTS)] or chain[-1:]
    sites = (construction_site(type(module).__name__, _attribute(name), files) for module, name in makers)
    return next(filter(None, sites), None)


def _attribute(name: LayerName) -> str:
    """`encoder.layers.0` was assigned to `layers`."""
    return next((part for part in reversed(name.layer.split(".")) if not part.isdigit()), "") or name.model or ""


def _source_file(module: nn.Module) -> str | None:
    forward = vars(type(module)).get("forward")
    return forward.__code__.co_filename if type(forward) is FunctionType else None


def frames_of(error: BaseException) -> list[FrameType]:
    """Outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_lineno is not None]


@unobserved
def described(tensors: Iterable[torch.Tensor]) -> str:
    """Such as `float32[8, 3], int64[8] on cuda:0`."""
    return ", ".join(
        f"{dtype_name(tensor)}{list(shape_of(tensor))}" + ("" if tensor.is_cpu else f" on {tensor.device}")
        for tensor in tensors
    )


@unobserved
def batch_size_of(batch: object, loader: Any, *, is_last: bool) -> int | None:
    """How many samples a batch holds. Its first axis may be time, and an epoch's last batch may be short."""
    shapes = [shape for _, tensor in tensors_in(batch) if (shape := shape_of(tensor))]
    if not shapes:
        return None
    largest = max(shapes, key=len)
    if is_a(loader, torch.utils.data.DataLoader) and field(loader, "batch_sampler") is not None:
        if field(loader, "collate_fn") is torch.utils.data.default_collate:
            return shapes[0][0]
        if not is_last and (planned := field(loader, "batch_size")) in largest[:2]:
            return int(planned)
    # Labels and lengths have one number for each sample.
    counts = {shape[0] for shape in shapes if len(shape) == 1 or shape[1:] == (1,)} & set(largest[:2])
    return counts.pop() if len(counts) == 1 else None
