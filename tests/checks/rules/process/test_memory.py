"""Each runs in a process of its own, whose allocator has no freed memory to hand out again."""

import sys

import pytest

from event_recorder.checks.rules.process import memory
from tests.checks.cases import healthy, twins
from tests.support import TRAINING

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="host memory is not recorded")


def keeping(event, megabytes, limit):
    """NumPy's arrays, since torch's aligned ones fragment glibc's heap, so that memory grows even under a limit."""
    return f"""{TRAINING}
import collections, numpy
kept = collections.deque(maxlen={limit})
trainer.add_event_handler(Events.{event}, lambda: kept.append(numpy.ones({megabytes} << 17)))
"""


@twins(memory.memory_keeps_growing, subject="host memory")
def test_a_list_that_grows_and_a_queue_that_fills(faulty, script):
    script(keeping("EPOCH_COMPLETED", 20, None if faulty else 3) + "trainer.run(loader, 6)")


@twins(memory.memory_keeps_growing, subject="host memory", severity="warning")
def test_a_stream_whose_batches_are_kept(faulty, script):
    script(
        keeping("ITERATION_COMPLETED", 1, None if faulty else 50) + "trainer.run(iter(loader * 10), epoch_length=100)"
    )


@healthy(memory.memory_keeps_growing)
def test_growth_in_the_first_pass_may_be_a_cache(script):
    script(keeping("ITERATION_COMPLETED", 1, None) + "trainer.run(loader * 10)")


@healthy(memory.memory_keeps_growing)
def test_outputs_that_are_gathered_for_an_epoch(script):
    gather = keeping("ITERATION_COMPLETED", 5, None)
    script(gather + "trainer.add_event_handler(Events.EPOCH_STARTED, lambda: kept.clear())\ntrainer.run(loader, 5)")
