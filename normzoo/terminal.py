"""What the user sees. It goes to standard output, because `accelerate launch` turns stderr into a pipe."""

import os
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, track

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 20.0

# No markup: paths and class names are printed as they are.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Prints on the first rank only."""
    if is_first_rank():
        console.print(message)


def with_progress(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Shows a passing bar on a terminal, unless a status line is up: rich before 14.1 cannot nest the two."""
    if not console.is_terminal or not is_first_rank() or StatusLine.is_up:
        return items
    return track(items, description, total, console=console, transient=True)


class StatusLine:
    """A progress bar on a terminal, and a plain line now and then elsewhere."""

    is_up = False

    def __init__(self, total: int) -> None:
        self._last_line = -float("inf")
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (console.is_terminal and is_first_rank()),
        )
        self._task = self._bar.add_task("starting", total=total)

    def __enter__(self) -> None:
        self._bar.start()
        StatusLine.is_up = True

    def __exit__(self, *exception: Any) -> None:
        StatusLine.is_up = False
        if not self._bar.disable:
            self._bar.stop()

    def describe(self, text: str) -> None:
        self._bar.update(self._task, description=text)

    def set_total(self, total: int) -> None:
        self._bar.update(self._task, total=total)

    def show(self, completed: int, text: str, always: bool = False) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=completed, description=text)
        elif always or time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
