"""What parquet files and tar shards share: finding the splits' files, and reading images by offset."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import cache_folder
from ...terminal import say, with_progress
from ..images import EncodedImages, Source, Split
from .listing import VAL_NAMES, entries, is_folder, normal_name, refuse_dangling_link, split_word

_SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
_PARTIAL = re.compile(r"(^|/)partial[-/][^/]+/")
_SHARD_COUNT = re.compile(r"\d-of-(\d+)")


@dataclass(frozen=True)
class Shard:
    path: Path
    pack: Path  # the file that holds the encoded images
    offsets: np.ndarray
    sizes: np.ndarray
    file_names: np.ndarray
    labels: np.ndarray  # integers or strings
    class_names: list[str] | None


class PackedImages(EncodedImages):
    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self.starts = np.cumsum([0, *(len(shard.labels) for shard in shards)])

    def _locate(self, row: int) -> tuple[Shard, int]:
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.shards[index], row - self.starts[index]

    def where(self, row: int) -> str:
        shard, row = self._locate(row)
        if shard.pack == shard.path:
            return f"{shard.file_names[row].decode(errors='replace')} in {shard.path}"
        return f"in row {row} of {shard.path}"

    def read_bytes(self, row: int) -> bytes:
        shard, row = self._locate(row)
        with shard.pack.open("rb") as pack:
            pack.seek(shard.offsets[row])
            return pack.read(shard.sizes[row])

    def encoded_size(self, row: int) -> int:
        shard, row = self._locate(row)
        return int(shard.sizes[row])


def cache_path(shard: Path, kind: str, suffix: str) -> Path:
    """Returns where to keep what was derived from this version of the file."""
    stat = shard.stat()
    key = hashlib.sha256(f"{shard.resolve()}|{stat.st_size}|{stat.st_mtime_ns}".encode()).hexdigest()[:32]
    return cache_folder() / kind / f"{key}{suffix}"


def _find_files(folder: Path, suffixes: tuple[str, ...], prefix: str = "") -> list[str]:
    """Follows links. A dangling one that is named like a split stands for its shards, and fails when they are read."""
    names = []
    for entry in entries(folder):
        path = Path(entry.path)
        if entry.name.lower().endswith(suffixes) and not entry.is_dir():
            names.append(prefix + entry.name)
        elif entry.is_dir():
            names += _find_files(path, suffixes, f"{prefix}{entry.name}/")
        elif is_folder(entry) and split_word(prefix + entry.name):
            names.append(prefix + entry.name)
    return names


def files_by_split(names: Collection[str], where: object) -> dict[str, list[str]]:
    """Groups relative paths by split. Refuses them unless they hold exactly one whole training set."""
    splits = {name: (_SPLIT_NAME.findall(name.lower()) or [""])[-1] for name in names}
    if not any(splits.values()):  # as `training.parquet` and `testset/`
        splits = {name: split_word(name) or "" for name in names}
    files: dict[str, list[str]] = {}
    for name in sorted(names, key=Path):
        files.setdefault(splits[name] if any(splits.values()) else "train", []).append(name)
    if "train" not in files:
        raise UserError(f"No file in {where} has 'train' in its name or folder.")
    if any(splits.values()):
        _check_is_one_whole_set(files["train"], "training", where)
    return files


def _check_is_one_whole_set(names: list[str], role: str, where: object) -> None:
    if len(folders := sorted({str(Path(name).parent) for name in names})) > 1:
        raise UserError(f"{where} has several {role} sets; name the folder of one: {', '.join(folders)}.")
    if any(map(_PARTIAL.search, names)):
        raise UserError(
            f"{where} has only {folders[0]}: Hugging Face's conversion to parquet stops at 5 GB, so that is a part of "
            "the set. Download the original files, and read them with data.name=webdataset or folder."
        )


def load_shards(root: Path, config: DataConfig, suffixes: tuple[str, ...], read: Callable[[Path], Shard]) -> Source:
    """Reads the training shards under `root`, or `root` itself, and the first validation split that has labels."""
    if root.is_file():
        root, files = root.parent, {"train": [root.name]}
    elif names := _find_files(root, suffixes):
        files = files_by_split(names, root)
    else:
        raise UserError(f"There are no {suffixes[0]} files in {root}.")

    def read_split(name: str) -> list[Shard]:
        paths = [root / file for file in files.get(name, [])]
        for path in paths:
            refuse_dangling_link(path)
        if paths and (count := _SHARD_COUNT.search(paths[0].name)) and len(paths) < int(count[1]):
            say(f"Only {len(paths)} of the {int(count[1])} files of the split {name} are in {root}.")
        return [read(path) for path in with_progress(paths, "Indexing", len(paths))]

    train = read_split("train")
    class_names = train[0].class_names
    labels = [shard.labels for shard in train if len(shard.labels)]
    found = np.unique(np.concatenate(labels)).tolist() if labels else []
    if not found or -1 in found or "-1" in found:
        raise UserError(f"The training files in {root} are empty or have unlabelled images (no label, or -1).")
    classes = [normal_name(str(name)) for name in class_names or found]
    for val_name in [config.val_split] if config.val_split else () if config.holdout else VAL_NAMES:
        val = read_split(val_name)
        if any(label != -1 for shard in val for label in shard.labels.tolist()):  # -1 marks a hidden label
            _check_is_one_whole_set(files[val_name], "validation", root)
            return Source(classes, _split(train, classes, class_names), _split(val, classes, class_names), val_name)
    return Source(classes, _split(train, classes, class_names), None)


def _split(shards: list[Shard], classes: list[str], train_names: list[str] | None) -> Split:
    label_of = {name: label for label, name in enumerate(classes)}
    labels = []
    for shard in shards:
        for name in _class_of_each_row(shard, shard.class_names or train_names):
            if name not in label_of:
                raise UserError(f"{shard.path} has the label {name!r}, which is no class of the training set.")
            labels.append(label_of[name])
    # In the order of class folders, so that both forms of one data set give the same batches.
    order = np.lexsort((np.concatenate([shard.file_names for shard in shards]), np.array(labels)))
    return Split.whole(PackedImages(shards), labels).take(order)


def _class_of_each_row(shard: Shard, names: list[str] | None) -> list[str]:
    named = dict(enumerate(names or []))
    return [normal_name(str(named.get(label, label))) for label in shard.labels.tolist()]


def distinct_names(names: list[str] | None) -> list[str] | None:
    """Tells repeated names apart: ImageNet has two classes called "crane"."""
    counts = Counter(names)
    return names and [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]
