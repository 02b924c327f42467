"""What the user sees. It goes to standard output, because `accelerate launch` turns stderr into a pipe."""

import os
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

# No markup: paths and class names are printed as they are.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    """Prints on the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        console.print(message)


def with_progress(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Shows a passing bar on a terminal."""
    if not console.is_terminal or os.environ.get("RANK", "0") != "0":
        return items
    return track(items, description, total, console=console, transient=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
