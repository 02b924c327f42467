"""Rewrites the table in docs/proxies.md from docs/proxies/trials.csv."""

import math
import re

from designs import DESIGNS, KINDS, TRIALS
from ladders import found, read_trials

from normzoo.reports.sweep_tables import Table

PAGE = TRIALS.parents[1] / "proxies.md"


def _factor(ours: float, real: float) -> str:
    doublings = round(math.log2(ours / real))
    text = "same" if doublings == 0 else f"{'×' if doublings > 0 else '÷'}{2 ** abs(doublings)}"
    return text if abs(doublings) <= 1 else f"**{text}**"


def table() -> str:
    rows = []
    for name in DESIGNS:
        ladders = [read_trials(name, kind) for kind in KINDS]
        real, proxy, plain = map(found, ladders)
        real_flops, proxy_flops, _ = (trials.flops_per_image.max() for trials in ladders)
        rows.append(
            {"Design": DESIGNS[name].title, "Best lr": f"{real.best:.2g}"}
            | {"Proxy's": _factor(proxy.best, real.best), "Plain": _factor(plain.best, real.best)}
            | {"Largest stable lr": f"{real.largest_stable:.2g}"}
            | {"Proxy's ": _factor(proxy.largest_stable, real.largest_stable)}
            | {"Plain ": _factor(plain.largest_stable, real.largest_stable)}
            | {"Proxy's FLOPs": f"{proxy_flops / real_flops:.1%}"}
        )
    hits = {key: sum(not row[key].startswith("**") for row in rows) for key in rows[0]}
    total = {key: f"{hits[key]} of {len(rows)}" * (key.strip() in ("Proxy's", "Plain")) for key in hits}
    return Table("", [*rows, total | {"Design": "Within 2×"}]).markdown(str.strip)


def with_current_table(page: str) -> str:
    return re.sub(r"(<!-- table -->\n\n)(?:\|.*\n)+", lambda match: f"{match[1]}{table()}\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
