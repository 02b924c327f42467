"""Intervals, and what they allow one to say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

CONFIDENCE = 0.95
MIN_SEEDS = 5  # for a comparison's verdict
MAX_SEEDS = 1000  # up to which it looks for the number that would decide
DEFAULT_MARGIN = 0.01  # of the baseline's loss


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the confidence interval; None for one value
    count: int


@dataclass(frozen=True)
class Verdict:
    word: str
    difference: Estimate
    more_seeds: int | None = None  # that would about decide it, if it is undecided and up to MAX_SEEDS would

    def __str__(self) -> str:
        if self.word == "undecided" and not self.more_seeds:
            return "undecided; luck in the tuning could explain it"
        return f"{self.word}; about {self.more_seeds} more seeds" if self.more_seeds else self.word


def _half_width(deviation: float, count: int, comparisons: int) -> float:
    return float(stdtrit(count - 1, 1 - (1 - CONFIDENCE) / 2 / comparisons)) * deviation / math.sqrt(count)


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate | None:
    """Returns the mean, with Student's t interval. That is widened so that all the `comparisons` hold together."""
    if len(values) < 2:
        return Estimate(values[0], None, 1) if values else None
    mean, count = fmean(values), len(values)
    return Estimate(
        mean, _half_width(math.dist(values, [mean] * count) / math.sqrt(count - 1), count, comparisons), count
    )


def verdict(difference: Estimate | None) -> str | None:
    """Returns a sweep's word for a difference of losses."""
    if difference is None:
        return None
    if difference.margin is None:
        return "one seed only"
    if abs(difference.mean) <= difference.margin:
        return "within noise"
    return "better" if difference.mean < 0 else "worse"


def judge(differences: Sequence[float], comparisons: int, margin: float) -> Verdict | None:
    """Returns a comparison's verdict on the paired differences of fresh seeds. Within ± `margin` is equivalent.

    Equal arms that were tuned on one seed each can differ by about that seed's noise, however many seeds score them.
    So to be better or worse, the interval must clear 0 by one standard deviation of the differences.
    """
    if (difference := estimate(differences, comparisons)) is None:
        return None
    if difference.margin is None or difference.count < MIN_SEEDS:
        return Verdict("undecided", difference, MIN_SEEDS - difference.count)
    size, deviation = abs(difference.mean), stdev(differences)
    if size + difference.margin <= margin:
        return Verdict("equivalent", difference)
    if size - deviation > difference.margin:
        return Verdict("better" if difference.mean < 0 else "worse", difference)
    deciding, counts = max(size - deviation, margin - size), range(difference.count + 1, MAX_SEEDS)
    enough = next((n for n in counts if _half_width(deviation, n, comparisons) < deciding), None)
    return Verdict("undecided", difference, enough and enough - difference.count)
