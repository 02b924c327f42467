"""Labels the images of a flat folder from the CSV file that lies in it or beside it."""

from collections import Counter
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from ...terminal import say
from .listing import entries, extension, image_files, loose_images, sorted_classes, split_word, subfolders
from .table_rows import ImageIndex, NoLabelsError, Row, Table, read_table

FilesByClass = dict[str, list[str]]


class LabelTables:
    """The tables of one data set. A row labels one image, so a training row is never used for validation."""

    def __init__(self, root: Path, places: list[Path], config: DataConfig) -> None:
        self.places, self.config = places, config
        self.given = root / Path(config.labels).expanduser() if config.labels else None
        self.is_used = False
        self._training: dict[Path, FilesByClass] = {}
        self._training_table: Path | None = None
        self._training_lines: set[int] = set()

    def read_training(self, folder: Path) -> FilesByClass:
        """Returns the folder's training images, or nothing if no table names any."""
        if folder not in self._training:
            self._training[folder] = self._read(folder, "train", [self.given] if self.given else self.near(folder))
        return self._training[folder]

    def read_validation(self, folder: Path, name: str) -> FilesByClass:
        """Returns the images of the split `name`, which may lie in the training folder."""
        split = split_word(name) or name
        own = [path for path in (self.given, self._training_table) if path]
        files = self._read(folder, split, own + self.near(folder))
        trained = {file for names in self._training.get(folder, {}).values() for file in names}
        if split != "train" and (both := [file for names in files.values() for file in names if file in trained]):
            raise UserError(f"{folder / both[0]} is listed for both training and {name}, like {len(both) - 1} others.")
        return files

    def near(self, folder: Path) -> list[Path]:
        """Returns the tables in and beside the folder, except Kaggle's sample submission, whose labels are made up."""
        return [
            Path(entry.path)
            for place in dict.fromkeys([folder, *self.places])
            for entry in entries(place)
            if extension(entry.name) in ("csv", "tsv") and "submission" not in entry.name.lower()
        ]

    def _read(self, folder: Path, split: str, paths: list[Path]) -> FilesByClass:
        own = (self.given, self._training_table)
        paths = [path for path in dict.fromkeys(paths) if path in own or split_word(path.stem) in (None, split)]
        shares_folder = split != "train" and bool(self._training.get(folder))
        if not paths:
            return {}
        images = ImageIndex(image_files(folder, "", Counter()))

        def closeness(path: Path) -> tuple[bool, bool, bool]:
            is_named = split in (split_word(path.stem), path.stem)
            return is_named, path in own if shares_folder else path.parent == folder, "label" in path.name.lower()

        for level in sorted(set(map(closeness, paths)), reverse=True):
            found = [read_table(path, images) for path in paths if closeness(path) == level]
            tables = [table for table in found if table]
            if shares_folder and not level[0]:
                tables = [table for table in tables if table.path in own]
            if len(tables) > 1:
                names = ", ".join(table.path.name for table in tables)
                raise UserError(f"Several tables name the images in {folder}: {names}. Choose one with data.labels.")
            if tables:
                rows = self._rows_of_split(tables[0], split, shares_folder)
                return self._label(tables[0].path, rows, folder, images, split)
        return {}

    def _rows_of_split(self, table: Table, split: str, shares_folder: bool) -> list[Row]:
        rows = table.rows(self.config.label_column)
        chosen = [row for row in rows if row.split == split or (row.split is None and not shares_folder)]
        if split == "train" and not chosen:
            raise UserError(f"{table.path} has no row of the training split; its first is of {rows[0].split!r}.")
        if split != "train" and table.path == self._training_table:
            return [row for row in chosen if row.line not in self._training_lines]
        return chosen

    def _label(self, table: Path, rows: list[Row], folder: Path, images: ImageIndex, split: str) -> FilesByClass:
        if rows and not any(row.label for row in rows):
            raise NoLabelsError(f"{table} gives the images in {folder} no labels.")
        row_of: dict[str, Row] = {}
        elsewhere = self._images_beside(folder) if any(not images.find(row.file) for row in rows) else ImageIndex([])
        for row in rows:
            where, found = f"{table}, line {row.line}", images.find(row.file)
            if not found and row.split is None and elsewhere.find(row.file):
                continue  # one table for the folders of several splits
            if not found and not (self.config.on_error == "skip" and row.file and row.label):
                raise UserError(
                    f"{where}: there is no image {row.file!r} in {folder}. Mend the line, or set data.on_error=skip."
                )
            if len(found) > 1:
                raise UserError(f"{where}: {row.file!r} could be {found[0]} or {found[1]}. Give its whole path.")
            if not row.label or "\n" in row.label:
                raise UserError(f"{where}: {row.file} has no label, or a quote is left open. Mend or remove the line.")
            first = row_of.setdefault(found[0] if found else row.file, row)
            if first.label != row.label:
                raise UserError(f"{where}: {row.file} is {row.label!r} here, but {first.label!r} in line {first.line}.")
        if not row_of:
            return {}
        self.is_used = True
        if split == "train":
            self._training_table, self._training_lines = table, {row.line for row in rows if images.find(row.file)}
        of_all = f" of the {len(images.files)}" if len(row_of) < len(images.files) else ""
        say(f"{table.name} labels {len(row_of)}{of_all} images in {folder} for the split {split}.")
        return _by_class(table, row_of, images)

    def _images_beside(self, folder: Path) -> ImageIndex:
        splits = [path for name, path in subfolders(self.places[0]).items() if split_word(name) and path != folder]
        return ImageIndex(name for path in splits if path.exists() for name in loose_images(path))


def _by_class(table: Path, row_of: dict[str, Row], images: ImageIndex) -> FilesByClass:
    """Groups the files in the order that class folders would give them, whatever the table's."""
    files: FilesByClass = {name: [] for name in sorted_classes(row.label for row in row_of.values())}
    spelling: dict[str, str] = {}
    for name in files:
        # Single letters are classes in both cases, as in EMNIST.
        if len(name) > 1 and (other := spelling.setdefault(name.casefold(), name)) != name:
            raise UserError(f"{table} has both {other!r} and {name!r} as labels. Spell them alike, or rename one.")
    for file in [*images.files, *sorted(row_of.keys() - set(images.files))]:
        if file in row_of:
            files[row_of[file].label].append(file)
    return files
