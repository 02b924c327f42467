"""Rewrites the table in docs/proxies.md from docs/proxies/trials.csv."""

import math
import re
from typing import NamedTuple

import pandas as pd
from designs import DESIGNS, KINDS, TRIALS

from normzoo.reports.sweep_tables import Table
from normzoo.stability.outcome import is_unstable

PAGE = TRIALS.parents[1] / "proxies.md"


class Found(NamedTuple):
    best: float
    largest_stable: float
    flops: int


def found(trials: pd.DataFrame) -> Found:
    """Reads one model's ladder as a sweep's report would."""
    trials = trials.assign(has_failed=trials.status != "completed")
    cells = trials.groupby("lr").agg({"loss": "mean", "has_failed": "any", "beats_prior": "all"})
    learned_below = cells.beats_prior.cummax().shift(fill_value=False)
    is_stable = [
        not is_unstable(*cell) for cell in zip(cells.has_failed, cells.beats_prior, learned_below, strict=True)
    ]
    return Found(cells.loss[~cells.has_failed].idxmin(), cells.index[is_stable].max(), trials.flops_per_image.max())


def _factor(ours: float, real: float) -> str:
    doublings = round(math.log2(ours / real))
    text = "same" if doublings == 0 else f"{'×' if doublings > 0 else '÷'}{2 ** abs(doublings)}"
    return text if abs(doublings) <= 1 else f"**{text}**"


def table(trials: pd.DataFrame) -> str:
    rows = []
    for name, own in trials.groupby("design", sort=False):
        real, proxy, plain = (found(own[own.kind == kind]) for kind in KINDS)
        rows.append(
            {"Design": DESIGNS[name].title, "Best lr": f"{real.best:.2g}"}
            | {"Proxy's": _factor(proxy.best, real.best), "Plain": _factor(plain.best, real.best)}
            | {"Largest stable lr": f"{real.largest_stable:.2g}"}
            | {"Proxy's ": _factor(proxy.largest_stable, real.largest_stable)}
            | {"Plain ": _factor(plain.largest_stable, real.largest_stable)}
            | {"Proxy's FLOPs": f"{proxy.flops / real.flops:.1%}"}
        )
    hits = {key: sum(not row[key].startswith("**") for row in rows) for key in rows[0]}
    total = {key: f"{hits[key]} of {len(rows)}" * (key.strip() in ("Proxy's", "Plain")) for key in hits}
    return Table("", [*rows, total | {"Design": "Within 2×"}]).markdown(str.strip)


def with_current_table(page: str) -> str:
    return re.sub(r"(<!-- table -->\n\n)(?:\|.*\n)+", lambda match: f"{match[1]}{table(pd.read_csv(TRIALS))}\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
