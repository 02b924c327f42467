"""Runs `compare`'s own tuning and verdicts on simulated trials, with the curves and noise of the dense grid."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from records import GRID

from normzoo.experiments.question import TUNING_TRIALS
from normzoo.experiments.tuning import Choice, Search, tune
from normzoo.reports.choice import Outcome
from normzoo.reports.verdicts import DEFAULT_MARGIN, MIN_SEEDS, judge
from normzoo.stability.outcome import MARGIN

PRIOR = math.log(10)
ARMS = 5


class Trials:
    """One real arm's mean loss by learning rate, and its trials' deviations from that.

    What a seed adds at every learning rate is left out, since pairing cancels it. The rest is drawn afresh for each
    trial, from the real deviations, at the size that they have near that learning rate.
    """

    def __init__(self, grid: pd.DataFrame) -> None:
        losses = grid.pivot_table(index="lr", columns="seed", values="loss")
        self._log_lrs, self._means = np.log2(losses.index.to_numpy()), losses.mean(axis=1)
        self.best_lr = float(self._means.idxmin())
        deviations = losses.sub(self._means, axis=0)
        deviations -= deviations.median()
        self._spreads = deviations.var(axis=1).rolling(3, center=True, min_periods=1).mean() ** 0.5
        shapes = deviations.div(self._spreads, axis=0).to_numpy().ravel()
        self._shapes = (shapes - shapes.mean()) / shapes.std()

    @property
    def noise(self) -> float:
        return self._spreads[self.best_lr]

    def draw(self, lr: float, random: np.random.Generator) -> float:
        mean = np.interp(math.log2(lr), self._log_lrs, self._means, right=PRIOR)
        return mean + np.interp(math.log2(lr), self._log_lrs, self._spreads) * random.choice(self._shapes)


class Simulated(NamedTuple):
    verdicts: list[str]  # of each arm but the baseline
    doublings_off: list[float]  # of each arm's learning rate, from the best


def simulate(trials: Trials, start: float, shift: float, seeds: int, random: np.random.Generator) -> Simulated:
    """Compares equal arms, of which the second has `shift` added to its loss. The ladder starts near `start` × best."""
    first_lr, shifts = trials.best_lr * start * 2 ** random.uniform(-0.5, 0.5), [0, shift, *[0] * (ARMS - 2)]

    def train(arm: int, choice: Choice) -> Outcome:
        loss = trials.draw(first_lr * 2**choice.rung, random)
        return Outcome(loss, (PRIOR - loss) * (loss < (1 - MARGIN) * PRIOR))

    searches = [Search() for _ in range(ARMS)]
    tune(searches, TUNING_TRIALS, train)
    lrs = [first_lr * 2**search.chosen.rung for search in searches]
    baseline, *others = np.array([[trials.draw(lr, random) for _ in range(seeds)] for lr in lrs]) + np.c_[shifts]
    verdicts = [judge(list(losses - baseline), ARMS - 1, DEFAULT_MARGIN * baseline.mean()) for losses in others]
    return Simulated([each.word for each in verdicts if each], [abs(math.log2(lr / trials.best_lr)) for lr in lrs])


def simulate_many(count: int, start: float = 1, shift: float = 0, seeds: int = MIN_SEEDS) -> list[Simulated]:
    """Takes the real arms' curves in turn."""
    arms, random = real_arms(), np.random.default_rng(0)
    return [simulate(arms[index % len(arms)], start, shift, seeds, random) for index in range(count)]


def real_arms() -> list[Trials]:
    return [Trials(grid) for _, grid in pd.read_csv(GRID).groupby("arm", sort=False)]


def false_share(comparisons: list[Simulated]) -> float:
    return float(np.mean([bool({"better", "worse"} & set(each.verdicts)) for each in comparisons]))
