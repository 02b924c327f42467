"""The tables of docs/atlas.md."""

import re
from statistics import median

from reliability import read_cases, score
from studies import STUDIES, Study
from trial_files import read_arms

from normzoo.reports.curves import Point
from normzoo.reports.sweep_tables import Table, format_interval, format_percent, format_stable_lr
from normzoo.reports.verdicts import verdict


def _difference(point: Point, baseline: Point) -> str:
    difference = None if point is baseline else point.difference_from(baseline)
    text = format_interval(difference, "+#.2g")
    return f"**{text}**" if verdict(difference) in ("better", "worse") else text


def arm_table(study: Study) -> str:
    arms, rows = read_arms(study), []
    for name, arm in arms.items():
        baseline = arms[study.baseline(name)]
        assert arm.best and baseline.best
        shown = [point for a in (arm, baseline) for point in a.whole.points if point.lr == study.shown_rate]
        rows.append(
            {
                "Arm": name,
                "Best loss": format_interval(arm.best.loss),
                "Δ": _difference(arm.best, baseline.best),
                "Accuracy": format_percent(arm.best.top1),
                "At lr": f"{arm.best.lr:g}" + {None: "", "lowest": " ↓", "highest": " ↑"}[arm.edge],
                **({f"Δ at {study.shown_rate}": _difference(*shown)} if shown else {}),
                "Largest stable lr": format_stable_lr(arm.whole) + " †" * arm.whole.fails_below_stable,
                "LR sensitivity": f"{arm.curve.lr_sensitivity:#.2g}" if study.has_common_rates else "",
            }
        )
    return Table("", rows).markdown()


def forecast_table() -> str:
    rows = []
    for part in ("fitted", "scored"):
        cases = read_cases(part)
        for prediction, title in (("forecast", "the forecast"), ("breaks_at", "the ramp's break")):
            result = score(cases, prediction)
            rows.append(
                {
                    "Arms": f"{result.arms} {part}",
                    "Prediction": title,
                    "Rank correlation": f"{result.rank_correlation:.2f}",
                    "Within 2×": str(result.within_twofold),
                    "Higher": str(result.too_high),
                    "Lower": str(result.arms - result.within_twofold - result.too_high),
                    "Cost, median": f"{median(case.cost for case in cases):.0%}" * (prediction == "forecast"),
                }
            )
    return Table("", rows).markdown()


def with_current_tables(page: str) -> str:
    """A table follows a comment that names its sweep, or `forecast`."""

    def current(match: re.Match[str]) -> str:
        table = forecast_table() if match[1] == "forecast" else arm_table(STUDIES[match[1]])
        return f"<!-- table: {match[1]} -->\n\n{table}\n"

    return re.sub(r"<!-- table: (\w+) -->\n\n(?:\|.*\n)+", current, page)
