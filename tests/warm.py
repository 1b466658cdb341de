"""Runs scripts in forks of an interpreter that has already imported torch, which saves seconds each.

The server imports neither Ignite nor this package, so a fork switches recording on as a new interpreter would.
"""

import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

PATIENCE_S = 240


class Server:
    def __init__(self):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("IGNITE_DEV_DEBUG")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def run(self, arguments, cwd, environments):
        """Run the script once for each environment, side by side."""
        with tempfile.TemporaryDirectory() as folder:
            jobs = [
                {"arguments": arguments, "cwd": str(cwd), "environment": environment, "output": f"{folder}/{number}"}
                for number, environment in enumerate(environments)
            ]
            print(json.dumps(jobs), file=self._process.stdin, flush=True)
            statuses = json.loads(self._process.stdout.readline())
            return [
                subprocess.CompletedProcess(
                    arguments, status, *(Path(f"{job['output']}.{n}").read_text() for n in "12")
                )
                for job, status in zip(jobs, statuses, strict=True)
            ]

    def close(self):
        self._process.kill()  # closing its input would not do: a DataLoader's leftover worker holds that open too
        self._process.communicate()


def _printed(job, descriptor):
    return Path(f"{job['output']}.{descriptor}").read_text()


def serve():
    """Returns only in a fork, with its job."""
    import atexit
    import gc

    import torch._dynamo  # noqa: F401

    gc.freeze()
    if "triton" in sys.modules:  # it would report the frozen objects as leaks
        atexit.register(gc.unfreeze)
    for line in sys.stdin:
        children = []
        for job in json.loads(line):
            if (pid := os.fork()) == 0:
                return job
            children.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)
    sys.exit()


def become(job):
    """Look like a new interpreter. Returns the script's code and globals."""
    import multiprocessing
    import signal

    signal.alarm(PATIENCE_S)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{job['output']}.{descriptor}", os.O_CREAT | os.O_WRONLY), descriptor)
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["environment"])
    multiprocessing.current_process().authkey = os.urandom(32)
    sys.argv, sys.path[0] = job["arguments"], job["cwd"]
    sys.modules["server"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(sys.argv[0])
    if os.environ.get("IGNITE_DEV_DEBUG"):
        import event_recorder  # noqa: F401
    return compile(Path(main.__file__).read_text(), main.__file__, "exec"), vars(main)


if __name__ == "__main__":
    exec(*become(serve()))
