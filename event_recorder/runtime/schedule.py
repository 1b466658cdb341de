"""The one place that decides how closely a step is looked at.

| A step is | And records |
|---|---|
| Plain | Events, handlers, fetches, backward calls, the loss, optimizer and scheduler steps, gradient statistics |
| Detailed | Also the batch, the output, state changes in iteration events, and gradient buffers |
| Inspected | Also layers, losses and the graph |

Apart from the stride, all of it depends on counts alone, so two runs look at the same steps.
"""

#: A run's first steps are all detailed. After them come bursts of a few steps, a stride apart.
FIRST_STEPS, BURST = 100, 4
#: Strides are powers of two, so that the bursts of a larger one are among those of a smaller one.
LARGEST_STRIDE = 256
#: So many steps after an incident are detailed.
_AFTER_INCIDENT = 8
#: What is measured before and after a step may take this share of it. The rest of the detail costs half as much again.
_AFFORDABLE = 0.02
#: A stride is chosen from so many detailed steps. The very first ones are slow for other reasons.
_MEASURED_STEPS, _WARM_UP_STEPS = 32, 8
#: An epoch this long is always watched. Shorter ones are episodes or single steps, and there may be millions.
_LONG_EPOCH = 16
#: The first steps of so many runs are inspected, and of later runs one step if so many have passed since the last.
_FULL_RUNS, _FIRST_INSPECTED, _INSPECTION_GAP = 2, 4, 64


def is_milestone(count: int, per_doubling: int = 1) -> bool:
    """Whether to look at the nth of something: at the first few, and then `per_doubling` times as the count doubles.

    With 1 that is 1, 2, 4, 8, ... With 4 it is 1 to 8, then 10, 12, 14, 16, 20, ...
    """
    spacing = 1 << max(count.bit_length() - per_doubling.bit_length(), 0)
    return count % spacing == 0


def is_watched(count: int) -> bool:
    """Whether a run or an epoch with this number is looked at as a whole: the first 32, and then ever fewer."""
    return is_milestone(count, 16)


def falls_on(iteration: int | None, every: int) -> bool:
    """Whether an iteration is sampled under a number given as `IGNITE_DEV_DEBUG_EVERY`."""
    return every == 1 or iteration is None or bool(iteration <= 1 or iteration % every == 0)


class Schedule:
    """One engine's, over all its runs."""

    def __init__(self) -> None:
        self.is_detailed, self.is_inspected = True, False
        #: 1 while every step is detailed.
        self.stride = 1
        #: Counted from 1, in all and within this run and epoch.
        self.steps = self.step_of_run = self._step_of_epoch = 0
        self._runs = self.epochs = self._last_inspected = 0
        self._detailed_until = 0
        self.watches_run = self.watches_epoch = True
        self._measured, self._cost, self._duration = 0, 0.0, 0.0

    def begin_run(self) -> None:
        self._runs += 1
        self.step_of_run = 0
        self.watches_run = is_watched(self._runs)
        self._detailed_until = self.steps + FIRST_STEPS * self.watches_run

    def begin_epoch(self, epoch: int | None, steps_since_last: int) -> None:
        """`epoch` is the number of an outermost engine's, by which a resumed run agrees with an unbroken one."""
        self.epochs += 1
        self._step_of_epoch = 0
        is_early = is_watched(self.epochs) and is_watched(self.epochs + 1)
        self.watches_epoch = is_early or steps_since_last >= _LONG_EPOCH or is_watched(epoch or self.epochs)

    def begin_step(self, epoch_length: int | None, *, thins: bool, is_requested: bool) -> None:
        self.steps += 1
        self.step_of_run += 1
        self._step_of_epoch += 1
        self.is_inspected = self._is_to_be_inspected(epoch_length)
        if self.is_inspected:
            self._last_inspected = self.steps
        self.is_inspected |= is_requested
        self.is_detailed = (
            not thins
            or self.is_inspected
            or self.steps <= self._detailed_until
            or (self.steps - 1) % self.stride < BURST
            or (self.watches_epoch and (self._step_of_epoch <= BURST or self._step_of_epoch == epoch_length))
        )

    def _is_to_be_inspected(self, epoch_length: int | None) -> bool:
        step = self.step_of_run
        if self._runs <= _FULL_RUNS:
            # An epoch's last batch is often smaller, which tells the batch axis from one of the same size.
            return step <= _FIRST_INSPECTED or step & (step - 1) == 0 or step == epoch_length
        if step == 1:
            return is_milestone(self._runs, 4) or self.steps - self._last_inspected >= _INSPECTION_GAP
        return self.steps & (self.steps - 1) == 0

    def note_incident(self) -> None:
        self._detailed_until = max(self._detailed_until, self.steps + _AFTER_INCIDENT)

    def note_cost(self, cost: float, duration: float) -> None:
        """Choose the stride from what detailed steps have cost, beside their own duration."""
        if self.is_inspected or self.steps <= _WARM_UP_STEPS:
            return
        self._measured += 1
        self._cost += cost
        self._duration += duration
        if self._measured < _MEASURED_STEPS:
            return
        affordable_share = _AFFORDABLE * self._duration / (self._cost or 1e-9)
        stride = 1
        while min(BURST / stride, 1) > affordable_share and stride < LARGEST_STRIDE:
            stride *= 2
        self.stride = stride
        self._measured, self._cost, self._duration = 0, 0.0, 0.0
