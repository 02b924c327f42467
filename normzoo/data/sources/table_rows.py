"""Reads a CSV file of labels: its delimiter, its header, and the image, class and split of each row."""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from ...files import read_text
from .listing import is_image_name, normal_name, split_word

_MAX_BYTES = 1 << 30
_DELIMITERS = "\t;,|"
# Headers are compared in lower case and without punctuation. Of several label columns, the first here is taken.
_LABEL_COLUMNS = (
    *("label", "labels", "finelabel", "class", "classname", "classid", "labelname"),
    *("category", "target", "predictionstring"),
)
_FILE_COLUMNS = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "id")
_SPLIT_COLUMNS = ("split", "partition", "isvalid")
_POSSIBLE_SPLIT_COLUMNS = ("set", "subset", "dataset", "usage")  # if they hold a split's name
_UNLABELLED = ("", "-1", "-1.0", "nan", "NaN", "NA", "N/A", "#N/A", "NULL", "null")


class NoLabelsError(UserError):
    pass


class Row(NamedTuple):
    line: int
    file: str
    label: str  # empty if it has none
    split: str | None


class ImageIndex:
    """Finds a folder's image by its path or name, with or without the extension."""

    def __init__(self, files: Iterable[str]) -> None:
        self.files = list(files)
        self._by_path: dict[str, list[str]] = {}
        self._by_name: dict[str, list[str]] = {}
        for file in self.files:
            path = normal_name(file)
            for key in (path, path.rpartition(".")[0]):
                self._by_path.setdefault(key, []).append(file)
                if "/" in key:
                    self._by_name.setdefault(key.rpartition("/")[2], []).append(file)

    def find(self, text: str) -> list[str]:
        """Returns the files that the text may mean. Leading folders, as from another machine, are dropped."""
        path = text.replace("\\", "/")
        if "/" not in path:
            return self._by_path.get(path) or self._by_name.get(path, [])
        while path and path not in self._by_path:
            path = path.partition("/")[2]
        return self._by_path.get(path, [])


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # empty if there is none
    lines: list[tuple[int, list[str]]]
    file_column: int

    def rows(self, label_column: str | None) -> list[Row]:
        keys = [_key(name) for name in self.header]
        split_at = self._split_column()
        label_at = self._label_column(label_column, split_at)
        width = len(self.header) or len(self.lines[0][1])
        table_split = split_word(self.path.stem)
        rows = []
        for line, cells in self.lines:
            if len(cells) > width:
                raise UserError(f"{self.path}, line {line}: it has {len(cells)} cells, not {width}. Is one unquoted?")
            cells = cells + [""] * (width - len(cells))
            file, label = cells[self.file_column], re.sub(r"[^\S\n]+", " ", cells[label_at])  # no-break spaces too
            if keys and keys[label_at] == "predictionstring":  # Kaggle's ImageNet: the class, then its boxes
                label = label.partition(" ")[0]
            if split_at is None or split_at == label_at:
                split = table_split or _split_of_path(file)
            elif keys[split_at] == "isvalid":
                split = "val" if cells[split_at].lower() in ("true", "1", "yes") else "train"
            else:
                split = split_word(cells[split_at]) or cells[split_at]
            rows.append(Row(line, file, "" if label in _UNLABELLED else label, split))
        if all(re.fullmatch(r"(\d+([.,]0+)?)?", row.label) for row in rows):  # pandas writes 3 as 3.0 beside a gap
            rows = [row._replace(label=re.sub(r"[.,]0+", "", row.label)) for row in rows]
        return rows

    def _split_column(self) -> int | None:
        for index, key in enumerate(map(_key, self.header)):
            values = (cells[index] for _, cells in self.lines if index < len(cells))
            if key in _SPLIT_COLUMNS or (key in _POSSIBLE_SPLIT_COLUMNS and any(map(split_word, values))):
                return index
        return None

    def _label_column(self, name: str | None, split_at: int | None) -> int:
        keys = [_key(cell) for cell in self.header]
        for key in [_key(name)] if name else _LABEL_COLUMNS:
            if keys.count(key) > 1:
                raise UserError(f"{self.path} has several columns called {key}. Rename all but one.")
            if key in keys and keys.index(key) != self.file_column:
                return keys.index(key)
        columns = [index for index, key in enumerate(keys) if key] if keys else range(len(self.lines[0][1]))
        others = [index for index in columns if index not in (self.file_column, split_at)]
        if len(others) == 1 and not name:
            values = {tuple(cells[others[0] : others[0] + 1]) for _, cells in self.lines}
            if 2 * len(values) <= len(self.lines):  # captions and measurements hardly repeat
                return others[0]
        found = f"Its columns are {', '.join(self.header)}" if self.header else "It needs a header line"
        wanted = f"a column called {name!r}" if name else "a column that is clearly the label"
        raise NoLabelsError(f"{self.path} lacks {wanted}. {found}; name the right one with data.label_column.")


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _split_of_path(file: str) -> str | None:
    folders = re.split(r"[/\\]", file)[:-1]
    return split_word(folders[-1], first_word_only=True) if folders else None


def read_table(path: Path, images: ImageIndex) -> Table | None:
    """Returns the table, or None if none of its columns names any of the images."""
    lines = _read_cells(path)
    width = max((len(cells) for _, cells in lines), default=0)
    named = [
        {cells[index] for _, cells in lines if index < len(cells) and images.find(cells[index])}
        for index in range(width)
    ]
    if not any(named):
        return None
    start, header = 0, []
    known = {*_LABEL_COLUMNS, *_FILE_COLUMNS}
    above = list(itertools.takewhile(lambda line: not any(map(images.find, line[1])), lines))
    headers = [i for i, (_, cells) in enumerate(above) if len(cells) > 1 and not any(map(is_image_name, cells))]
    if headers:  # what stands above the header is a title
        start = max(headers, key=lambda index: len(known & set(map(_key, above[index][1])))) + 1
        header = above[start - 1][1]
    while start < len(above) and len(above[start][1]) == 1 and not header and not is_image_name(above[start][1][0]):
        start += 1

    def fitness(index: int) -> tuple[bool, bool, int]:
        """Ranks a column as the images' names.

        Row numbers and labels also match images called 1.png, 2.png and so on.
        """
        is_called_so = index < len(header) and _key(header[index]) in _FILE_COLUMNS
        return any(map(is_image_name, named[index])), is_called_so, len(named[index])

    file_column = max((index for index in range(width) if named[index]), key=fitness)
    return Table(path, header, [line for line in lines[start:] if line[1] != header], file_column)


def _read_cells(path: Path) -> list[tuple[int, list[str]]]:
    """Returns each line's number and cells, without comments, empty lines and empty last cells."""
    text = read_text(path, _MAX_BYTES).rstrip("\x1a")

    def lines_split_by(delimiter: str) -> int:
        return sum(delimiter in line for line in re.sub(r'"[^"\n]*"', "", text[: 1 << 16]).splitlines())

    reader = csv.reader(io.StringIO(text, None), delimiter=max(_DELIMITERS, key=lines_split_by), skipinitialspace=True)
    lines = []
    try:
        for raw in reader:
            cells = [normal_name(cell.strip()) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("# "):
                lines.append((reader.line_num, cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
    return lines
