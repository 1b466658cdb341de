"""Printing a command's result, as text or as JSON."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def print_result(args: Namespace, value: object, lines: Iterable[str]) -> None:
    if args.json:
        lines = [json.dumps(_finite(value), indent=2)]
    try:
        for line in lines:
            print(line)
        print(end="", flush=True)
    except BrokenPipeError:  # as under `| head`; the exit status still tells the verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _finite(value: object) -> object:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def with_progress(items: Sequence[T], title: str, unit: str, delay: float) -> Iterable[T]:
    """On a terminal, a bar appears once `delay` seconds have passed."""
    from tqdm import tqdm

    shown: Iterable[T] = tqdm(items, desc=title, unit=unit, delay=delay, leave=False, disable=None)
    return shown
