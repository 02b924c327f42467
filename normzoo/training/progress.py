"""A progress bar on a terminal, plain lines elsewhere."""

import time
from collections import deque
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from ..terminal import console, duration, say

SECONDS_BETWEEN_LINES = 20.0
_SLOW_RUN_SECONDS = 3 * 3600
_WINDOW = 50  # updates that the speed is averaged over


class TrainingProgress:
    def __init__(self, total_steps: int, batch_size: int, advise_when_slow: bool, is_main: bool) -> None:
        self.total_steps = total_steps
        self.batch_size = batch_size
        self.advise_when_slow = advise_when_slow
        self._durations: deque[float] = deque(maxlen=_WINDOW)
        self._timed_updates = 0
        self._timed_seconds = 0.0
        self._last_line = -float("inf")
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (console.is_terminal and is_main),
        )
        self._task = self._bar.add_task("starting", total=total_steps)

    def __enter__(self) -> "TrainingProgress":
        self._bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def images_per_second(self) -> float | None:
        """Warming up, compiling and validation are not counted."""
        return self._timed_updates * self.batch_size / self._timed_seconds if self._timed_seconds else None

    def activity(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def advance(self, step: int, loss: float, seconds: float | None) -> None:
        """`seconds` is None for an update that warmed up or compiled, which says nothing of the speed."""
        text, left = f"step {step}/{self.total_steps}  loss {loss:.4f}", 0.0
        if seconds is not None:
            self._timed_updates += 1
            self._timed_seconds += seconds
            self._durations.append(seconds)
        if self._durations:
            per_step = sum(self._durations) / len(self._durations)
            left = per_step * (self.total_steps - step)
            text += f"  {self.batch_size / per_step:,.0f} images/s  {duration(left)} left"
        self._bar.update(self._task, completed=step, description=text)

        is_due = self._timed_updates == 1 or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if self._bar.disable and (is_due or step == self.total_steps):
            self._last_line = time.monotonic()
            say(text)
        if self.advise_when_slow and left > _SLOW_RUN_SECONDS:
            self.advise_when_slow = False
            say(
                f"On this CPU the run will take about {duration(left)}. The small recipes take minutes: "
                "cait_cpu.yaml, vit_cpu.yaml, convnext_cpu.yaml, dit_cpu.yaml and quickstart.yaml."
            )
