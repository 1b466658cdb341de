"""Patches that can be undone.

A function is patched in place: it keeps its identity, and is given other code. Putting a wrapper under its name would
break pickle and TorchScript, which know functions by identity, and would miss those who had imported it already.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType
from typing import Any

from event_recorder.introspect.python.frames import PATCH_FILE
from event_recorder.introspect.torch.compiler import dynamo_check, never_compile, uncompiled
from event_recorder.runtime.faults import contained
from event_recorder.runtime.import_watch import ImportWatch

#: A function of Ignite's, torch's or the user's, which gets whatever its caller gave.
Original = Callable[..., Any]

_ABSENT = object()
#: A patched function's code. It keeps its parameters, as the compiler remembers those of a function, and its closure.
#: Its globals stay its own too, so `route` is put among them.
_DETOUR = """
def enclosing({cells}):
    def patched({parameters}):
        {declaration}
        __tracebackhide__ = True
        _is_compiling_, _original_, _wrapper_ = {route}
        if _is_compiling_():
            return _original_({arguments})
        return _wrapper_(_original_, {handed_on})
    return patched
"""


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()
        self.on_undo = self._undo.callback
        #: The owner and name of each function that is patched.
        self.functions: list[tuple[Any, str]] = []

    def wrap(self, owner: object, name: str, wrapper: Original, *, packed: bool = False) -> None:
        """Route a function's calls through `wrapper(original, *args, **kwargs)`, except while they are compiled.

        Each argument that can be is passed by position, with its default if the caller left it out. If `packed`,
        `*args` and `**kwargs` are passed as a tuple and a dict, which makes the call several times cheaper.
        """
        function = getattr(owner, name)
        if type(function) is property:
            function = function.fget
        if type(function) is not FunctionType:  # such as a mock
            return
        route = f"_event_recorder_{id(function):x}_{wrapper.__name__}"
        original, detour = _copy(function), _detour(function.__code__, route, packed)
        self.on_undo(_restore_code, function, original)
        # This stays after an undo, as another thread may be just about to read it.
        function.__globals__[route] = dynamo_check(), original, _unseen_by_warnings(wrapper)
        vars(function)["__wrapped__"] = original
        function.__code__ = detour
        self.functions.append((owner, name))
        never_compile(detour, wrapper.__code__)

    def before(self, owner: object, name: str, note: Callable[..., object]) -> None:
        """Call `note(*args, **kwargs)` whenever a function is called."""
        guarded = uncompiled(contained(note))

        def announce(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            guarded(*args, **kwargs)
            return original(*args, **kwargs)

        self.wrap(owner, name, announce)

    def after(self, owner: object, name: str, note: Callable[..., object]) -> None:
        """Call `note(result, *args, **kwargs)` whenever a function has returned."""
        guarded = uncompiled(contained(note))

        def report(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(*args, **kwargs)
            guarded(result, *args, **kwargs)
            return result

        self.wrap(owner, name, report)

    def hook(self, owner: object, name: str, wrapper: Original) -> None:
        """As `wrap`, for a hook that is meant to be replaced, such as `sys.excepthook`."""
        original = getattr(owner, name)
        self.set(owner, name, functools.update_wrapper(functools.partial(wrapper, original), original))

    def set(self, owner: object, name: str, value: object) -> None:
        self.on_undo(_restore, owner, name, vars(owner).get(name, _ABSENT), value)
        setattr(owner, name, value)

    def when_imported(self, module: str, callback: Callable[[], object]) -> None:
        self.on_undo(ImportWatch(module, contained(callback)).cancel)

    def undo(self) -> None:
        self._undo.close()


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


@functools.cache
def _detour(replaced: CodeType, route: str, packed: bool) -> CodeType:
    bare = FunctionType(replaced, {}, closure=tuple(CellType() for _ in replaced.co_freevars))
    signature = inspect.signature(bare)
    arguments = [
        f"{name}={name}" if parameter.kind is parameter.KEYWORD_ONLY else str(parameter)
        for name, parameter in signature.parameters.items()
    ]
    cells = ", ".join(replaced.co_freevars)
    source = _DETOUR.format(
        cells=cells,
        declaration=f"nonlocal {cells}" if cells else "",
        parameters=str(signature)[1:-1],
        arguments=", ".join(arguments),
        handed_on=", ".join(signature.parameters if packed else arguments),
        route=route,
    )
    names: dict[str, Any] = {}
    exec(compile(source, PATCH_FILE, "exec"), names)
    code: CodeType = names["enclosing"](*replaced.co_freevars).__code__
    return code.replace(co_name=replaced.co_name)


def _restore_code(function: FunctionType, original: FunctionType) -> None:
    function.__code__ = original.__code__
    vars(function).pop("__wrapped__", None)
    vars(function).update(vars(original))


def _restore(owner: object, name: str, original: object, ours: object) -> None:
    if vars(owner).get(name) is not ours:  # someone has patched over it, and ours passes calls through
        return
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def _unseen_by_warnings(wrapper: Original) -> Original:
    """Keep a wrapper from shifting `stacklevel`, so that warnings go on naming the user's line."""
    if wrapper.__code__.co_filename != PATCH_FILE:
        wrapper.__code__ = wrapper.__code__.replace(co_filename=PATCH_FILE)
    return wrapper
