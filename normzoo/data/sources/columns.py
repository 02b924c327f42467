"""Finds the column that marks each row's split, in a table or in shards."""

import re
from collections.abc import Mapping

import numpy as np

from ...errors import UserError
from .listing import some, split_word

_SPLIT_COLUMNS = ("split", "partition", "isvalid")
_SPLIT_COLUMNS_IF_FILLED_SO = ("set", "subset", "dataset", "usage")
_SUSPECT = re.compile(r"split|fold(?!er)|partition|h[oe]ldout")
_SUSPECT_VALUES = re.compile(r"tr|trn|tst|h[oe]ld.?out", re.IGNORECASE)
_FLAG = re.compile(r"(?:is|in)?(train|val|test)(?:ing|id|idation)?(?:set|data|image|img)?")
MOST_SPLITS = 20
_YES = ("true", "t", "yes", "y", "x", "1", "1.0", "1,0")
_NO = ("false", "f", "no", "n", "0", "0.0", "0,0")


def column_key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def split_marks(
    columns: Mapping[str, np.ndarray], choice: str | bool | None, where: object
) -> tuple[str | None, np.ndarray | None]:
    """Returns the name of that column and each row's split. `choice` is `data.split_column`; cells are strings."""
    if choice is False:
        return None, None
    if isinstance(choice, str):
        found = [name for name in columns if column_key(name) == column_key(choice)]
        if not found:
            raise UserError(f"data.split_column: {where} has no column {choice!r} beside its images and labels.")
    else:
        found = [name for name, cells in columns.items() if _may_mark_splits(name, set(cells))]
        if not found:
            return None, None
        if len(found) > 1 or column_key(found[0]) not in (*_SPLIT_COLUMNS, *_SPLIT_COLUMNS_IF_FILLED_SO):
            raise UserError(
                f"In {where}, the column {' or '.join(found)} may mark splits ({some(sorted(set(columns[found[0]])))})."
                f" Set data.split_column={found[0]} if it does, or data.split_column=false if no column does."
            )
    cells = columns[found[0]]
    names = {cell: cell.lower() for cell in set(cells)}
    flag = _FLAG.fullmatch(column_key(found[0]))
    word = flag and flag[1]
    if word and set(names.values()) & {*_YES, *_NO}:  # as `is_test`
        no = _NO if set(names.values()) & set(_NO) else ("",)
        meaning = dict.fromkeys(_YES, word) | dict.fromkeys(no, "test" if word == "train" else "train")
        names = {cell: meaning.get(name, name) for cell, name in names.items()}
    return found[0], np.fromiter(map(names.get, cells), object, len(cells))


def _may_mark_splits(name: str, values: set[str]) -> bool:
    if (key := column_key(name)) in _SPLIT_COLUMNS:
        return True
    is_named_so = bool(split_word(name) or _SUSPECT.search(key) or _FLAG.fullmatch(key))
    hints = (split_word(value) or _SUSPECT_VALUES.fullmatch(value) for value in values)
    return 1 < len(values) <= MOST_SPLITS and (is_named_so or any(hints))
