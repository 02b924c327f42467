"""Redraws the docs' figures and tables from docs/measured, and their config keys from the schema.

python scripts/redraw.py [RUNS]

With RUNS, the folder of the atlas's studies, it first takes their CSV files from there.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import atlas
import pandas as pd
from config_reference import reference
from measured import DOCS, MEASURED, markdown, read
from proxy_designs import DESIGNS, KINDS
from proxy_grids import found, read_trials
from simulate import Case, shares_found, simulate_many

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
COMPARISONS = 1000
CASES = {
    "Equal arms": Case(),
    "Equal, with noises from half to twice that": Case((1, 0.5, 0.7, 1.4, 2)),
    "Equal, with a baseline three times as noisy": Case((3, 1, 1, 1, 1)),
    "Equal, starting 100× too high": Case(start=100),
    "Equal, with twenty seeds": Case(seeds=20),
    "Equal, in a sweep with three seeds": Case(seeds=3, is_sweep=True),
    "One gains 0.05 after the quarter": Case(shift=-0.05),
    "One gains 0.1": Case(shift=-0.1),
}


def simulated() -> str:
    shares = {title: shares_found(simulate_many(COMPARISONS, case), case) for title, case in CASES.items()}
    return markdown({"Case": title, "A verdict": f"{v:.1%}", "A trend": f"{t:.1%}"} for title, (v, t) in shares.items())


def failures() -> str:
    failed = read("failures").query("not learned")
    counts = {"Runs that failed": len(failed), "A remedy was found": failed.remedy.count()}
    return markdown([counts | {"It trained on another seed": failed.trains_again.sum()}])


def proxies() -> str:
    real, *narrow = (pd.DataFrame([found(read_trials(name, kind)) for name in DESIGNS]) for kind in KINDS)
    hits = [((each / real).le(2) & (real / each).le(2)).sum().map(f"{{}} of {len(real)}".format) for each in narrow]
    titles = {"best": "Best learning rate", "largest_stable": "Largest stable learning rate"}
    return markdown(
        {"Within 2× of the real model's": title, "Proxy": hits[0][key], "Plain narrow model": hits[1][key]}
        for key, title in titles.items()
    )


def speed() -> str:
    ratios = read("speed").set_index("row").ratio.map("{:.2f}".format)
    columns = {"Trainer, large": "trainer/{}", "Step, small": "step/{}/small", "Step, large": "step/{}/large"}
    return markdown(
        {"Family": family} | {title: ratios.get(row.format(family.lower())) for title, row in columns.items()}
        for family in ("ViT", "CaiT", "ConvNeXt", "DiT")
    )


def methods() -> str:
    rows = read("speed").set_index("row").filter(like="method/", axis=0)
    ratios = rows.ratio.map("{:.2f}".format)
    return markdown(
        {"Preset": f"`{name.split('/')[1]}`", "Time in bf16": ratios[name]}
        | {"In fp32": ratios.get(name.replace("bf16", "fp32")) if name.endswith("bf16") else None}
        | {"Activations kept": note.split()[1].rstrip("×")}
        for name, note in rows.note.items()
        if note.startswith("bf16")
    )


BLOCKS: dict[str, Callable[[], str]] = {each.__name__: each for each in (simulated, failures, proxies, speed, methods)}
BLOCKS |= atlas.BLOCKS


def redrawn(page: str) -> str:
    """A table or a block of text follows the comment that names it, and ends at an empty line."""
    return re.sub(r"(<!-- (\w+) -->\n\n)(?:.+\n)+", lambda match: f"{match[1]}{BLOCKS[match[2]]()}\n", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="?", type=Path)
    if runs := parser.parse_args().runs:
        atlas.collect(runs)
    for name, draw in atlas.FIGURES.items():
        draw().savefig(MEASURED / f"{name}.png", metadata={"Software": None})
    (DOCS / "config.md").write_text(reference(), encoding="utf-8")
    for path in PAGES:
        path.write_text(redrawn(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
