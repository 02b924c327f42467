"""Labels images from the CSV file that lies in their folder or beside it."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError
from ...terminal import say
from ..images import FileImages, Labelled, NoLabelsError
from .listing import WHOLE, Folder, extension, role, some, split_word, without_prefix
from .table_rows import ABSENT, AMBIGUOUS, ImageIndex, Table, map_distinct, read_table

Splits = dict[str, Callable[[], Labelled]]


class LabelTables:
    """The tables of one data set, and the folders of its splits."""

    def __init__(self, places: list[Folder], given: Path | None, config: DataConfig) -> None:
        self.places, self.given, self.config = places, given, config
        self.folders: dict[str, Folder] = {}
        self.is_used = False  # once a table without a split's name labels one folder, it labels no other
        self.index = cache(lambda folder: ImageIndex(folder.all_images()))

    def near(self, folder: Folder) -> dict[Path, str | None]:
        """Returns the tables in and beside the folder, each with the split in its name.

        Kaggle's sample submission is not among them: its labels are made up.
        """
        if self.config.labels is False:
            return {}
        files = [path for place in (folder, *self.places) for path in place.other_files]
        paths = [path for path in files if extension(path.name) in ("csv", "tsv")]
        if given := self.given:
            paths += [given, *(path for path in Folder(given.parent).peek().other_files if path.suffix == given.suffix)]
        paths = [path for path in dict.fromkeys(paths) if "submission" not in path.name.lower() or path == self.given]
        names = without_prefix([re.sub(r"[-_. ]?(labels?|solution|list)\b", "", path.stem) for path in paths])
        return {path: name if split_word(name) else None for path, name in zip(paths, names, strict=True)}

    def read_training(self, folder: Folder, name: str) -> tuple[Path, Splits] | None:
        """Returns the table of the folder's images and the splits that it holds, if there is one."""
        near = self.near(folder)
        named = [path for path, split in near.items() if role(split or "") == "train"]
        named = [path for path in named if near[path] == "train"] or named
        unnamed = [path for path, split in near.items() if not split]
        table = self._first([[self.given]] if self.given else [named, unnamed], folder)
        if table is None and self.given:
            raise UserError(f"data.labels: {self.given} names none of the images in {folder.path}.")
        if table is None:
            return None
        return table.path, self._divide(table, folder, "train" if name == WHOLE and table.path in named else name)

    def named_after_splits(self, folder: Folder) -> Splits:
        """Returns the splits, such as that of `val.csv`, that have a table but no folder of their own."""
        names = {name for path, name in self.near(folder).items() if name and path != self.given}
        return {
            n: cache(partial(self.read, folder, n)) for n in sorted(names) if role(n) != "train" and not self._folder(n)
        }

    def read(self, folder: Folder, name: str) -> Labelled:
        """Reads a split from the table that is named after it or, if it has its own folder, that is its alone."""
        near, is_own = self.near(folder), self.folders.get(name) is folder
        ranks = [[path for path, split in near.items() if name in (split, path.stem)]]
        if is_own:
            ranks.append([path for path, split in near.items() if split and self._folder(split) == name])
            ranks.append([path for path, split in near.items() if not split and path.parent == folder.path])
            ranks.append([path for path, split in near.items() if not (split or self.is_used)])
        table = self._first(ranks, folder)
        if table is None and not is_own:
            raise NoLabelsError(f"{some(ranks[0])} names none of the images in {folder.path}. Or set data.holdout.")
        if table is None:
            raise NoLabelsError(
                f"{folder.path / folder.images[0]} is in no class folder, like {len(folder.images) - 1} other images "
                "there. Each belongs in a folder named after its class, or needs a row in a CSV file of labels in or "
                "beside its folder. If the folders in data.root are the classes, set data.train_split=. to say so."
            )
        splits = self._divide(table, folder, name)
        if name not in splits:
            raise UserError(
                f"{table.path} has no row of the split {name}, only of {some(splits)}. See data.split_column."
            )
        return splits[name]()

    def _first(self, ranks: list[list[Path]], folder: Folder) -> Table | None:
        """Returns the table of the first rank in which one names the folder's images."""
        for paths in ranks:
            tables = [table for path in paths if (table := read_table(path, self.index(folder)))]
            if len(tables) > 1:
                names = some(table.path.name for table in tables)
                raise UserError(f"Several tables name the images in {folder.path}: {names}. Choose with data.labels.")
            if tables:
                return tables[0]
        return None

    def _folder(self, split: str) -> str | None:
        """Returns the name of the folder that holds a table's split: `val` and `val_images` do for `validation`."""
        same = [name for name in self.folders if name.lower() == split.lower()]
        alike = [name for name in self.folders if role(split) and role(name) == role(split)]
        return next(iter(same or (alike if len(alike) == 1 else [])), None)

    def _divide(self, table: Table, folder: Folder, name: str) -> Splits:
        """Returns the table's splits: by a column, else by the folders of its images, else the one called `name`."""
        choice = self.config.split_column
        if self.is_used and isinstance(choice, str) and choice not in table.header:
            choice = None  # `test.csv` need not have the column that divides `train.csv`
        self.is_used = True
        labels, marks = table.labels_and_splits(self.config.label_column, choice)
        found = self.index(folder).find(table.files)
        if marks is None:
            marks = np.full(len(found), name, dtype=object)
            if choice is None:
                marks = self._marks_in_paths(table, labels, found, folder, marks)
            for other, place in self.folders.items():  # one table for the folders of several splits
                if place is not folder and len(lost := np.flatnonzero((found == ABSENT) & (marks == name))):
                    marks[lost[self.index(place.peek()).find(table.files[lost]) != ABSENT]] = other
        splits: Splits = {}
        for mark in (distinct := sorted(set(marks))):
            rows, own = np.flatnonzero(marks == mark), self._folder(mark)
            place = self.folders[own] if own and role(mark) != "train" and mark != name else folder
            known = found[rows] if place is folder else None
            split = own if own and own not in (*distinct, *splits) and role(own) == role(mark) else mark
            splits[split] = cache(partial(self._label, table, rows, labels, place, known, split))
        return splits

    def _marks_in_paths(
        self, table: Table, labels: np.ndarray | None, found: np.ndarray, folder: Folder, marks: np.ndarray
    ) -> np.ndarray:
        """Returns the splits that the images' folders name, if they differ. A class may be called train."""
        files = self.index(folder).files
        if not (folder.folders or re.search(r"[/\\]", "".join(table.files))):
            return marks
        written = [text.replace("\\", "/").rpartition("/")[0] for text in table.files]
        paths = [
            path or (files[at].rpartition("/")[0] if at >= 0 else "") for path, at in zip(written, found, strict=True)
        ]
        classes = {name.rpartition("/")[2] for name in set(paths)} if labels is None else set(labels)
        in_paths = map_distinct(
            lambda path: next((part for part in path.split("/")[::-1] if split_word(part) and part not in classes), ""),
            paths,
        )
        return np.where(in_paths == "", marks, in_paths) if len(set(in_paths)) > 1 else marks

    def _label(
        self,
        table: Table,
        rows: np.ndarray,
        labels: np.ndarray | None,
        folder: Folder,
        found: np.ndarray | None,
        split: str,
    ) -> Labelled:
        index, texts = self.index(folder), table.files[rows]
        found = index.find(texts) if found is None else found.copy()
        if labels is not None:
            labels = labels[rows]
        elif folder.folders:  # a list of the images in class folders
            labels = np.array([index.files[at].rpartition("/")[0].partition("/")[0] for at in found], dtype=object)
        if labels is None or not any(labels):
            raise NoLabelsError(f"{table.path} gives the images in {folder.path} no labels. See data.labels.")

        def refuse(is_faulty: np.ndarray, fault: str) -> None:
            if is_faulty.any():
                at = is_faulty.argmax()
                raise UserError(f"{table.path}, line {table.lines[rows[at]]}: {texts[at]!r} {fault}.")

        is_absent = found == ABSENT
        may_skip = self.config.on_error == "skip"
        fault = f"is no image in {folder.path}. Mend the line, or set data.on_error=skip"
        refuse(is_absent & (texts == "") if may_skip else is_absent, fault)
        refuse(found == AMBIGUOUS, "could be several images. Give its whole path")
        is_unlabelled = map_distinct(lambda label: not label or "\n" in label, labels).astype(bool)
        refuse(is_unlabelled, "has no label, or a quote is left open. Mend or remove the line")
        absent, places = np.unique(texts[is_absent], return_inverse=True)  # decoding skips and lists them
        found[is_absent] = len(index.files) + places
        files, first, same = np.unique(found, return_index=True, return_inverse=True)
        refuse(labels != labels[first][same], "has another label in an earlier line")
        of_all = f" of the {len(index.files):,}" if len(files) < len(index.files) else ""
        use = "" if split == WHOLE else f" for the split {split}"
        say(f"{table.path.name} labels {len(files):,}{of_all} images in {folder.path}{use}.")
        classes = sorted(set(labels))
        if all(name.isdecimal() for name in classes):
            classes.sort(key=int)
        names = np.array(index.files + list(absent), dtype=object)[files]
        return Labelled.by_name(FileImages(folder.path, names.tolist()), labels[first], classes, is_typed=True)
