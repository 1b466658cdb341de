"""Progress lines in the manner of Ignite's FBResearchLogger."""

from dataclasses import dataclass, field
from datetime import timedelta
from time import perf_counter

from ignite.engine.events import State

from event_recorder.errors import write_line
from event_recorder.identity import ByIdentity
from event_recorder.introspect.python.values import leaves, state_summary
from event_recorder.introspect.torch.devices import memory_of
from event_recorder.introspect.torch.optimizers import groups_of
from event_recorder.introspect.torch.tensors import fetched_number
from event_recorder.masking import MASK, is_secret
from event_recorder.probes.hooks import Observer
from event_recorder.probes.run import Run
from event_recorder.runtime.faults import contained
from event_recorder.runtime.session import Session
from event_recorder.text import printable


@dataclass
class _Clock:
    run_began: float = field(default_factory=perf_counter)
    epoch_began: float = field(default_factory=perf_counter)
    #: Iterations of this epoch, counted here: Ignite's counter drifts against an epoch that was cut short.
    done: int = 0
    timed: int = 0
    printed: int = 0
    mark: float = field(default_factory=perf_counter)
    data_time: float = 0.0
    iteration_time: float = 0.0


class Progress(Observer):
    def __init__(self, session: Session, every: int) -> None:
        self._session, self._every = session, every
        self._clocks: ByIdentity[_Clock] = ByIdentity()

    @contained
    def before_event(self, run: Run, event: str) -> None:
        clock, now = self._clocks.get(run.engine), perf_counter()
        state = run.engine.state
        if clock is None or event == "STARTED":
            self._clocks.put(run.engine, _Clock())
        elif event == "EPOCH_STARTED":
            resumed_at = state.iteration % state.epoch_length if state.epoch_length and not clock.timed else 0
            self._clocks.put(run.engine, _Clock(clock.run_began, done=resumed_at, printed=resumed_at))
        elif event == "GET_BATCH_COMPLETED":
            clock.data_time += now - clock.mark
        elif event == "ITERATION_COMPLETED":
            clock.done, clock.timed = clock.done + 1, clock.timed + 1
            clock.iteration_time += now - clock.mark
        elif event in ("EPOCH_COMPLETED", "TERMINATE") and clock.done != clock.printed:
            self._print_iteration(run, clock)

    @contained
    def after_event(self, run: Run, event: str) -> None:
        clock, state = self._clocks.get(run.engine) or _Clock(), run.engine.state
        if event in ("GET_BATCH_STARTED", "ITERATION_STARTED"):
            clock.mark = perf_counter()
        elif event == "ITERATION_COMPLETED" and (clock.done % self._every == 0 or clock.done == state.epoch_length):
            self._print_iteration(run, clock)
        elif event == "EPOCH_COMPLETED":
            total = perf_counter() - clock.epoch_began
            self._print(
                run, _epoch(state), f"Total time: {_time(total)}", f"({total / max(clock.timed, 1):.4f} s / it)"
            )
        elif event == "COMPLETED" and state.epoch > 1:
            self._print(run, "run completed", f"Total time: {_time(perf_counter() - clock.run_began)}")

    def _print_iteration(self, run: Run, clock: _Clock) -> None:
        state, clock.printed = run.engine.state, clock.done
        iteration_time, data_time = clock.iteration_time / clock.timed, clock.data_time / clock.timed
        left = state.epoch_length and max(state.epoch_length - clock.done, 0)
        eta = "?" if left is None else _time(left * (perf_counter() - clock.epoch_began) / clock.timed)
        outputs = [(path or "output", fetched_number(leaf)) for path, leaf in leaves(state.output)]
        memory = memory_of(run.models.accelerators())
        self._print(
            run,
            _epoch(state),
            f"[{clock.done}/{state.epoch_length or '?'}]:",
            f"ETA: {eta}",
            *_learning_rates(run),
            *(f"{name}: {number:.4f}" for name, number in outputs if number is not None),
            *(f"{name}: {_attribute(state, name)}" for name in self._session.settings.print_state),
            f"Iter time: {iteration_time:.4f} s",
            f"Data prep time: {data_time:.4f} s",
            *([f"GPU Max Mem: {memory.peak / 2**20:.0f} MB"] if memory and memory.peak is not None else []),
        )

    def _print(self, run: Run, *parts: str) -> None:
        if self._session.rank == 0:
            write_line(printable(f"{run.name}: " + "  ".join(parts)))


def _epoch(state: State) -> str:
    return f"Epoch [{state.epoch}/{state.max_epochs or '?'}]"


def _time(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds)))


def _attribute(state: State, name: str) -> str:
    value = getattr(state, name) if name in vars(state) else state.metrics.get(name.removeprefix("metrics."))
    number = None if isinstance(value, int) else fetched_number(value)
    if is_secret(name):
        return MASK
    return state_summary(name, value) if number is None else f"{number:.4f}"


def _learning_rates(run: Run) -> list[str]:
    optimizers = run.optimizers or run.models.optimizers
    rates = [fetched_number(group.get("lr")) for optimizer in optimizers for group in groups_of(optimizer)]
    texts = [f"{rate:.5f}" if rate >= 1e-4 or not rate else f"{rate:.2e}" for rate in rates if rate is not None]
    return [f"lr: {text}" if len(texts) == 1 else f"lr [g{index}]: {text}" for index, text in enumerate(texts)]
