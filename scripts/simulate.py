"""Runs the search and the report's own rule on simulated trials, with the curves and the noise of a real grid."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from measured import read

from normzoo.experiments.question import SEEDS, TUNING_TRIALS
from normzoo.experiments.search import Search, next_trials
from normzoo.reports.analysis import Analysis
from normzoo.reports.choice import Outcome, choose
from normzoo.runs.comparison import Comparison
from normzoo.runs.records import Summary
from normzoo.runs.results import Result
from normzoo.runs.trials import TrialRecord
from normzoo.stability.outcome import MARGIN

CHANCE = math.log(10)
EQUAL = (1, 1, 1, 1, 1)
STEPS, SHORT_STEPS = 600, 150
# A shorter run's best learning rate is higher, so that a choice which is off changes the trend too.
SHORT_LR_FACTOR, SHORT_GAIN = 2**0.5, 0.6


class Curve:
    """One real arm's mean loss by learning rate, and the size and shape of its trials' deviations from that."""

    def __init__(self, grid: pd.DataFrame) -> None:
        losses = grid.pivot_table(index="lr", columns="seed", values="loss")
        means = losses.mean(axis=1)
        deviations = losses.sub(means, axis=0)
        deviations -= deviations.median()
        spreads = deviations.var(axis=1).rolling(3, center=True, min_periods=1).mean() ** 0.5
        shapes = deviations.div(spreads, axis=0).to_numpy().ravel()
        self.best_lr, self.shapes = float(means.idxmin()), (shapes - shapes.mean()) / shapes.std()
        self._powers, self._means = np.log2(losses.index.to_numpy()), means.to_numpy()
        self._spreads = (0.02 * spreads / spreads[self.best_lr]).to_numpy()  # the three arms have 0.018 to 0.022

    def loss(self, lr: float, deviations: float) -> float:
        mean = np.interp(math.log2(lr), self._powers, self._means, right=CHANCE)
        return float(mean + deviations * np.interp(math.log2(lr), self._powers, self._spreads))


class Case(NamedTuple):
    noises: Sequence[float] = EQUAL  # of each arm, over the real one; the first is the baseline
    lasting: float = 0  # the share of the variance that an arm's seed has at every learning rate
    shift: float = 0  # of the second arm's final loss
    short_shift: float = 0  # of its loss at a quarter of the run
    start: float = 1  # the first learning rate, over the best
    seeds: int = SEEDS
    is_sweep: bool = False  # with every seed at seven learning rates


def simulate(curve: Curve, case: Case, random: np.random.Generator) -> list[tuple[str, str]]:
    """Returns the verdict and the trend of each arm but the baseline."""
    first_lr, arms = curve.best_lr * case.start * 2 ** random.uniform(-0.5, 0.5), range(len(case.noises))
    lasting = random.choice(curve.shapes, (len(arms), case.seeds + 1, 2))
    comparison, results = None if case.is_sweep else Comparison(0, ["model.norm"]), []

    def train(arm: int, power: int, seed: int) -> Result:
        lr, own = first_lr * 2**power, random.choice(curve.shapes, 2)
        noise = case.noises[arm] * (case.lasting**0.5 * lasting[arm, seed] + (1 - case.lasting) ** 0.5 * own)
        loss = curve.loss(lr, noise[0]) + case.shift * (arm == 1)
        short = curve.loss(lr / SHORT_LR_FACTOR, noise[1]) + (1 - SHORT_GAIN) * (CHANCE - curve.loss(curve.best_lr, 0))
        metrics: dict[str, Any] = {"val/loss": loss, "val/loss_prior": CHANCE, f"cooldown/{SHORT_STEPS}/failed": 0}
        metrics[f"cooldown/{SHORT_STEPS}/loss"] = short + case.short_shift * (arm == 1)
        config, phase = {"model.norm": f"arm {arm}", "optim.lr": lr, "seed": seed}, "scoring" if seed else "tuning"
        record = TrialRecord("", arm, {"model.norm": f"arm {arm}"}, config, phase=phase, comparison=comparison)
        summary = Summary("completed", STEPS, metrics, STEPS, beats_prior=loss < (1 - MARGIN) * CHANCE)
        results.append(Result("", record, "completed", summary, {}, 0, {}))
        return results[-1]

    searches = [Search() for _ in arms]
    while not case.is_sweep and any(due := next_trials(searches, TUNING_TRIALS)[0]):
        for arm, choice in enumerate(due):
            if choice:
                searches[arm].grids.setdefault((), {})[choice.power] = Outcome.of(train(arm, choice.power, 0))
    for arm in arms:
        for power in range(-3, 4) if case.is_sweep else [choose(searches[arm].grids).power]:
            for seed in range(1, case.seeds + 1):
                train(arm, power, seed)
    (setting,) = Analysis(results).settings
    return [(getattr(setting.verdict(arm), "word", ""), setting.trend(arm) or "") for arm in setting.arms[1:]]


def simulate_many(count: int, case: Case, seed: int = 2027) -> list[list[tuple[str, str]]]:
    """Takes the real arms' curves in turn."""
    curves, random = [Curve(grid) for _, grid in read("grid").groupby("arm")], np.random.default_rng(seed)
    return [simulate(curves[index % len(curves)], case, random) for index in range(count)]


def shares_found(comparisons: list[list[tuple[str, str]]], case: Case) -> tuple[float, float]:
    """Returns the shares with a verdict, and with a trend: the right ones if an arm gains, and else any at all."""
    verdicts, trends = (["better"], ["grows"]) if case.shift else (["better", "worse"], ["grows", "closes", "flips"])
    judged = [arms[:1] if case.shift else arms for arms in comparisons]
    found = [[any(v in verdicts for v, _ in arms), any(t in trends for _, t in arms)] for arms in judged]
    return tuple(np.mean(found, axis=0))
