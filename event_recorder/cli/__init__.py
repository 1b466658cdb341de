"""The `event-recorder` command: parse, call the library, print."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from event_recorder.cli.parser import build_parser
from event_recorder.errors import RecorderError, RecordingWarning, say, warn


def main(argv: Sequence[str] | None = None) -> int:
    """0: fine. 1: found a problem or a difference. 2: could not do the job."""
    args = build_parser().parse_args(argv)
    from event_recorder.cli import commands  # pandas is slow to load, and --help needs none

    with warnings.catch_warnings():
        warnings.simplefilter("always", RecordingWarning)
        warnings.showwarning = _show_warning
        try:
            status: int = getattr(commands, f"run_{args.command}")(args) or 0
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (RecorderError, OSError) as error:
            say(str(error))
            return 2
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    warn(str(message))
