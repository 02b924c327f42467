"""One model's trials in docs/measured/proxies.csv: what they found, and which is next."""

import itertools
from typing import NamedTuple

import pandas as pd
from proxy_designs import SEEDS, TRIALS

from normzoo.stability.outcome import is_unstable

MAX_FACTOR = 2**14  # from the first learning rate, either way


class Found(NamedTuple):
    best: float
    largest_stable: float


def read_trials(design: str, kind: str) -> pd.DataFrame:
    if not TRIALS.exists():
        return pd.DataFrame()
    trials = pd.read_csv(TRIALS, converters={"lr": float})
    return trials.assign(failed=trials.status != "completed")[(trials.design == design) & (trials.kind == kind)]


def found(trials: pd.DataFrame) -> Found:
    """Reads a grid as a sweep's report would. Where all failed, both are the lowest learning rate."""
    cells = trials.groupby("lr").agg({"loss": "mean", "failed": "any", "beats_prior": "all"})
    learned_below = cells.beats_prior.cummax().shift(fill_value=False)
    is_stable = [not is_unstable(*cell) for cell in zip(cells.failed, cells.beats_prior, learned_below, strict=True)]
    if not any(is_stable):
        return Found(cells.index[0], cells.index[0])
    return Found(cells.loss[~cells.failed].idxmin(), cells.index[is_stable].max())


def _may_be_too_low(trials: pd.DataFrame) -> bool:
    """Returns whether nothing has learned, and the highest learning rate has done no harm yet."""
    top = trials[trials.lr == trials.lr.max()]
    is_harmless = (top.status != "diverged").all() and top.loss.mean() < 1.1 * trials.loss.min()
    return bool(is_harmless and not trials.groupby("lr").beats_prior.all().any())


def next_trial(trials: pd.DataFrame, first_lr: float) -> tuple[float, int] | None:
    """Steps by 2 until the best has a neighbour on each side, then up by 4 until it fails, then tries the step between.

    The best, its neighbours and the largest stable one get both seeds, unless the first fails.
    """
    if trials.empty:
        return first_lr, SEEDS[0]
    if _may_be_too_low(trials) and trials.lr.max() * 4 <= MAX_FACTOR * first_lr:
        return trials.lr.max() * 4, SEEDS[0]
    best, stable = found(trials)
    above = stable * (4 if stable == trials.lr.max() else 2)
    wanted = [*itertools.product([best, best / 2, best * 2], SEEDS), (above, SEEDS[0]), (stable, SEEDS[1])]
    for lr, seed in wanted:
        cell = trials[trials.lr == lr]
        if seed not in set(cell.seed) and not cell.failed.any() and 1 / MAX_FACTOR <= lr / first_lr <= MAX_FACTOR:
            return lr, seed
    return None
