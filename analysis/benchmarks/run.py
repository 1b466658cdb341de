"""Run the benchmarks: all of them, or those named."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version

from event_recorder.stats.kernel import backend

SUITES = ("dispatch", "models", "footprint", "reading", "files", "checking", "watching")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(SUITES)}")
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # before torch and numpy are loaded
    versions = f"Python {platform.python_version()}, torch {version('torch')}, Ignite {version('pytorch-ignite')}"
    print(f"{platform.machine()}, {os.cpu_count()} cores, {versions}; statistics: {backend()}")
    for name in sys.argv[1:] or SUITES:
        suite = import_module(name)
        print(f"\n{name}: {suite.__doc__}\n", flush=True)
        suite.main()
