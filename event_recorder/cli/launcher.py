"""`event-recorder run`: set the variables, run a program, and judge what it recorded."""

import os
import secrets
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from event_recorder.cli import signals
from event_recorder.cli.parser import OPTIONS_OF_VARIABLES
from event_recorder.errors import RecorderError, SettingError, say
from event_recorder.settings import DEFAULT_DIRECTORY, STARTED_BY, VARIABLES, parse_directory
from event_recorder.storage.manifest import Manifest


def run_program(args: Namespace) -> int:
    """The program's own status, unless it succeeded and has a finding as bad as `fail-on`."""
    from event_recorder.cli.verdict import Gate  # pandas is slow to load, and --help needs none

    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command:
        raise SettingError("there is nothing to run; give a command, as in: event-recorder run -- python train.py")
    variables = _variables(args)
    folder = Path(variables["IGNITE_DEV_DEBUG_DIR"])
    gate = Gate(args)  # a mistake in the settings should show now, and not after hours of training
    earlier = _manifests(folder)
    ended = launch(command, variables)

    try:
        runs = _runs_started_by(variables[STARTED_BY], _manifests(folder) - earlier)
        if not runs:
            raise RecorderError(
                f"nothing was recorded in {folder}: the program ran no Ignite engine, "
                "or ignite-event-recorder is not installed for its Python"
            )
        failed = gate.judge_launch(runs)
    except Exception as error:
        if gate.fail_on and ended.status == 0:
            raise
        say(str(error) if isinstance(error, RecorderError | OSError) else f"cannot check the run: {error!r}")
        failed = False
    if ended.shared_signal is not None:
        signals.die_of(ended.shared_signal)
    return ended.status or int(failed and gate.fail_on is not None)


def _variables(args: Namespace) -> dict[str, str]:
    """Our environment, and the options over it. Unlike a bad variable, a bad option is an error."""
    variables = {**os.environ, "IGNITE_DEV_DEBUG": "1", STARTED_BY: secrets.token_hex(4)}
    for variable, option in OPTIONS_OF_VARIABLES.items():
        given = getattr(args, variable)
        if given is None:
            continue
        text = option.separator.join(given) if isinstance(given, list) else given
        _, parse = VARIABLES[variable]
        try:
            parse(text)
        except SettingError as error:
            raise SettingError(f"{option.flags[0]}: {error}") from None
        variables[variable] = text
    # The program may change its working directory.
    folder = parse_directory(variables.get("IGNITE_DEV_DEBUG_DIR", "").strip() or DEFAULT_DIRECTORY)
    return {**variables, "IGNITE_DEV_DEBUG_DIR": str(folder)}


def launch(command: list[str], variables: dict[str, str], stdout: int | None = None) -> signals.Exit:
    program, *arguments = command
    if sys.platform == "win32":
        # Windows looks beside this process's executable before PATH, and there finds the Python outside the venv.
        program = shutil.which(program) or program
    try:
        return signals.run_to_end([program, *arguments], variables, stdout)
    except OSError as error:
        hint = f"; try: event-recorder run -- python {shlex.join(command)}" if command[0].endswith(".py") else ""
        raise RecorderError(f"cannot run {command[0]}: {error.strerror}{hint}") from None


def _manifests(folder: Path) -> set[Path]:
    return set(folder.glob("*/manifest-*.json"))


def _runs_started_by(launcher: str, manifests: Collection[Path]) -> list[Path]:
    """Oldest first. Other launches of a sweep may be writing into the same folder."""
    started: dict[Path, int] = {}
    for path in manifests:
        with suppress(ValueError, OSError, RecorderError):
            manifest = Manifest.read(path)
            if manifest.settings.get("started_by") == launcher:
                started[path.parent] = manifest.started_ns
    return sorted(started, key=started.__getitem__)
