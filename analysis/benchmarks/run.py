"""Run the benchmarks: all of them, or those named."""

import os
import platform
import sys
from importlib import import_module

SUITES = ("dispatch", "models", "footprint", "reading")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(SUITES)}")
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # before torch and numpy are loaded
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for name in sys.argv[1:] or SUITES:
        suite = import_module(name)
        print(f"\n{name}: {suite.__doc__}", flush=True)
        suite.main()
