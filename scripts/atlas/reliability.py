"""Scores the forecasts in forecast.csv against the largest stable rates that the sweeps found."""

import math
from typing import NamedTuple

from scipy.stats import spearmanr
from studies import FORECASTS, STUDIES
from trial_files import read_arms, read_rows

from normzoo.experiments import forecast, lr_range


class Case(NamedTuple):
    sweep: str
    name: str
    found: float
    forecast: float
    breaks_at: float
    cost: float  # as a share of the time of the arm's trials


class Score(NamedTuple):
    arms: int
    rank_correlation: float
    within_twofold: int
    too_high: int  # by more than that


def read_cases(part: str) -> list[Case]:
    """An arm that never failed counts, at its highest rate, only if even that shows the forecast to be too low.

    A prediction of nothing counts as the end of its range.
    """
    arms = {sweep: read_arms(study) for sweep, study in STUDIES.items() if study.forecast == part}
    cases = []
    for row in read_rows(FORECASTS):
        if row["sweep"] not in arms:
            continue
        name = STUDIES[row["sweep"]].names[row["arm"]]
        arm = arms[row["sweep"]][name]
        rates = float(row["forecast"] or forecast.LOWEST_LR), float(row["breaks_at"] or lr_range.HIGHEST_LR)
        if (found := arm.whole.largest_stable_lr) and (not arm.whole.is_stable_throughout or found > 2 * rates[0]):
            cost = float(row["seconds"]) / sum(result.summary.seconds or 0 for result in arm.results)
            cases.append(Case(row["sweep"], name, found, *rates, cost))
    return cases


def score(cases: list[Case], prediction: str = "forecast") -> Score:
    found, predicted = [case.found for case in cases], [getattr(case, prediction) for case in cases]
    doublings = [math.log2(ours / theirs) for ours, theirs in zip(predicted, found, strict=True)]
    correlation = round(float(spearmanr(found, predicted).statistic), 2)
    return Score(len(cases), correlation, sum(abs(d) <= 1 for d in doublings), sum(d > 1 for d in doublings))
