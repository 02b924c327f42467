"""Which rung of a ladder of learning rates a comparison scores, given one noisy trial of each."""

from collections.abc import Mapping
from typing import NamedTuple

from ..runs.results import Result

CLOSE = 0.9  # of the best gain over the prior


class Outcome(NamedTuple):
    loss: float
    gain: float  # over the prior; 0 if it did not beat it
    diverged: bool = False

    @classmethod
    def of(cls, result: Result) -> "Outcome":
        gain = max(0.0, result.gain or 0) if result.summary.beats_prior else 0.0
        return cls(result.loss or 0, gain, result.status == "diverged")

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.gain, self.loss


Tried = Mapping[int, Outcome]  # by rung; rungs are a factor of 2 apart


def best_rung(tried: Tried) -> int:
    return min(tried, key=lambda rung: (tried[rung].rank, rung))


def chosen_rung(tried: Tried) -> int:
    """Of the rungs close to the best, returns the one that does best together with its two neighbours.

    One seed's lowest loss is often luck, most of all just below the learning rate at which training breaks.
    """
    best = best_rung(tried)
    smoothed = {
        rung: 2 * outcome.loss + tried[rung - 1].loss + tried[rung + 1].loss
        for rung, outcome in sorted(tried.items())
        if {rung - 1, rung + 1} <= tried.keys() and outcome.gain >= CLOSE * tried[best].gain > 0
    }
    return min(smoothed, key=smoothed.__getitem__) if best in smoothed else best
