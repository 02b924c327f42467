"""Reads a CSV file of labels: its delimiter, its header, and the image, class and split of each row."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ...files import read_text
from ..images import NoLabelsError
from .columns import column_key, split_marks
from .listing import is_image_name, normal_name

ABSENT, AMBIGUOUS = -1, -2
_MAX_BYTES = 1 << 30
_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
# Of several label columns, the first here is taken.
_LABEL_COLUMNS = (
    *("label", "labels", "finelabel", "class", "classname", "classid", "labelname"),
    *("category", "target", "predictionstring"),
)
_FILE_COLUMNS = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "id")


class ImageIndex:
    """Finds a folder's images by their paths or names, with or without the extension."""

    def __init__(self, files: list[str]) -> None:
        self.files = files
        self._places = cache(partial(_places, files))

    def find(self, texts: Sequence[str] | np.ndarray) -> np.ndarray:
        """Returns each one's place among the files. Leading folders, as from another machine, are dropped."""
        found, waiting = np.full(len(texts), ABSENT), np.arange(len(texts))
        paths, by_name = np.array([text.replace("\\", "/") for text in texts], dtype=object), True
        while len(waiting):
            for form in ((False, False), (False, True), (True, False), (True, True))[: 4 if by_name else 2]:
                if len(waiting):
                    places = self._places(*form)
                    found[waiting] = np.fromiter(map(places.get, paths[waiting], repeat(ABSENT)), int, len(waiting))
                    waiting = waiting[found[waiting] == ABSENT]
            paths[waiting], by_name = [path.partition("/")[2] for path in paths[waiting]], False
            waiting = waiting[paths[waiting] != ""]
        return found


def _places(files: list[str], by_name: bool, by_stem: bool) -> dict[str, int]:
    if by_name and "/" not in "".join(files):
        return {}
    keys = [file.rpartition("/")[2] for file in files] if by_name else files
    keys = list(map(normal_name, [key.rpartition(".")[0] for key in keys] if by_stem else keys))
    places = dict(zip(keys, range(len(keys)), strict=True))
    if len(places) < len(keys):
        places |= {key: AMBIGUOUS for place, key in enumerate(keys) if places[key] != place}
    return places


def map_distinct(function: Callable[[str], Any], cells: Sequence[str] | np.ndarray) -> np.ndarray:
    """Maps a column of few distinct values, with one call for each."""
    return np.fromiter(map({cell: function(cell) for cell in set(cells)}.get, cells), object, len(cells))


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # empty if there is none
    cells: np.ndarray  # of strings, a row for each image
    lines: np.ndarray
    file_column: int

    @property
    def files(self) -> np.ndarray:
        return self.cells[:, self.file_column]

    def labels_and_splits(self, label_column: str | None, split_column: str | bool | None) -> tuple[Any, Any]:
        """Returns a column of each, or None for one that the table lacks."""
        names = self.header or [str(index + 1) for index in range(self.cells.shape[1])]
        keys, others = list(map(column_key, names)), [at for at in range(len(names)) if at != self.file_column]
        wanted = [column_key(label_column)] if label_column else _LABEL_COLUMNS
        named = next((found for key in wanted if (found := [at for at in others if keys[at] == key])), [])
        if len(named) > 1:
            raise UserError(f"{self.path} has several columns called {names[named[0]]}. Rename all but one.")
        others = [at for at in others if at not in named and keys[at] and any(self.cells[:, at])]
        marked, marks = split_marks({names[at]: self.cells[:, at] for at in others}, split_column, self.path)
        others = [at for at in others if names[at] != marked]
        if not (named or others or label_column):
            return None, marks
        if (
            not (named or label_column)
            and len(others) == 1
            and 2 * len(set(self.cells[:, others[0]])) <= len(self.lines)
        ):
            named = others  # captions and measurements hardly repeat
        if not named:
            columns = f"Its columns are {', '.join(self.header)}" if self.header else "It needs a header line"
            lack = f"a column called {label_column!r}" if label_column else "a column that is clearly the label"
            raise NoLabelsError(
                f"{self.path} lacks {lack}. {columns}; name the right one with data.label_column, "
                "or set data.labels=false if the folders are the classes."
            )
        return _clean_labels(self.cells[:, named[0]], keys[named[0]]), marks


def _clean_labels(cells: np.ndarray, key: str) -> np.ndarray:
    are_whole = all(re.fullmatch(r"(-?\d+([.,]0+)?)?", cell) for cell in set(cells))

    def clean(label: str) -> str:
        if key == "predictionstring":  # Kaggle's ImageNet: the class, then its boxes
            return label.partition(" ")[0]
        # pandas writes 3 as 3.0 beside a gap; a space may be a no-break one.
        return re.sub(r"[.,]0+", "", label) if are_whole else re.sub(r"[^\S\n]+", " ", label)

    return map_distinct(clean, cells)


def read_table(path: Path, images: ImageIndex) -> Table | None:
    """Returns the table, or None if none of its columns names any of the images."""
    cells, lines = _read_cells(path)
    rows = np.union1d(np.arange(len(cells))[:_SAMPLE_ROWS], np.arange(0, len(cells), len(cells) // 5000 + 1))
    sample = cells[rows]
    is_named = np.zeros(sample.shape, dtype=bool)
    for tried in (np.vectorize(is_image_name, otypes=[bool])(sample), ~is_named):  # the first needs less of the index
        is_named[tried] = images.find(sample[tried]) != ABSENT
        if is_named.any():
            break
    else:
        return None
    start, header = 0, []
    known = {*_LABEL_COLUMNS, *_FILE_COLUMNS}
    above = [list(row) for row in sample[: min(is_named.any(axis=1).argmax(), _SAMPLE_ROWS)]]
    if titles := [at for at, row in enumerate(above) if not any(map(is_image_name, row))]:
        # What stands above the header is a title.
        start = max(titles, key=lambda at: (len(known & set(map(column_key, above[at]))), sum(map(bool, above[at]))))
        header, start = above[start], start + 1
    is_data = np.arange(len(cells)) >= start
    if header:
        is_data &= (cells != np.array(header, dtype=object)).any(axis=1)  # tables joined end to end repeat it
    is_one_cell = sum(map(bool, header)) < 2 and bool(cells[is_data, 1:].any()) if header else True
    first = list(cells[is_data][0] if is_one_cell else header)
    width = max(at + 1 for at, cell in enumerate(first) if cell)
    if (too_wide := is_data & (cells[:, width:] != "").any(axis=1)).any():
        raise UserError(f"{path}, line {lines[too_wide][0]}: it has more than {width} cells. Is one unquoted?")
    header = [] if is_one_cell else header[:width]

    def fitness(at: int) -> tuple[bool, bool, int]:
        """Ranks a column as the images' names. Row numbers and labels also match images called 1.png and 2.png."""
        named = set(sample[is_named[:, at], at])
        is_called_so = bool(named and header) and column_key(header[at]) in _FILE_COLUMNS
        return any(map(is_image_name, named)), is_called_so, len(named)

    return Table(path, header, cells[is_data, :width], lines[is_data], max(range(width), key=fitness))


def _read_cells(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells and each row's line number, without comments and empty lines."""
    import pandas as pd  # slow to import

    text = normal_name(read_text(path, _MAX_BYTES).rstrip("\x1a"))
    head = re.sub(r'"[^"\n]*"', "", text[: 1 << 16]).splitlines()
    delimiter = max(_DELIMITERS, key=lambda each: sum(each in line for line in head))
    width = max((line.count(delimiter) for line in head), default=0) + 1
    options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        frame = pd.read_csv(io.StringIO(text, None), sep=delimiter, names=range(width), index_col=False, **options)
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {str(error).strip()}.") from None
    cells = np.array([list(map(str.strip, frame[at].tolist())) for at in frame], dtype=object).T
    is_kept = (cells != "").any(axis=1) & ~np.array([cell.startswith("# ") for cell in cells[:, 0]], dtype=bool)
    return cells[is_kept], np.flatnonzero(is_kept) + 1
