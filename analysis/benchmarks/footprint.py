"""Start-up, disk, memory and pauses."""

import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from dispatch import bare, no_op_engine
from harness import measured_process, report
from ignite.engine import Events

import event_recorder as er

NO_OP = """
import sys
from ignite.engine import Engine, Events
trainer = Engine(lambda engine, batch: 0.5)
for _ in range(5):
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: None)
trainer.run(range(int(sys.argv[1])))
"""


def start_up() -> None:
    """All that the package does without the variable is in its .pth file, which a virtual environment reads twice."""
    timed = "import site, sys, time; t = time.perf_counter(); site.addpackage(*sys.argv[1:], set()); "
    timed += "print(time.perf_counter() - t)"
    command = [sys.executable, "-c", timed, sysconfig.get_paths()["purelib"], "ignite_dev_debug.pth"]
    seconds = 2 * statistics.median(float(subprocess.check_output(command)) for _ in range(15))
    report("start-up with the variable unset", f"{seconds * 1e3:.2f} ms", "under 1 ms", seconds < 1e-3)


def disk() -> None:
    with er.record(level="events") as recording:
        bare()
    size = sum(path.stat().st_size for path in recording.path.rglob("*") if path.is_file())
    each = size / sum(recording.row_count(table.name) for table in recording.path.glob("[a-z]*") if table.is_dir())
    report("disk, level events", f"{each:.1f} B/row", "at most 6", each <= 6)


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"IGNITE_DEV_DEBUG": "1", "IGNITE_DEV_DEBUG_DIR": folder}
        _, plain = measured_process("-c", NO_OP, "1000000")
        short, long = (measured_process("-c", NO_OP, str(count), **variables)[1] for count in (10**5, 10**6))
        assert er.load(Path(folder)).row_count("steps") == 10**6
    report("peak memory above the unrecorded run", f"{long - plain:.0f} MB", "at most 120 MB", long - plain <= 120)
    report("growth from 100,000 to 1,000,000 iterations", f"{long - short:.0f} MB", "at most 20 MB", long - short <= 20)


def pauses() -> None:
    for level in ("events", None):
        trainer, clock = no_op_engine(), []
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda clock: clock.append(time.perf_counter()), clock)
        with er.record(level=level):
            trainer.run(range(300_000))
        longest = max(map(float.__sub__, clock[1:], clock))
        report(f"longest pause, level {level or 'default'}", f"{longest * 1e3:.0f} ms", "under 100 ms", longest < 0.1)


def main() -> None:
    for part in (start_up, disk, memory, pauses):
        part()
