"""The compiled kernel, where the install could build it. Importing this loads neither torch nor NumPy."""

import sysconfig
from contextlib import suppress

is_available = False
# A free-threaded Python crashes on loading a kernel that another Python has built in the same checkout.
if not sysconfig.get_config_var("Py_GIL_DISABLED"):
    with suppress(ImportError):
        from event_recorder.stats._kernel import INTERFACE
        from event_recorder.stats._kernel import summarise as summarise

        is_available = INTERFACE == 2  # an editable install keeps its build when the source changes


def backend() -> str:
    """What takes the statistics of tensors in main memory."""
    return "compiled kernel" if is_available else "NumPy"
