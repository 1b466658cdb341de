"""The `event-recorder` command: parse, call the library, print."""

import io
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence

from event_recorder.cli.launcher import run_program
from event_recorder.cli.parser import parse
from event_recorder.errors import RecorderError, RecordingWarning, say, warn, write_line
from event_recorder.settings import environment

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """0: fine. 1: found a problem or a difference. 2: could not do the job."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names are the user's, and the terminal may be ASCII
    args = parse(list(sys.argv[1:] if argv is None else argv))
    with warnings.catch_warnings():
        warnings.simplefilter("always", RecordingWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            return _dispatch(args)
        except KeyboardInterrupt:
            return _INTERRUPTED
        except (RecorderError, OSError) as error:
            say(str(error))
        except Exception as error:  # Python would exit with 1, which a CI gate takes for a finding
            if environment().stacktrace:
                write_line(traceback.format_exc().rstrip())
            say(f"{args.command} failed unexpectedly: {error!r} (IGNITE_DEV_DEBUG_STACKTRACE=1 shows where)")
    return 2


def _dispatch(args: Namespace) -> int:
    if args.command == "run":
        return run_program(args)
    from event_recorder.cli import commands  # pandas is slow to load, and --help needs none

    status: int | None = getattr(commands, f"run_{args.command}")(args)
    return status or 0
