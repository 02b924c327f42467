"""Rows as pandas tables, and as CSV."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

Row = dict[str, Any]


def frame(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Returns a table in which a missing number is NaN, in a column without any other value too."""
    table = pd.DataFrame(list(rows))
    return table.astype(dict.fromkeys(table.columns[table.isna().all()], float))


def to_csv(rows: Sequence[Row]) -> str:
    def inert(value: Any) -> Any:
        """Quotes text that starts like a formula, which a spreadsheet would run."""
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    # As objects, so that a count beside a missing one stays a whole number.
    table = pd.DataFrame([{inert(key): inert(value) for key, value in row.items()} for row in rows], dtype=object)
    return table.to_csv(index=False, lineterminator="\n") if rows else ""
