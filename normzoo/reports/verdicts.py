"""The one rule: what the losses of two arms, seed by seed, allow one to say. docs/compare.md explains it."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

Scores = Mapping[int, float]  # by seed; NaN where the run failed

CONFIDENCE = 0.95
MIN_SEEDS = 3
MAX_SEEDS = 1000  # up to which it looks for the number that would decide
DEFAULT_MARGIN = 0.01  # of the baseline's loss
MAX_LUCK = 3  # in deviations: the most that the tuning seed can take off a difference
MAX_EXTRAPOLATION = 4  # of the baseline's length


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the confidence interval; None for one value
    count: int


@dataclass(frozen=True)
class Verdict:
    word: str
    difference: Estimate | None  # over the seeds on which neither failed
    more_seeds: int | None = None  # that would about decide it, if it is undecided and up to MAX_SEEDS would

    def __str__(self) -> str:
        more = self.more_seeds
        return f"{self.word}; about {more} more seed{'s' * (more > 1)}" if more else self.word


def _variance(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) ** 2 / (len(values) - 1)


@functools.cache
def _critical(freedom: float, comparisons: int) -> float:
    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / comparisons))


def estimate(values: Sequence[float]) -> Estimate | None:
    """Returns the mean of those that are not NaN, with Student's t interval."""
    values = [value for value in values if not math.isnan(value)]
    if (count := len(values)) < 2:
        return Estimate(values[0], None, 1) if values else None
    return Estimate(fmean(values), _critical(count - 1, 1) * math.sqrt(_variance(values) / count), count)


def paired(one: Scores, other: Scores) -> dict[int, float]:
    return {seed: one[seed] - other[seed] for seed in sorted(one.keys() & other.keys())}


@dataclass(frozen=True)
class Contrast:
    """An arm against its baseline. The `others` are the rest of the arms that are compared with that baseline."""

    own: Scores
    baseline: Scores
    others: Sequence[Scores] = ()

    def _pool(self) -> tuple[float, float]:
        """Returns the variance of a difference among the other arms, and the factor that it adds in freedom."""
        pairs = (list(paired(*pair).values()) for pair in itertools.combinations([self.baseline, *self.others], 2))
        whole = [values for values in pairs if len(values) == len(self.baseline) > 1 and math.isfinite(sum(values))]
        return (fmean(map(_variance, whole)), 1 + min(len(whole), 6) / 6) if whole else (0, 1)

    def judge(self, margin: float = 0, tuning: float | None = None, were_tuned: bool = False) -> Verdict | None:
        """Returns None if they share no seed. Within ± `margin` they are equivalent.

        `tuning` is the difference on the seed that chose their settings. Without one, tuned arms give up a deviation.
        """
        by_seed = paired(self.own, self.baseline)
        values = [value for value in by_seed.values() if not math.isnan(value)]
        if len(by_seed) < MIN_SEEDS:
            return Verdict("undecided", estimate(values), MIN_SEEDS - len(by_seed)) if by_seed else None
        (pooled, gain), comparisons = self._pool(), 1 + len(self.others)

        def critical(count: int) -> float:
            return _critical((count - 1) * gain, comparisons)

        if len(values) < len(by_seed):
            return Verdict(self._despite_failures(values, critical(len(by_seed))), estimate(values))
        mean, own, count = fmean(values), _variance(values), len(values)
        # Five seeds often understate a noise. The others' never lowers it, as this arm may be the noisy one.
        deviation = math.sqrt(min(max(own, (own + pooled) / 2), 9 * own))
        difference = Estimate(mean, width := critical(count) * deviation / math.sqrt(count), count)
        if margin and abs(mean) + width <= margin:
            return Verdict("equivalent", difference)
        # An arm that loses by an unlucky learning rate did not lose, or by less, on the seed that chose it.
        shortfall = were_tuned * deviation if tuning is None else math.copysign(1, mean) * (mean - tuning) / 2
        size = abs(mean) - min(max(shortfall, 0), MAX_LUCK * deviation)
        if size > max(width, deviation):
            return Verdict("better" if mean < 0 else "worse", difference)
        deciding, counts = max(size * (size > deviation), margin - abs(mean)), range(count + 1, MAX_SEEDS)
        place = bisect.bisect(counts, False, key=lambda n: critical(n) * deviation < deciding * math.sqrt(n))
        return Verdict("undecided", difference, place + 1 if place < len(counts) else None)

    def _despite_failures(self, values: list[float], critical: float) -> str:
        """Gives a failed seed the loss that counts most against its arm, so that no failure can help."""
        seeds = self.own.keys() & self.baseline.keys()
        ours, theirs = (sum(math.isnan(each[seed]) for seed in seeds) for each in (self.own, self.baseline))
        if ours and theirs:
            return "undecided"
        against = max(0.0, sum(values) if ours else -sum(values))
        # Student's t² is (n − 1) r / (n − r), where r = (Σd)² / Σd². One more d can raise r by 1 at most.
        ratio = (against and against**2 / sum(value**2 for value in values)) + ours + theirs
        is_clear = (len(seeds) - 1) * ratio > critical**2 * (len(seeds) - ratio)
        return "undecided" if not is_clear else "worse" if ours else "better"


def trend(short: Contrast, full: Contrast, margin: float = 0, were_tuned: bool = False) -> str:
    """Returns what the difference does between a shorter run and the full one, by the rule applied to its change."""
    others = [paired(*pair) for pair in zip(full.others, short.others, strict=True)]
    change = Contrast(paired(full.own, short.own), paired(full.baseline, short.baseline), others)
    verdicts = [each.judge(were_tuned=were_tuned) for each in (short, full, change)]
    first, last, moved = (verdict and verdict.difference for verdict in verdicts)
    if not (first and last and moved and moved.count == len(paired(change.own, change.baseline)) >= MIN_SEEDS):
        return "unknown"
    words = [verdict and verdict.word for verdict in verdicts]
    if words[2] == "undecided":
        return "steady" if abs(moved.mean) + (moved.margin or 0) <= max(abs(last.mean), margin) else "unknown"
    return "flips" if {*words[:2]} == {"better", "worse"} else "grows" if abs(last.mean) > abs(first.mean) else "closes"


def steps_to_reach(loss: float, curve: Mapping[int, float]) -> float | None:
    """Returns where a curve of final losses by length has that loss, taking it as straight in the length's log."""
    steps = sorted(curve)
    losses, logs = np.array([curve[each] for each in steps]), np.log(np.maximum(steps, 1))
    if len(steps) < 2 or not (np.diff(losses) < 0).all():
        return None
    end = min(max(1, int((losses > loss).sum())), len(steps) - 1)
    found = logs[end] + (loss - losses[end]) * (logs[end] - logs[end - 1]) / (losses[end] - losses[end - 1])
    reach = math.log(MAX_EXTRAPOLATION)
    return math.exp(found) if logs[0] - reach <= found <= logs[-1] + reach else None
