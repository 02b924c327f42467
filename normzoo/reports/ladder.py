"""A sweep over scale, as a ladder: each design on each rung, and what becomes of its difference on the way up."""

import math
from dataclasses import dataclass
from statistics import median

from ..config.schema import DEFAULTS
from ..runs.results import Result, spell
from ..runs.trials import label
from .analysis import Analysis, ArmAnalysis
from .curves import Point
from .verdicts import Estimate, estimate, verdict

HEADS = "model.num_heads"
SCALE_KEYS = ("proxy", "model.embed_dim", "model.dims", "model.depth", "model.depths", "train.steps", "train.epochs")
SHRINKS_BELOW = 0.75  # of the difference on the lowest rung
_PASSES = 3  # the backward pass costs two forward ones


@dataclass(frozen=True)
class Entry:
    """One design on one rung, at its best setting there."""

    design: str
    rung: str
    arm: ArmAnalysis
    best: Point

    @property
    def _results(self) -> list[Result]:
        return [result for result in self.best.results if result.loss is not None]

    @property
    def parameters(self) -> int | None:
        return self._results[0].summary.parameters

    @property
    def flops(self) -> float | None:
        """Of one whole run."""
        summary, batch = self._results[0].summary, self._results[0].record.config.get("train.batch_size")
        return (
            summary.flops_per_image
            and batch
            and float(_PASSES * summary.flops_per_image * batch * (summary.steps or 0))
        )

    @property
    def seconds(self) -> float | None:
        """The median, of the runs that were not cut short."""
        times = [r.summary.seconds for r in self._results if r.summary.seconds and r.summary.step == r.summary.steps]
        return median(times) if times else None

    @property
    def max_logit(self) -> float | None:
        """At the end of training; the median over the seeds."""
        logits = [value for r in self._results if (value := r.last_probes.get("monitor/attn_max_logit")) is not None]
        return median(logits) if logits else None


class Ladder:
    """It has no `rungs` unless the arms differ in scale."""

    def __init__(self, analysis: Analysis) -> None:
        keys = _scale_keys(analysis.arms)
        self._design_of = {arm: _design_name(arm, keys) for arm in analysis.arms}
        self._analysis = analysis
        entries = [
            Entry(self._design_of[arm], label(dict(zip(keys, _values(arm, keys), strict=True))), arm, arm.final)
            for arm in analysis.arms
            if arm.final
        ]
        has_flops = all(entry.flops for entry in entries)
        costs: dict[str, list[float]] = {}
        for entry in entries:
            steps = entry.best.results[0].summary.steps or 0
            costs.setdefault(entry.rung, []).append(entry.flops or 0 if has_flops else (entry.parameters or 0) * steps)
        rungs = sorted(costs, key=lambda rung: median(costs[rung]))
        self.designs: dict[str, list[Entry]] = {entry.design: [] for entry in entries}
        for entry in sorted(entries, key=lambda entry: rungs.index(entry.rung)):
            self.designs[entry.design].append(entry)
        self.rungs = rungs if any(len(own) > 1 for own in self.designs.values()) else []

    @property
    def entries(self) -> list[Entry]:
        """Rung by rung."""
        return [entry for rung in self.rungs for own in self.designs.values() for entry in own if entry.rung == rung]

    @property
    def has_baselines_on_other_rungs(self) -> bool:
        """Whether the sweep's own baselines mix up a difference of design with one of scale."""
        pairs = ((self.baseline_of(entry), self._analysis.baseline_of(entry.arm)) for entry in self.entries)
        return len(self.designs) > 1 and any(on_rung and on_rung.arm is not own for on_rung, own in pairs)

    def baseline_of(self, entry: Entry) -> Entry | None:
        """Returns the baseline's design on the same rung."""
        arm = self._analysis.baseline_of(entry.arm)
        candidates = self.designs.get(self._design_of[arm], []) if arm else []
        return next((other for other in candidates if other.rung == entry.rung), None)

    def differences(self, entry: Entry) -> dict[int, float]:
        """Returns, by seed, its loss less the baseline's on its rung."""
        baseline = self.baseline_of(entry)
        if baseline is None or baseline is entry or not entry.arm.is_comparable_with(baseline.arm):
            return {}
        return entry.best.differences_from(baseline.best)

    def caveat(self, entry: Entry) -> str | None:
        baseline = self.baseline_of(entry)
        return self._analysis.caveat(entry.arm, baseline.arm) if baseline and self.differences(entry) else None

    def difference(self, entry: Entry) -> Estimate | None:
        return estimate(list(self.differences(entry).values()))

    def trend(self, design: str) -> str | None:
        """Returns what becomes of a design's difference from the baseline. docs/proxies.md defines the words."""
        return trend([differences for entry in self.designs[design] if (differences := self.differences(entry))])


def trend(rungs: list[dict[int, float]]) -> str | None:
    """Names what becomes of a difference. `rungs` have it by seed, from the lowest rung up."""
    if len(rungs) < 2:
        return None
    estimates = [each for rung in rungs if (each := estimate(list(rung.values())))]
    verdicts, (lowest, *_, highest) = [verdict(each) for each in estimates], estimates
    if {"better", "worse"} <= set(verdicts):
        return "flips"
    if lowest.margin is None or highest.margin is None:
        return "one seed only"
    if verdicts[0] == "within noise":
        return "within noise" if verdicts[-1] == "within noise" else "appears"
    sign = math.copysign(1, lowest.mean)
    change = estimate([sign * (value - rungs[0][seed]) for seed, value in rungs[-1].items() if seed in rungs[0]])
    if verdict(change) == "better" and sign * highest.mean < SHRINKS_BELOW * abs(lowest.mean):
        return "shrinks"
    return "undecided" if verdicts[-1] == "within noise" else "holds"


def _values(arm: ArmAnalysis, keys: list[str]) -> tuple[str, ...]:
    config = DEFAULTS | arm.results[0].record.config
    return tuple(spell(config[key]) if key in config else "default" for key in keys)


def _scale_keys(arms: list[ArmAnalysis]) -> list[str]:
    """Returns those that vary. The heads are one of them where they merely follow the width."""

    def kinds(keys: list[str]) -> int:
        return len({_values(arm, keys) for arm in arms})

    keys = [key for key in SCALE_KEYS if kinds([key]) > 1]
    return [*keys, HEADS] if kinds([HEADS]) > 1 and kinds([*keys, HEADS]) == kinds(keys) else keys


def _design_name(arm: ArmAnalysis, scale_keys: list[str]) -> str:
    return label({key: value for key, value in arm.settings.items() if key not in scale_keys}) or "default"
