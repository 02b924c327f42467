"""A run's loss, speed and time left."""

import time
from collections import deque

from ...terminal import StatusLine, duration, say

_SLOW_RUN_SECONDS = 3 * 3600
_WINDOW = 50  # updates that the speed is averaged over


class TrainingProgress:
    def __init__(self, total_steps: int, batch_size: int, advise_when_slow: bool) -> None:
        self.total_steps = total_steps
        self.batch_size = batch_size
        self.advise_when_slow = advise_when_slow
        self._durations: deque[float] = deque(maxlen=_WINDOW)
        self._timed_updates = 0
        self._timed_seconds = 0.0
        self._is_timed = False
        self._started: float | None = None
        self.line = StatusLine(total_steps)

    @property
    def images_per_second(self) -> float | None:
        """Warming up, compiling and validation are not counted."""
        return self._timed_updates * self.batch_size / self._timed_seconds if self._timed_seconds else None

    def start_steps(self, is_typical: bool) -> None:
        """Starts the clock. The first update warms up, and another may compile; neither says anything of the speed."""
        self._is_timed, self._started = is_typical and self._started is not None, time.perf_counter()

    def end_steps(self, count: int, step: int, loss: float) -> None:
        """Takes in `count` updates, of which `step` was the last."""
        text, left = f"step {step}/{self.total_steps}  loss {loss:.4f}", 0.0
        if self._is_timed and self._started is not None:
            seconds = time.perf_counter() - self._started
            self._timed_updates += count
            self._timed_seconds += seconds
            self._durations.extend([seconds / count] * count)
        if self._durations:
            per_step = sum(self._durations) / len(self._durations)
            left = per_step * (self.total_steps - step)
            text += f"  {self.batch_size / per_step:,.0f} images/s  {duration(left)} left"
        self.line.show(step, text, always=self._timed_updates == count or step == self.total_steps)
        if self.advise_when_slow and left > _SLOW_RUN_SECONDS:
            self.advise_when_slow = False
            say(
                f"On this CPU the run will take about {duration(left)}. The small recipes take minutes: "
                "cait_cpu.yaml, vit_cpu.yaml, convnext_cpu.yaml, dit_cpu.yaml and quickstart.yaml."
            )
