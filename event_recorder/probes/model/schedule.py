"""Which steps are inspected: the first ones, then ever fewer. It depends on counts alone, so two runs agree."""

_FIRST_STEPS = 4
_FULL_RUNS = 2
#: After this many runs, the first step of a run is inspected only if `_MIN_GAP` steps have passed since the last.
_EARLY_RUNS, _MIN_GAP = 32, 64


class Schedule:
    """One engine's, over all its runs."""

    def __init__(self) -> None:
        self._runs = self._steps = self._last_inspected = 0
        #: Counted from 1.
        self.step_of_run = 0

    def begin_run(self) -> None:
        self._runs += 1
        self.step_of_run = 0

    def begin_step(self, epoch_length: int | None) -> bool:
        """Count a step, and say whether to inspect it."""
        self._steps += 1
        step = self.step_of_run = self.step_of_run + 1
        if self._runs <= _FULL_RUNS:
            # An epoch's last batch is often smaller, which tells the batch axis from one of the same size.
            is_due = step <= _FIRST_STEPS or _is_power_of_two(step) or step == epoch_length
        elif step == 1:
            is_due = self._runs <= _EARLY_RUNS or self._steps - self._last_inspected >= _MIN_GAP
        else:
            is_due = _is_power_of_two(self._steps)
        if is_due:
            self._last_inspected = self._steps
        return is_due


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
