"""Rewrites the tables in docs/compare.md and docs/diagnose.md, from the files in docs/compare and from simulations."""

import re
from statistics import fmean

import pandas as pd
from records import DOCS, FAILURES, STARTS, best_lrs
from simulate import false_share, simulate_many

from normzoo.reports.sweep_tables import Table

COMPARISONS = 1200
SEEDS = (5, 10, 20)


def false_verdicts() -> list[dict[str, str]]:
    rows = []
    for title, start in (("Near the best", 1), ("100× too low", 0.01), ("100× too high", 100)):
        simulated = {seeds: simulate_many(COMPARISONS, start, seeds=seeds) for seeds in SEEDS}
        within = fmean(off <= 1 for each in simulated[SEEDS[0]] for off in each.doublings_off)
        shares = {f"{seeds} seeds": f"{false_share(each):.1%}" for seeds, each in simulated.items()}
        rows.append({"First lr": title, **shares, "Arms that end within 2× of the best lr": f"{within:.0%}"})
    return rows


def power() -> list[dict[str, str]]:
    def found(gain: float, seeds: int) -> float:
        return fmean(each.verdicts[0] == "better" for each in simulate_many(COMPARISONS, shift=-gain, seeds=seeds))

    return [
        {"Lower loss by": f"{gain:g}"} | {f"{seeds} seeds": f"{found(gain, seeds):.0%}" for seeds in SEEDS}
        for gain in (0.02, 0.05, 0.1, 0.2)
    ]


def starts() -> list[dict[str, str]]:
    best = best_lrs()
    return [
        {"Arm": row.arm, "Grid's best lr": f"{best[row.arm]:.2g}", "First lr": f"{row.first_lr:.2g}"}
        | {"Chosen": f"{row.lr:.2g}", "Over the best": f"{row.lr / best[row.arm]:.2f}", "Trials": str(row.trials)}
        for row in pd.read_csv(STARTS).sort_values("arm", kind="stable").itertuples()
    ]


def failures() -> list[dict[str, str]]:
    return [
        {"Model": row.family, "Cause": f"`{row.cause}`", "First remedy": f"`{row.remedy}`" if row.remedy else "none"}
        | {"Another seed": f"{row.loss:.3g}" if row.trains_again else "**fails**", "Healthy": f"{row.healthy_loss:.3g}"}
        for row in pd.read_csv(FAILURES).fillna({"remedy": ""}).query("not learned").itertuples()
    ]


MEASURED = {"starts": starts, "failures": failures}
SIMULATED = {"false_verdicts": false_verdicts, "power": power}


def with_current_tables(page: str, simulate: bool = True) -> str:
    """A table follows a comment that names it."""
    tables = MEASURED | (SIMULATED if simulate else {})

    def current(match: re.Match[str]) -> str:
        return f"{match[1]}{Table('', tables[match[2]]()).markdown()}\n" if match[2] in tables else match[0]

    return re.sub(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)+", current, page)


if __name__ == "__main__":
    for path in (DOCS / "diagnose.md", DOCS / "compare.md"):
        path.write_text(with_current_tables(path.read_text()))
