"""The arms that are compared with each other, and what is found of each."""

import math
from dataclasses import dataclass

from ..runs.comparison import Comparison
from ..runs.labels import label
from .arms import ArmAnalysis
from .curves import Point
from .verdicts import DEFAULT_MARGIN, Contrast, Estimate, Verdict, steps_to_reach, trend

FAINT = 0.05  # of the loss: a gain over chance this small is next to no learning
_SHORT = 0.25  # the share of the run with which the trend compares its end


@dataclass(frozen=True, eq=False)
class Setting:
    study: str
    values: dict[str, str]  # of the keys in which the study's settings differ
    designs: list[ArmAnalysis]
    baseline: ArmAnalysis | None
    control: ArmAnalysis | None  # a design cut down to one block
    comparison: Comparison | None

    @property
    def arms(self) -> list[ArmAnalysis]:
        return [*self.designs, *([self.control] if self.control and self.control not in self.designs else [])]

    @property
    def title(self) -> str:
        return ": ".join(filter(None, [self.study, label(self.values)]))

    def is_compared(self, arm: ArmAnalysis) -> bool:
        return self.baseline is not None and arm is not self.baseline and arm.is_comparable_with(self.baseline)

    def _others(self, arm: ArmAnalysis) -> list[ArmAnalysis]:
        """The control answers another question, so it stands alone unless it was asked for."""
        return [each for each in self.designs if each is not arm and self.is_compared(each)] * (arm in self.designs)

    def _contrast(self, arm: ArmAnalysis, name: str = "val/loss", share: float = 1) -> Contrast:
        own, *others = (each.scores(name, share) for each in [arm, *self._others(arm)])
        baseline = self.baseline.scores(name, share) if self.baseline and self.is_compared(arm) else {}
        return Contrast(own, baseline, others)

    def _were_tuned(self, arm: ArmAnalysis) -> bool:
        return any(each and each.was_tuned for each in (arm, self.baseline))

    def difference(self, arm: ArmAnalysis, name: str = "val/loss", share: float = 1) -> Estimate | None:
        verdict = self._contrast(arm, name, share).judge()
        return verdict.difference if verdict else None

    def distances(self, arm: ArmAnalysis) -> dict[str, Estimate | None]:
        return {name: arm.mean(f"test/{name}") for each in self.arms for r in each.scored for name in r.distances}

    def margin(self, share: float = 1) -> float | None:
        if self.baseline is None or (loss := self.baseline.mean(share=share)) is None:
            return None
        given = self.comparison.margin if self.comparison else None
        return DEFAULT_MARGIN * loss.mean if given is None else given

    def why_no_verdict(self, arm: ArmAnalysis) -> str | None:
        both = [arm, *filter(None, [self.baseline])]
        if any(each.was_tuned and each.validates_on_test for each in both):
            return "chosen on the test set"
        return "chosen on the seeds that score it" if any(each.is_flattered for each in both) else None

    def _why_not_equivalent(self, arm: ArmAnalysis, share: float) -> str | None:
        baseline, margin = self.baseline, self.margin(share) or 0
        loss = baseline.mean(share=share) if baseline else None
        assert baseline is not None and loss is not None
        if not min(arm.gain(share), baseline.gain(share)) > max(margin, FAINT * loss.mean):
            return "too little was learned to call them equivalent"
        if arm.typical.model == baseline.typical.model:
            return None
        if self.control is None:
            return "equivalent needs a one-block control"
        told = self._judged(self.control, share, 0)
        is_told = told and told.word == "worse" and told.difference and told.difference.mean > margin
        return None if is_told else "this recipe does not tell the baseline from one block"

    def _judged(self, arm: ArmAnalysis, share: float, margin: float) -> Verdict | None:
        losses = [each.tuning_loss if each else None for each in (arm, self.baseline)]
        tuning = losses[0] - losses[1] if share == 1 and losses[0] is not None and losses[1] is not None else None
        return self._contrast(arm, share=share).judge(margin, tuning, self._were_tuned(arm))

    def verdict(self, arm: ArmAnalysis, share: float = 1) -> Verdict | None:
        if self.why_no_verdict(arm) or not self.is_compared(arm):
            return None
        margin = self.margin(share)
        verdict = self._judged(arm, share, margin if margin and not self._why_not_equivalent(arm, share) else 0)
        winner = {"better": arm, "worse": self.baseline}.get(verdict.word) if verdict else None
        return Verdict("undecided", verdict.difference) if verdict and winner and not winner.has_learned else verdict

    @property
    def control_keeps_up(self) -> bool:
        verdict = self.verdict(self.control) if self.control else None
        return verdict is not None and verdict.word != "worse"

    def at_cell(self, arm: ArmAnalysis, point: Point) -> Verdict | None:
        """Returns the verdict at one learning rate and warmup, with each cell of each arm counted as a comparison."""
        theirs = self.baseline and self.is_compared(arm) and self.baseline.point(point.warmup_steps, point.lr)
        count = sum(len(each.whole.points) for each in [arm, *self._others(arm)])
        return Contrast(point.scores, theirs.scores, [{}] * (count - 1)).judge() if theirs else None

    def trend(self, arm: ArmAnalysis) -> str | None:
        if self.baseline is None or self.verdict(arm) is None:
            return None
        shares = [share for share in arm.lengths if share < 1 and share in self.baseline.lengths]
        if not shares or not (arm.has_learned or self.baseline.has_learned):
            return "unknown"
        short = self._contrast(arm, share=min(shares, key=lambda share: abs(math.log(max(share, 0.01) / _SHORT))))
        return trend(short, self._contrast(arm), self.margin() or 0, self._were_tuned(arm))

    def speedups(self, arm: ArmAnalysis) -> tuple[float | None, float | None]:
        """Returns the steps, and the seconds, that the baseline needs for this arm's loss, over this arm's."""
        baseline, difference = self.baseline, self.difference(arm)
        if baseline is None or difference is None or arm.failed or baseline.failed or not self.verdict(arm):
            return None, None
        curve = {steps: loss.mean for share, steps in baseline.lengths.items() if (loss := baseline.mean(share=share))}
        steps = steps_to_reach(curve[baseline.lengths[1]] + difference.mean, curve)
        if not (steps and baseline.has_learned):
            return None, None
        ours, theirs = (
            (each.cost("images_per_second") or 0) / each.typical.record.config.get("train.batch_size", 1)
            for each in (arm, baseline)
        )
        return (speedup := steps / arm.lengths[1]), speedup * ours / theirs if ours and theirs else None

    def caveat(self, arm: ArmAnalysis) -> str | None:
        """Returns what must stand beside the verdict."""
        baseline = self.baseline
        if baseline is None or not self.is_compared(arm) or not (arm.scored and baseline.scored):
            return None
        found = [f"no verdict: {why}"] if (why := self.why_no_verdict(arm)) else []
        for whose, each in (("its", arm), ("baseline's", baseline)):
            found += [f"{whose} best lr is the {each.edge} tried"] * bool(each.edge)
            found += [f"{each.failed} of {whose} {len(each.scored)} seeds failed"] * bool(each.failed)
        found += ["lr not tuned"] * (1 in (len(arm.curve.points), len(baseline.curve.points)))
        found += [f"{arm.lengths[1]} steps against {baseline.lengths[1]}"] * (arm.lengths[1] != baseline.lengths[1])
        would_be = not why and (margin := self.margin()) and self._judged(arm, 1, margin)
        if would_be and would_be.word == "equivalent":
            found += filter(None, [self._why_not_equivalent(arm, 1)])
        return "; ".join(found) or None
