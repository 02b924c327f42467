"""Where the measurements of docs/compare.md are kept."""

from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/compare.md"
GRID, STARTS, FAILURES = (PAGE.with_suffix("") / f"{name}.csv" for name in ("grid", "starts", "failures"))
