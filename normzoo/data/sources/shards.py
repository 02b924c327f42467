"""What parquet files and tar shards share: finding the splits' files, and reading images by offset."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import cache_folder
from ...terminal import with_progress
from ..images import EncodedImages, Labelled, NoLabelsError, Source
from .columns import split_marks
from .listing import (
    WHOLE,
    Folder,
    missing_numbers,
    normal_name,
    refuse_dangling_link,
    some,
    split_word,
    training_name,
    without_prefix,
)

_PARTIAL = re.compile(r"(^|/)partial[-/][^/]+/")
_LAYOUT = 2  # of the files in the cache


@dataclass(frozen=True)
class Shard:
    path: Path
    pack: Path  # the file that holds the encoded images
    offsets: np.ndarray
    sizes: np.ndarray
    file_names: np.ndarray
    labels: np.ndarray  # integers or strings
    class_names: list[str] | None
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # of strings, which may mark splits
    outside: np.ndarray | None = None  # the path of each image that is a file of its own; else empty


class PackedImages(EncodedImages):
    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self.starts = np.cumsum([0, *(len(shard.labels) for shard in shards)])

    def _locate(self, row: int) -> tuple[Shard, int]:
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.shards[index], row - self.starts[index]

    def _file(self, row: int) -> Path | None:
        shard, row = self._locate(row)
        name = b"" if shard.outside is None else shard.outside[row]
        return shard.path.parent / os.fsdecode(name) if name else None

    def where(self, row: int) -> str:
        if file := self._file(row):
            return str(file)
        shard, row = self._locate(row)
        if shard.pack == shard.path:
            return f"{shard.file_names[row].decode(errors='replace')} in {shard.path}"
        return f"in row {row} of {shard.path}"

    def read_bytes(self, row: int) -> bytes:
        if file := self._file(row):
            return file.read_bytes()
        shard, row = self._locate(row)
        with shard.pack.open("rb") as pack:
            pack.seek(shard.offsets[row])
            return pack.read(shard.sizes[row])

    def encoded_size(self, row: int) -> int:
        if file := self._file(row):
            return file.stat().st_size if file.exists() else 0  # decoding names the file, or skips it
        shard, row = self._locate(row)
        return int(shard.sizes[row])


def cache_path(shard: Path, kind: str, suffix: str) -> Path:
    """Returns where to keep what was derived from this version of the file."""
    stat = shard.stat()
    key = hashlib.sha256(f"{shard.resolve()}|{stat.st_size}|{stat.st_mtime_ns}".encode()).hexdigest()[:32]
    return cache_folder() / kind / f"{key}.{_LAYOUT}{suffix}"


def _find_files(folder: Folder, suffixes: tuple[str, ...], prefix: str = "") -> list[str]:
    """A dangling link that is named like a shard or a split stands for its shards, and fails when they are read."""
    names = [prefix + path.name for path in folder.other_files if path.name.lower().endswith(suffixes)]
    for inner in folder.folders.values():
        name = prefix + inner.path.name
        if inner.path.exists():
            names += _find_files(inner, suffixes, f"{name}/")
        elif split_word(name) or name.lower().endswith(suffixes):
            names.append(name)
    return names


def _split_name(file: str) -> str:
    """Returns the file's name without its number or, if only a folder is named after a split, that folder's."""
    *folders, name = file.split("/")
    stem = re.sub(r"(\.snappy|\.zstd)?\.(parquet|tar|tar\.gz|tgz)$", "", name, flags=re.IGNORECASE)
    starts = (match.start() for match in re.finditer(r"[-_. ]?\d", stem))
    if counted := re.match(r"(.*?)[-_.]\d+-of-\d", stem):
        stem = counted[1]
    else:  # a number before the split's word is no shard's, as in imagenet1k-train-0
        stem = stem[: next((at for at in starts if split_word(stem[:at]) or not split_word(stem)), None)]
    return next((part for part in (stem, *folders[::-1]) if split_word(part)), "/".join([*folders, stem]).strip("/"))


def files_by_split(names: Collection[str], where: object) -> dict[str, list[str]]:
    """Groups relative paths by the split in their names. Refuses a training set that is several, or a part of one."""
    ordered, files = sorted(names, key=Path), dict[str, list[str]]()
    for name, split in zip(ordered, without_prefix(list(map(_split_name, ordered))), strict=True):
        files.setdefault(split, []).append(name)
    if len(files) == 1 and not any(map(split_word, files)):
        return {WHOLE: ordered}
    _check_is_one_whole_set(files.get("train", []), "training", where)
    return files


def _check_is_one_whole_set(names: list[str], kind: str, where: object) -> None:
    if len(folders := sorted({str(Path(name).parent) for name in names})) > 1:
        raise UserError(f"{where} has several {kind} sets; name the folder of one: {', '.join(folders)}.")
    if any(map(_PARTIAL.search, names)):
        raise UserError(
            f"{where} has only {folders[0]}: Hugging Face's conversion to parquet stops at 5 GB, so that is a part of "
            "the set. Download the original files, and read them with data.name=webdataset or folder."
        )


def load_shards(root: Path, config: DataConfig, suffixes: tuple[str, ...], read: Callable[[Path], Shard]) -> Source:
    """Finds the splits of the shards under `root`, or of `root` itself."""
    is_one_file = root.is_file()
    root, names = (root.parent, [root.name]) if is_one_file else (root, _find_files(Folder(root), suffixes))
    if not names:
        raise UserError(f"There are no {suffixes[0]} files in {root}.")
    files = {WHOLE: names} if is_one_file or config.train_split == WHOLE else files_by_split(names, root)

    @cache
    def read_shards(name: str) -> tuple[list[Shard], list[str]]:
        if name != WHOLE:
            _check_is_one_whole_set(files[name], name, root)
        gaps = [] if is_one_file else missing_numbers([Path(file).name for file in files[name]], names)
        if gaps and config.on_error != "skip":
            raise UserError(
                f"The files {some(files[name])} in {root} lack number {some(gaps)}. Restore what is missing, "
                "or set data.on_error=skip."
            )
        paths = [root / file for file in files[name]]
        for path in paths:
            refuse_dangling_link(path)
        shards = [read(path) for path in with_progress(paths, "Indexing", len(paths))]
        return shards, [f"file {number} of the split {name} in {root}" for number in gaps]

    first = training_name(files, config.train_split if config.train_split in files else None) or ""
    class_names = read_shards(first)[0][0].class_names if first else None

    def read_split(name: str, rows: np.ndarray | None = None) -> Labelled:
        return _labelled(*read_shards(name), class_names, rows)

    splits: dict[str, Callable[[], Labelled]] = {name: cache(partial(read_split, name)) for name in files}
    marks = _marks(read_shards(first)[0], config) if first else None
    if marks is None:
        return Source(root, splits)
    del splits[first]
    if both := set(marks) & set(splits):
        raise UserError(f"In {root}, {some(both)} is both a file and a part of {first}. See data.split_column.")
    splits |= {mark: cache(partial(read_split, first, marks == mark)) for mark in sorted(set(marks))}
    return Source(root, splits, is_typed=True, within=first)


def _marks(shards: list[Shard], config: DataConfig) -> np.ndarray | None:
    """Returns each row's split, if a column divides the shards."""
    columns = {
        name: np.concatenate([shard.columns.get(name, np.full(len(shard.labels), "")) for shard in shards])
        for name in dict.fromkeys(name for shard in shards for name in shard.columns)
    }
    marks = split_marks(columns, config.split_column, shards[0].path)[1]
    return marks if marks is not None and len(set(marks)) > 1 else None


def _labelled(shards: list[Shard], missing: list[str], names: list[str] | None, rows: np.ndarray | None) -> Labelled:
    """`names` are the training set's, for shards that have none of their own."""
    if not (filled := [shard.labels for shard in shards if len(shard.labels)]):
        raise NoLabelsError(f"{shards[0].path} holds no images.")
    labels = np.array([name for shard in shards for name in _class_of_each_row(shard, names)], dtype=object)
    rows = np.ones(len(labels), dtype=bool) if rows is None else rows
    declared = shards[0].class_names or names
    found = [normal_name(str(name)) for name in declared or np.unique(np.concatenate(filled)[rows]).tolist()]
    strangers = sorted(set(labels[rows]) - set(found))
    if declared and strangers and strangers != ["-1"]:
        raise UserError(f"{some(shard.path for shard in shards)} has the label {strangers[0]!r}, which has no name.")
    classes = found + strangers
    whole = Labelled.by_name(
        PackedImages(shards), np.where(rows, labels, classes[0]), classes, not declared or bool(strangers)
    )
    # In the order of class folders, so that both forms of one data set give the same batches.
    order = np.argsort(np.concatenate([shard.file_names for shard in shards]), kind="stable")
    return replace(whole, split=whole.split.take(order[rows[order]]), missing_files=missing)


def _class_of_each_row(shard: Shard, names: list[str] | None) -> list[str]:
    named = dict(enumerate(shard.class_names or names or []))
    return [normal_name(str(named.get(label, label))) for label in shard.labels.tolist()]


def distinct_names(names: list[str] | None) -> list[str] | None:
    """Tells repeated names apart: ImageNet has two classes called "crane"."""
    counts = Counter(names)
    return names and [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]
