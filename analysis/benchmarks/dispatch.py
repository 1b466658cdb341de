"""A no-op step with five no-op handlers: the worst case for any recorder."""

import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from harness import interleaved, print_table, ratio
from ignite.engine import Engine, Events
from ignite.handlers import HandlersTimeProfiler

import event_recorder as er

ITERATIONS = 100_000


def no_op_engine(kind: type[Engine] = Engine) -> Engine:
    engine = kind(lambda engine, batch: None)
    for _ in range(5):
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: None)
    return engine


def bare(iterations: int = ITERATIONS) -> None:
    no_op_engine().run(range(iterations))


def recorded(level: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder, er.record(folder, level=level, every="auto"):
        bare()


def handlers_time_profiler() -> None:
    engine, profiler = no_op_engine(), HandlersTimeProfiler()
    profiler.attach(engine)
    engine.run(range(ITERATIONS))
    profiler.get_results()


def list_of_dicts() -> None:
    """The obvious recorder: a dict for each event and handler, and `to_parquet` at the end."""
    rows = []

    def note(engine: Engine, event: Events, handler: str | None, began: int) -> None:
        state, took = engine.state, time.time_ns() - began
        place = {"timestamp": began, "epoch": state.epoch, "iteration": state.iteration}
        rows.append({**place, "event": event.name, "handler": handler, "duration_ns": took})

    class Listing(Engine):
        def _fire_event(self, event: Events) -> None:
            self.last_event_name, fired = event, time.time_ns()
            for handler, _, _ in self._event_handlers[event]:
                began = time.time_ns()
                handler(self)
                note(self, event, handler.__qualname__, began)
            note(self, event, None, fired)

    no_op_engine(Listing).run(range(ITERATIONS))
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows).to_parquet(Path(folder) / "rows.parquet")


def torch_profiler() -> float:
    """On a hundredth of the iterations, scaled up: it keeps everything in memory."""
    began = time.process_time()
    with torch.profiler.profile(with_stack=True) as profile:
        bare(ITERATIONS // 100)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
    return (time.process_time() - began) * 100


def main() -> None:
    contenders = {
        "Bare Ignite": bare,
        "**This recorder, level `events`**": lambda: recorded("events"),
        "Ignite's `HandlersTimeProfiler`": handlers_time_profiler,
        "**This recorder, default level**": lambda: recorded(None),
        "A list of dicts, then `to_parquet`": list_of_dicts,
        "`torch.profiler` with stacks": torch_profiler,
    }
    times = interleaved(contenders, rounds=5)
    microseconds = {name: statistics.median(seconds) / ITERATIONS * 1e6 for name, seconds in times.items()}
    rows = ([name, f"{microseconds[name]:.1f}", f"{ratio(times, name, 'Bare Ignite'):.2f}"] for name in times)
    print_table(["Watcher", "µs an iteration", "Times bare Ignite"], rows)
