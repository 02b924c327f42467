"""The docs' measurements: CSV files, and their tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from normzoo.reports.sweep_tables import Table

DOCS = Path(__file__).parents[1] / "docs"
MEASURED = DOCS / "measured"


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(MEASURED / f"{name}.csv", float_precision="round_trip")


def markdown(rows: Iterable[dict[str, Any]]) -> str:
    cells = [{title: "" if pd.isna(value) else str(value) for title, value in row.items()} for row in rows]
    return Table("", cells).markdown()
