"""Staying out of `torch.compile`'s way. Importing this loads neither torch nor its compiler."""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

#: These wait for the compiler to be imported, and for the next call of `never_compile`.
_never_compiled: list[CodeType] = []


def is_compiling() -> bool:
    """Whether the caller is being traced. A call of ours would then split the graph, or fail under `fullgraph`."""
    if "torch._dynamo" not in sys.modules:
        return False
    import torch

    if "is_compiling" in torch.compiler.__all__:  # from torch 2.3. In 2.2, `hasattr` would split the graph
        return torch.compiler.is_compiling()
    return bool(torch._utils.is_compiling())


def dynamo_check() -> Callable[[], bool]:
    """As `is_compiling`, for a patch, which asks at every call. torch's own is a bare `return False` to Python."""
    found: Callable[[], bool] = getattr(sys.modules["torch"].compiler, "is_dynamo_compiling", is_compiling)
    return found


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It would trace a hook on a node into its graph."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def never_compile(*codes: CodeType) -> None:
    """Keep the compiler from taking up these functions when it meets them between two graphs."""
    _never_compiled.extend(codes)
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    while skip_code is not None and _never_compiled:
        skip_code(_never_compiled.pop())


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` from tracing a function, without importing the compiler for a script that never does."""
    disabled: Callable[P, T] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        nonlocal disabled
        if disabled is None:
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return function(*args, **kwargs)
            disabled = disable(function)
        return disabled(*args, **kwargs)

    return call
