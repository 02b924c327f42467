"""The kinds of argument that several commands take."""

import argparse
import re
from collections.abc import Callable, Sequence


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return whole_number


def values_by_key(texts: Sequence[str]) -> dict[str, list[str]]:
    """Reads each `KEY=A,B`. A comma inside brackets belongs to its value."""
    found: dict[str, list[str]] = {}
    for key, _, values in (text.partition("=") for text in texts):
        found.setdefault(key, []).extend(value.strip() for value in re.split(r",(?![^\[]*\])", values) if value)
    return found


def _old_and_new(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise argparse.ArgumentTypeError("expected ARM=NAME, as in dyt=DyT")
    return old, new


def add_names(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name", action="append", default=[], type=_old_and_new, metavar="ARM=NAME", help="rename an arm; repeatable"
    )
