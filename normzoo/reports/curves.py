"""An arm's loss against the learning rate. docs/compare.md defines each statistic."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..runs.results import Result
from ..stability.outcome import is_unstable
from .verdicts import Estimate, Scores, estimate

USABLE = 0.8  # of the best gain over the prior


def mean_spike_score(results: Sequence[Result]) -> float | None:
    scores = [result.summary.metrics.get("train/spike_score") for result in results if result.loss is not None]
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class Point:
    """One arm at one warmup and learning rate, with a trial for each seed."""

    warmup_steps: int
    lr: float
    results: list[Result]

    @functools.cached_property
    def losses(self) -> dict[int, float]:
        return {result.seed: loss for result in self.results if (loss := result.loss) is not None}

    @functools.cached_property
    def loss(self) -> Estimate | None:
        return estimate(list(self.losses.values()))

    @property
    def mean(self) -> float:
        return self.loss.mean if self.loss else math.inf

    @property
    def top1(self) -> Estimate | None:
        """None if a seed diverged: it has no accuracy, and must not drop out of a mean."""
        scores = [result.summary.metrics.get("val/top1") for result in self.results if result.loss is not None]
        return None if None in scores else estimate(scores)  # type: ignore[arg-type]

    @property
    def failed(self) -> int:
        return sum(result.has_failed for result in self.results)

    @property
    def missing(self) -> int:
        return len(self.results) - len(self.losses)

    @property
    def beats_prior(self) -> bool:
        return not any(result.has_failed or result.summary.beats_prior is False for result in self.results)

    @property
    def gain(self) -> float | None:
        """The mean gain over the prior; 0 unless every seed beats it."""
        gains = [result.gain for result in self.results if result.loss is not None]
        known = [gain for gain in gains if gain is not None]
        return None if not gains or len(known) < len(gains) else max(0.0, fmean(known)) if self.beats_prior else 0.0

    @property
    def scores(self) -> Scores:
        return {result.seed: loss for result in self.results if (loss := result.score("val/loss")) is not None}


@dataclass(frozen=True)
class Curve:
    """Points by rising learning rate."""

    points: list[Point]

    @functools.cached_property
    def best(self) -> Point | None:
        """The lowest mean loss. Where every seed failed, that is no achievement, so such a point comes last."""
        scored = (point for point in self.points if point.loss)
        return min(scored, key=lambda point: (point.failed == len(point.losses), point.mean), default=None)

    @property
    def lr_sensitivity(self) -> float | None:
        """Wortsman et al. (2023): the mean of min(loss, loss at initialisation), less the best of those.

        The mean is an integral over log lr, so that it does not depend on where the grid is dense.
        """
        points = [point for point in self.points if point.lr > 0]
        if len(points) < 2 or not all(point.loss for point in points):
            return None
        capped = [
            fmean(min(result.loss, result.loss_init) for result in point.results if result.loss is not None)
            for point in points
        ]
        widths = [math.log(high.lr / low.lr) for low, high in itertools.pairwise(points)]
        return max(0.0, fmean(map(fmean, itertools.pairwise(capped)), widths) - min(capped))

    @functools.cached_property
    def usable(self) -> list[Point]:
        """The unbroken run of points around the best that keep most of its gain over the prior."""
        best = self.best
        if best is None or not best.gain:
            return []
        least = USABLE * best.gain
        runs = itertools.groupby((point for point in self.points if point.loss), lambda p: (p.gain or 0) >= least)
        return next(points for points in (list(run) for _, run in runs) if any(point is best for point in points))

    def _is_unstable(self, point: Point) -> bool:
        lower = [p for p in self.points if p.warmup_steps == point.warmup_steps and p.lr < point.lr and p.loss]
        return is_unstable(point.failed > 0, point.beats_prior, any(p.beats_prior for p in lower))

    @functools.cached_property
    def largest_stable_lr(self) -> float | None:
        return max(
            (point.lr for point in self.points if not point.missing and not self._is_unstable(point)), default=None
        )

    @property
    def is_stable_throughout(self) -> bool:
        """Whether the grid, or a missing trial, hides where it starts to fail."""
        return not any(self._is_unstable(point) for point in self.points if point.lr > (self.largest_stable_lr or -1))

    @property
    def fails_below_stable(self) -> bool:
        return any(self._is_unstable(point) for point in self.points if point.lr < (self.largest_stable_lr or 0))
