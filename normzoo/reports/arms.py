"""One arm: its curves of loss against learning rate, and the trials that score it."""

import functools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from ..data.sources.listing import is_test
from ..runs.grouping import Arm
from ..runs.results import Result
from .choice import Outcome, Values, choose
from .curves import Curve, Point
from .verdicts import Estimate, Scores, estimate

CONTROL = "one block"
OVERFIT = 0.1  # of the validation loss, by which the training loss lies below it
SUFFICIENT = 0.02  # a warmup suffices if its loss is within this share of the arm's best


def _curves(results: Sequence[Result]) -> dict[int, Curve]:
    cells: dict[int, dict[float, list[Result]]] = {}
    for result in results:
        if result.warmup_steps is not None:
            cells.setdefault(result.warmup_steps, {}).setdefault(result.lr, []).append(result)
    return {w: Curve([Point(w, lr, cells[w][lr]) for lr in sorted(cells[w])]) for w in sorted(cells)}


class ArmAnalysis:
    """`scored` has a trial for each seed, at a learning rate that other seeds chose unless `is_flattered`."""

    def __init__(self, arm: Arm, names: Mapping[str, str]) -> None:
        self.id, self.settings, self.resolved = arm.name, arm.settings, arm.resolved
        self.own_name, comparison = arm.given_name or arm.short_name, arm.results[0].record.comparison
        self.name = names.get(self.own_name) or names.get(self.id) or self.own_name
        tuned, firsts = comparison.tuned if comparison else [], dict[object, Result]()
        for result in sorted(arm.results, key=lambda result: result.loss is None):
            firsts.setdefault((result.values_of(tuned), result.warmup_steps, result.lr, result.seed), result)
        kept = set(map(id, firsts.values()))
        self.results = choosing = [result for result in arm.results if id(result) in kept]
        self.repeats = [result for result in arm.results if id(result) not in kept]
        self.ended = [result for result in self.results if result.loss is not None]
        self.tuned: dict[str, str] = {}
        self.scored: list[Result] = []
        chosen = self._choose(tuned) if comparison else None
        if comparison:
            like = [r for r in self.results if chosen is None or r.values_of(tuned) == chosen.values_of(tuned)]
            choosing = [result for result in like if result.record.phase == "tuning"]
            self.scored = [r for r in like if chosen and r.record.phase == "scoring" and math.isclose(r.lr, chosen.lr)]
            self.tuned = dict(zip(tuned, chosen.values_of(tuned), strict=True)) if chosen else {}
        self.curves = _curves(choosing)
        points = [point for curve in self.curves.values() for point in curve.points]
        self.whole = Curve(sorted(points, key=lambda point: point.lr))  # over all warmups
        self.best = self.point(chosen.warmup_steps or 0, chosen.lr) if chosen else self.whole.best
        self.was_tuned, self.is_flattered = len(points) > 1, False
        if not comparison and self.best:
            self.scored = self._cross_validated() if self.was_tuned else self.best.results
            self.is_flattered, self.scored = not self.scored, self.scored or self.best.results
        self.scored = [result for result in self.scored if result.loss is not None]
        self.tuning_loss = self.whole.best.mean if comparison and self.whole.best else None

    def _choose(self, tuned: list[str]) -> Result | None:
        """Returns the tuning trial whose settings the search chose."""
        trials: dict[Values, dict[int, Result]] = {}
        tuning = [result for result in self.ended if result.record.phase == "tuning"]
        for result in tuning:
            trials.setdefault(result.values_of(tuned), {})[round(math.log2(result.lr / tuning[0].lr))] = result
        grids = {values: {power: Outcome.of(each) for power, each in own.items()} for values, own in trials.items()}
        return trials[(choice := choose(grids)).values][choice.power] if tuning else None

    def _cross_validated(self) -> list[Result]:
        """Returns each seed's trial in the cell that is best on the other seeds."""
        found = []
        for seed in sorted({result.seed for result in self.results}):
            rest = [Point(p.warmup_steps, p.lr, [r for r in p.results if r.seed != seed]) for p in self.whole.points]
            if (best := Curve(rest).best) and (point := self.point(best.warmup_steps, best.lr)):
                found += [result for result in point.results if result.seed == seed and result.loss is not None]
        return found

    def point(self, warmup_steps: int, lr: float) -> Point | None:
        return next((p for p in self.whole.points if (p.warmup_steps, p.lr) == (warmup_steps, lr)), None)

    @property
    def curve(self) -> Curve:
        """That of the best warmup."""
        return self.curves[self.best.warmup_steps] if self.best else Curve([])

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
        lrs = [point.lr for point in self.curve.points if point.loss]
        return {lrs[0]: "lowest", lrs[-1]: "highest"}.get(self.best.lr) if self.best and len(lrs) > 1 else None

    @functools.cached_property
    def typical(self) -> Result:
        """A trial that knows as much of the arm as any."""
        return max(self.results, key=lambda result: (result.loss is not None, len(result.data)))

    @property
    def validates_on_test(self) -> bool:
        return is_test(self.typical.data.get("val_split", ""))

    @property
    def overfits(self) -> bool:
        """The training loss is that of the last batch, so the gap must be beyond the seeds' noise."""
        pairs = [(r.loss, r.summary.metrics.get("train/loss")) for r in self.scored if not r.has_failed]
        gap = estimate([held_out - seen for held_out, seen in pairs if held_out is not None and seen is not None])
        loss = self.mean()
        return bool(gap and loss and gap.margin is not None and gap.mean - gap.margin > OVERFIT * loss.mean)

    @property
    def failed(self) -> int:
        return sum(result.has_failed for result in self.scored)

    @functools.cached_property
    def lengths(self) -> dict[float, int]:
        """The steps at which it was scored, by their share of the run."""
        steps = self.typical.summary.steps or 0
        return {round(n / steps, 2): n for n in sorted({n for r in self.scored for n in r.cooldowns})} | {1: steps}

    def scores(self, name: str = "val/loss", share: float = 1) -> Scores:
        if share not in self.lengths:
            return {}
        found = {r.seed: r.score(name, None if share == 1 else self.lengths[share]) for r in self.scored}
        is_partial = name.startswith("test/") and None in found.values()  # or its columns would be of other seeds
        return {} if is_partial else {seed: score for seed, score in found.items() if score is not None}

    def mean(self, name: str = "val/loss", share: float = 1) -> Estimate | None:
        """Over the seeds that did not fail."""
        return estimate(list(self.scores(name, share).values()))

    @property
    def has_learned(self) -> bool:
        return bool(self.scored) and all(result.summary.beats_prior is not False for result in self.scored)

    def gain(self, share: float = 1) -> float:
        """Returns the mean gain over chance; 0 unless every seed beats that."""
        gains = [r.gain if share == 1 else r.score("val/gain", self.lengths.get(share, 0)) for r in self.scored]
        return fmean(gain or 0 for gain in gains) if self.has_learned else 0

    def cost(self, name: str) -> float | None:
        """Returns the median of a summary's field, over the seeds that did not fail."""
        values = [value for r in self.scored if not r.has_failed and (value := getattr(r.summary, name))]
        return median(values) if values else None

    def is_comparable_with(self, other: "ArmAnalysis") -> bool:
        """Returns whether the two losses are of one task, on the same validation images."""
        return self.typical.task == other.typical.task and self.typical.validates_as(other.typical)
