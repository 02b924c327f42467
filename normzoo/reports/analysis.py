"""A sweep's arms, each at its best, against their baselines. docs/sweeps.md defines each statistic."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from ..errors import UserError
from ..names import suggest
from ..runs.comparison import Comparison
from ..runs.results import Arm, Result, group_into_arms, read_results, spell
from ..runs.trials import AXES, short_key
from .choice import Outcome, chosen_rung
from .curves import Curve, Point
from .verdicts import DEFAULT_MARGIN, Estimate, Verdict, judge, verdict

SUFFICIENT = 0.02  # a warmup suffices if its loss is within this share of the arm's best


def _curves(results: Sequence[Result]) -> tuple[dict[int, Curve], list[Result]]:
    """Returns a curve for each warmup, and the results that only repeat a config and seed."""
    rows = [(r.warmup_steps, r.lr, r.seed, r.loss is None, r) for r in results if r.warmup_steps is not None]
    trials = pd.DataFrame(rows, columns=["warmup", "lr", "seed", "is_missing", "result"])
    trials = trials.sort_values("is_missing", kind="stable")
    is_repeat = trials.duplicated(["warmup", "lr", "seed"])
    curves = {
        int(warmup): Curve([Point(int(warmup), float(lr), list(seeds)) for lr, seeds in cells.groupby("lr").result])
        for warmup, cells in trials[~is_repeat].groupby("warmup")
    }
    return curves, list(trials.result[is_repeat])


class ArmAnalysis:
    """In a comparison the curves are the tuning seed's, and `final` holds the fresh seeds at the `best` setting."""

    def __init__(self, arm: Arm, comparison: Comparison | None = None) -> None:
        self.id, self.name, self.settings, self.resolved = arm.name, arm.short_name, arm.settings, arm.resolved
        choosing, fresh = list(arm.results), list[Result]()
        self.tuned_value: str | None = None
        if comparison is not None:
            given = (comparison.name_of(result.record.parameters) for result in arm.results)
            self.name = next(filter(None, given), self.name)
            self.tuned_value, choosing, fresh = _split(arm.results, comparison)
        self.curves, self.repeats = _curves(choosing)
        points = [point for curve in self.curves.values() for point in curve.points]
        self.whole = Curve(sorted(points, key=lambda point: point.lr))  # over all warmups
        self.best = self.final = best = self.whole.best
        if comparison is not None and best is not None:
            self.best = best = _chosen(self.curve, best.lr)
            chosen = [result for result in fresh if (result.warmup_steps, result.lr) == (best.warmup_steps, best.lr)]
            self.final = Point(best.warmup_steps, best.lr, chosen) if any(r.loss is not None for r in chosen) else None
        self.results = [result for result in arm.results if not any(result is repeat for repeat in self.repeats)]
        self.scored = sum(result.loss is not None for result in self.results)
        self.failed = sum(result.has_failed for result in self.results)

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


def _chosen(curve: Curve, any_lr: float) -> Point:
    points = {round(math.log2(point.lr / any_lr)): point for point in curve.points if point.loss}
    return points[chosen_rung({rung: Outcome.of(point.results[0]) for rung, point in points.items()})]


def _split(results: Sequence[Result], comparison: Comparison) -> tuple[str | None, list[Result], list[Result]]:
    """Returns the tuned key's best value, and at that value the tuning seed's results and the fresh seeds'."""

    def value(result: Result) -> str | None:
        return None if comparison.tuned is None else spell(result.record.config.get(comparison.tuned))

    tuning = [result for result in results if result.seed == comparison.tuning_seed]
    scored = (result for result in tuning if result.loss is not None)
    best = min(scored, key=lambda result: (result.has_failed, result.loss), default=results[0])
    kept = [result for result in results if comparison.tuned in AXES or value(result) == value(best)]
    fresh = [result for result in kept if result.seed != comparison.tuning_seed]
    return value(best), [result for result in kept if result.seed == comparison.tuning_seed], fresh


class Analysis:
    def __init__(
        self,
        results: Sequence[Result],
        baseline: str | None = None,
        names: Mapping[str, str] | None = None,
        comparison: Comparison | None = None,
    ) -> None:
        self.comparison = comparison
        self.name = ", ".join(dict.fromkeys(result.record.sweep for result in results if result.record.sweep))
        self.refused = [result for result in results if result.status == "refused"]
        arms = group_into_arms([r for r in results if r.status != "refused"], comparison.axes if comparison else AXES)
        self.arms = [ArmAnalysis(arm, comparison) for arm in arms]
        if not self.arms:
            raise UserError(f"The zoo refused every trial. The first: {self.refused[0].problem}")
        self.keys = list(dict.fromkeys(key for arm in self.arms for key in arm.settings))
        self._baselines = self._choose_baselines(
            next((old for old, new in (names or {}).items() if new == baseline), baseline)
        )
        self._rename(names or {})

    @property
    def results(self) -> list[Result]:
        return [result for arm in self.arms for result in arm.results]

    @property
    def points(self) -> list[tuple[ArmAnalysis, Point]]:
        return [(arm, point) for arm in self.arms for curve in arm.curves.values() for point in curve.points]

    def baseline_of(self, arm: ArmAnalysis) -> ArmAnalysis | None:
        return self._baselines[arm.id]

    def _compared_with(self, arm: ArmAnalysis) -> ArmAnalysis | None:
        baseline = self.baseline_of(arm)
        return baseline if baseline and baseline is not arm and arm.is_comparable_with(baseline) else None

    def difference(self, arm: ArmAnalysis, point: Point | None = None) -> Estimate | None:
        """Returns the difference from the baseline at this point; without a point, of each at its own best."""
        if point is None:
            result = self.verdict(arm)
            return result.difference if result else None
        baseline = self._compared_with(arm)
        theirs = baseline and baseline.point(point.warmup_steps, point.lr)
        return point.difference_from(theirs) if theirs else None

    def margin(self, arm: ArmAnalysis) -> float | None:
        """Returns the difference within which a comparison calls the arm equivalent."""
        baseline = self.baseline_of(arm)
        if self.comparison is None or baseline is None or baseline.final is None:
            return None
        return DEFAULT_MARGIN * baseline.final.mean if self.comparison.margin is None else self.comparison.margin

    def verdict(self, arm: ArmAnalysis) -> Verdict | None:
        """Returns the verdict on an arm at its best, against its baseline at that one's best."""
        baseline = self._compared_with(arm)
        if baseline is None or arm.final is None or baseline.final is None:
            return None
        if (margin := self.margin(arm)) is not None:
            comparisons = sum(self._compared_with(other) is not None for other in self.arms)
            return judge(list(arm.final.differences_from(baseline.final).values()), comparisons, margin)
        difference = arm.final.difference_from(baseline.final)
        return Verdict(verdict(difference) or "", difference) if difference else None

    def caveat(self, arm: ArmAnalysis, baseline: ArmAnalysis | None) -> str | None:
        """Returns what must stand beside a verdict on these two at their best."""
        if baseline is None or baseline is arm:
            return None
        found = []
        for whose, each in (("its", arm), ("baseline's", baseline)):
            found += [f"{whose} best lr is the {each.edge} tried"] * bool(each.edge)
            found += [f"{whose} best setting failed in some seeds"] * bool(each.final and each.final.failed)
        if 1 in (len(arm.curve.points), len(baseline.curve.points)):
            found.append("lr not tuned")
        if self.comparison is None and max(len(arm.whole.points), len(baseline.whole.points)) > 1:
            found.append("chosen on the same seeds")
        return "; ".join(found) or None

    def _rename(self, names: Mapping[str, str]) -> None:
        known = {name: arm for arm in self.arms for name in (arm.name, arm.id)}
        for old, new in names.items():
            if old not in known:
                raise UserError(f"--name: no arm is called {old!r}.{suggest(old, known)}")
            known[old].name = new
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise UserError("--name: two arms would have the same name.")

    def _choose_baselines(self, text: str | None) -> dict[str, ArmAnalysis | None]:
        """Returns one arm for all, or with `key=value` each arm's counterpart that has that value."""
        named = [arm for arm in self.arms if text in (None, arm.id, arm.name)]
        if named:
            return dict.fromkeys((arm.id for arm in self.arms), named[0])
        keys = {spelling: key for key in self.keys for spelling in (key, short_key(key))}
        pairs = [word.partition("=")[::2] for word in (text or "").split()]
        wanted = {keys.get(key, key): value for key, value in pairs}
        for arm in self.arms:  # a value may be spelt as in the sweep file
            typed = arm.results[0].record.parameters
            wanted |= {k: arm.settings[k] for k, value in wanted.items() if k in arm.settings and typed.get(k) == value}
        by_settings = {frozenset(arm.settings.items()): arm for arm in self.arms}
        chosen = {arm.id: by_settings.get(frozenset((arm.settings | wanted).items())) for arm in self.arms}
        if not wanted or not any(chosen.values()):
            names = "; ".join(arm.name for arm in self.arms[:20])
            raise UserError(f"--baseline: {text!r} is neither an arm nor a key=value of one. The arms: {names}.")
        return chosen


def read_analysis(
    paths: Sequence[Path], baseline: str | None = None, names: Mapping[str, str] | None = None
) -> Analysis:
    """Reads the runs under the paths: as a comparison, if they are the one folder of one."""
    comparison = Comparison.read(paths[0]) if len(paths) == 1 else None
    if comparison is not None:
        baseline, names = baseline or comparison.baseline, comparison.names | dict(names or {})
    return Analysis(read_results(paths), baseline, names, comparison)
