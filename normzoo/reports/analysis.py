"""The statistics of a sweep. docs/sweeps.md defines each."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import pandas as pd
from scipy.special import stdtrit

from ..errors import UserError
from ..runs.results import Arm, Result, group_into_arms
from ..runs.trials import short_key
from ..stability.outcome import is_unstable

CONFIDENCE = 0.95
SUFFICIENT = 0.02  # a warmup suffices if its loss is within this share of the arm's best


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the confidence interval; None for one value
    count: int


def estimate(values: Sequence[float]) -> Estimate | None:
    """Returns the mean, with Student's t interval."""
    if len(values) < 2:
        return Estimate(values[0], None, 1) if values else None
    mean, count = fmean(values), len(values)
    error = math.dist(values, [mean] * count) / math.sqrt((count - 1) * count)
    return Estimate(mean, float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error, count)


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

    def difference_from(self, other: "Point") -> Estimate | None:
        """Returns the difference of the losses, seed by seed."""
        return estimate([loss - other.losses[seed] for seed, loss in self.losses.items() if seed in other.losses])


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
        """Wortsman et al. (2023): the mean over the grid of min(loss, loss at initialisation) − the best of those."""
        if len(self.points) < 2 or not all(point.loss for point in self.points):
            return None
        capped = [
            fmean(min(result.loss, result.loss_init) for result in point.results if result.loss is not None)
            for point in self.points
        ]
        return max(0.0, fmean(capped) - min(capped))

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


class ArmAnalysis:
    def __init__(self, arm: Arm) -> None:
        self.name, self.settings = arm.name, arm.settings
        rows = [(r.warmup_steps, r.lr, r.seed, r.loss is None, r) for r in arm.results if r.warmup_steps is not None]
        trials = pd.DataFrame(rows, columns=["warmup", "lr", "seed", "is_missing", "result"])
        trials = trials.sort_values("is_missing", kind="stable")
        is_repeat = trials.duplicated(["warmup", "lr", "seed"])
        self.repeats: list[Result] = list(trials.result[is_repeat])  # of one config and seed, so no new evidence
        self.curves = {
            int(warmup): Curve([Point(int(warmup), float(lr), list(seeds)) for lr, seeds in cells.groupby("lr").result])
            for warmup, cells in trials[~is_repeat].groupby("warmup")
        }
        points = [point for curve in self.curves.values() for point in curve.points]
        self.whole = Curve(sorted(points, key=lambda point: point.lr))  # over all warmups
        self.best = self.whole.best
        self.results = [result for result in arm.results if not any(result is repeat for repeat in self.repeats)]
        self.scored = sum(result.loss is not None for result in self.results)
        self.failed = sum(result.has_failed for result in self.results)

    @property
    def lr_sensitivity(self) -> float | None:
        """At the best warmup."""
        return self.curves[self.best.warmup_steps].lr_sensitivity if self.best else None

    @property
    def shortest_warmup(self) -> int | None:
        """Each warmup is taken at its own best learning rate."""
        if self.best is None or len(self.curves) < 2:
            return None
        threshold = self.best.mean + SUFFICIENT * abs(self.best.mean)
        return min(warmup for warmup, curve in self.curves.items() if curve.best and curve.best.mean <= threshold)

    @property
    def edge(self) -> str | None:
        """`lowest` or `highest` if the best learning rate is that, of several."""
        lrs = [point.lr for point in self.curves[self.best.warmup_steps].points if point.loss] if self.best else []
        if self.best is None or len(lrs) < 2:
            return None
        return {lrs[0]: "lowest", lrs[-1]: "highest"}.get(self.best.lr)

    def point(self, warmup_steps: int, lr: float) -> Point | None:
        points = self.curves[warmup_steps].points if warmup_steps in self.curves else []
        return next((point for point in points if point.lr == lr), None)

    def is_comparable_with(self, other: "ArmAnalysis") -> bool:
        """Returns whether the two losses are of one task, on the same validation images."""
        ours, theirs = (max(arm.results, key=lambda result: len(result.data)) for arm in (self, other))
        return ours.task == theirs.task and ours.validates_as(theirs)


class Analysis:
    def __init__(self, results: Sequence[Result], baseline: str | None = None) -> None:
        self.name = ", ".join(dict.fromkeys(result.record.sweep for result in results if result.record.sweep))
        self.refused = [result for result in results if result.status == "refused"]
        self.arms = [ArmAnalysis(arm) for arm in group_into_arms([r for r in results if r.status != "refused"])]
        if not self.arms:
            raise UserError(f"The zoo refused every trial. The first: {self.refused[0].problem}")
        self.keys = list(dict.fromkeys(key for arm in self.arms for key in arm.settings))
        self._baselines = self._choose_baselines(baseline)

    @property
    def results(self) -> list[Result]:
        return [result for arm in self.arms for result in arm.results]

    @property
    def points(self) -> list[tuple[ArmAnalysis, Point]]:
        return [(arm, point) for arm in self.arms for curve in arm.curves.values() for point in curve.points]

    def baseline_of(self, arm: ArmAnalysis) -> ArmAnalysis | None:
        return self._baselines[arm.name]

    def difference(self, arm: ArmAnalysis, point: Point | None = None) -> Estimate | None:
        """Returns the difference from the baseline at this point; without a point, of each at its own best."""
        baseline = self.baseline_of(arm)
        if baseline is None or baseline is arm or not arm.is_comparable_with(baseline):
            return None
        ours, theirs = (point, baseline.point(point.warmup_steps, point.lr)) if point else (arm.best, baseline.best)
        return ours.difference_from(theirs) if ours and theirs else None

    def _choose_baselines(self, text: str | None) -> dict[str, ArmAnalysis | None]:
        """Returns one arm for all, or with `key=value` each arm's counterpart that has that value."""
        named = [arm for arm in self.arms if text in (None, arm.name)]
        if named:
            return dict.fromkeys((arm.name for arm in self.arms), named[0])
        keys = {spelling: key for key in self.keys for spelling in (key, short_key(key))}
        pairs = [word.partition("=")[::2] for word in (text or "").split()]
        wanted = {keys.get(key, key): value for key, value in pairs}
        for arm in self.arms:  # a value may be spelt as in the sweep file
            typed = arm.results[0].record.parameters
            wanted |= {k: arm.settings[k] for k, value in wanted.items() if k in arm.settings and typed.get(k) == value}
        by_settings = {frozenset(arm.settings.items()): arm for arm in self.arms}
        chosen = {arm.name: by_settings.get(frozenset((arm.settings | wanted).items())) for arm in self.arms}
        if not wanted or not any(chosen.values()):
            names = "; ".join(arm.name for arm in self.arms[:20])
            raise UserError(f"--baseline: {text!r} is neither an arm nor a key=value of one. The arms: {names}.")
        return chosen


def verdict(difference: Estimate | None) -> str | None:
    if difference is None:
        return None
    if difference.margin is None:
        return "one seed only"
    if abs(difference.mean) <= difference.margin:
        return "within noise"
    return "better" if difference.mean < 0 else "worse"
