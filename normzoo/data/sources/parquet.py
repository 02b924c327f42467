"""Parquet files in Hugging Face's layout, local or from the hub.

Parquet has no quick access to single rows, so each file's encoded images are copied once into a flat
file in the cache, and read from there by offset.
"""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError, import_extra
from ...files import cache_folder, replacing
from ...terminal import with_progress
from ..images import EncodedImages, Source, Split
from .folders import VAL_NAMES, normal_name

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
_ROWS_AT_A_TIME = 64


@dataclass(frozen=True)
class _Shard:
    path: Path
    pack: Path
    offsets: np.ndarray
    file_names: np.ndarray
    labels: np.ndarray  # integers or strings
    class_names: list[str] | None


class PackedImages(EncodedImages):
    def __init__(self, shards: list[_Shard]) -> None:
        self.shards = shards
        self.starts = np.cumsum([0, *(len(shard.labels) for shard in shards)])

    def _locate(self, row: int) -> tuple[_Shard, int]:
        index = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.shards[index], row - self.starts[index]

    def where(self, row: int) -> str:
        shard, row = self._locate(row)
        return f"in row {row} of {shard.path}"

    def read_bytes(self, row: int) -> bytes:
        shard, row = self._locate(row)
        with shard.pack.open("rb") as pack:
            pack.seek(shard.offsets[row])
            return pack.read(shard.offsets[row + 1] - shard.offsets[row])

    def encoded_size(self, row: int) -> int:
        shard, row = self._locate(row)
        return int(shard.offsets[row + 1] - shard.offsets[row])


def _column(path: Path, present: list[str], accepted: tuple[str, ...]) -> str:
    for name in accepted:
        if name in present:
            return name
    raise UserError(f"{path} has no column called {' or '.join(accepted)}; it has {', '.join(present)}.")


def _read_shard(path: Path) -> _Shard:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading parquet files")
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        schema = file.schema_arrow
        label_column = _column(path, schema.names, _LABEL_COLUMNS)
        labels = file.read([label_column]).column(0).to_pylist()
        if not all(isinstance(label, int | str) for label in labels):
            raise ValueError(f"its column {label_column!r} must hold a class number or name in every row")
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

        stat = path.stat()
        key = hashlib.sha256(f"{path.resolve()}|{stat.st_size}|{stat.st_mtime_ns}".encode()).hexdigest()[:32]
        pack, index = (cache_folder() / "parquet" / f"{key}{suffix}" for suffix in (".bin", ".npz"))
        if not (pack.exists() and index.exists()):
            _pack(file, _column(path, schema.names, _IMAGE_COLUMNS), path.parent, pack, index)
        with np.load(index) as arrays:
            names = _distinct(features.get(label_column, {}).get("names"))
            return _Shard(path, pack, arrays["offsets"], arrays["file_names"], np.array(labels), names)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _distinct(names: list[str] | None) -> list[str] | None:
    """Short names can repeat: ImageNet has two classes called "crane"."""
    counts = Counter(names)
    return names and [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]


def _pack(file: Any, column: str, folder: Path, pack: Path, index: Path) -> None:
    pack.parent.mkdir(parents=True, exist_ok=True)
    offsets, file_names = [0], []
    with replacing(pack) as partial, partial.open("wb") as stream:
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                encoded, name = (cell.get("bytes"), cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
                if encoded is None and name:
                    encoded = (folder / name).read_bytes()
                if not isinstance(encoded, bytes | None):
                    raise ValueError(f"its column {column!r} does not hold encoded images")
                offsets.append(offsets[-1] + stream.write(encoded or b""))
                file_names.append(normal_name(Path(name).name).encode())
    with replacing(index) as partial, partial.open("wb") as stream:
        np.savez(stream, offsets=np.array(offsets), file_names=np.array(file_names, dtype=np.bytes_))


def _files_by_split(root: Path) -> dict[str, list[Path]]:
    if root.is_file():
        return {"train": [root]}
    relative = [path.relative_to(root) for path in sorted(root.rglob("*")) if path.suffix.lower() == ".parquet"]
    files: dict[str, list[Path]] = {}
    for path in relative:
        if not any(part.startswith(".") for part in path.parts):
            words = _SPLIT_WORD.findall(path.as_posix().lower())
            files.setdefault(words[-1] if words else "", []).append(root / path)
    if not files:
        raise UserError(f"There are no .parquet files in {root}.")
    if list(files) == [""]:
        return {"train": files[""]}
    if "train" not in files:
        raise UserError(f"No parquet file in {root} has 'train' in its name or folder.")
    if len(folders := sorted({str(path.parent) for path in files["train"]})) > 1:
        raise UserError(f"There are several training sets; name the folder of one: {', '.join(folders)}.")
    return files


def _split(shards: list[_Shard], classes: list[str], train_names: list[str] | None) -> Split:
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


def _class_of_each_row(shard: _Shard, names: list[str] | None) -> list[str]:
    named = dict(enumerate(names or []))
    return [normal_name(str(named.get(label, label))) for label in shard.labels.tolist()]


def load_parquet(root: Path, config: DataConfig) -> Source:
    files = _files_by_split(root)
    train = [_read_shard(path) for path in with_progress(files["train"], "Indexing", len(files["train"]))]
    names = train[0].class_names
    found = np.unique(np.concatenate([shard.labels for shard in train])).tolist()
    if not found or -1 in found:
        raise UserError(f"The training files in {root} are empty or have unlabelled rows (label -1).")
    classes = [normal_name(str(name)) for name in names or found]
    for val_name in [config.val_split] if config.val_split else VAL_NAMES:
        val = [_read_shard(path) for path in files.get(val_name, [])]
        if any(label != -1 for shard in val for label in shard.labels.tolist()):  # -1 marks a hidden label
            return Source(classes, _split(train, classes, names), _split(val, classes, names), val_name)
    return Source(classes, _split(train, classes, names), None)


def load_hub(root: Path, config: DataConfig) -> Source:
    """`hf:owner/name`, or `hf:owner/name/folder` for one of a repository's configurations."""
    from huggingface_hub import snapshot_download

    parts = config.name.removeprefix("hf:").split("/")
    repository, folder = "/".join(parts[:2]), "/".join(parts[2:])
    # The hub keeps a parquet copy of data sets that are stored in another form.
    for revision in ("main", "refs/convert/parquet"):
        try:
            snapshot = snapshot_download(
                repository,
                repo_type="dataset",
                revision=revision,
                allow_patterns=f"{folder}/*.parquet" if folder else "*.parquet",
                local_files_only=not config.download,
            )
        except Exception as error:  # the HTTP client's errors share no base class
            raise UserError(
                f"Could not get {repository} from the Hugging Face hub: {str(error).splitlines()[0]}\n"
                "Put its .parquet files in a folder, and set data.name=parquet and data.root to that folder."
            ) from None
        if any((Path(snapshot) / folder).rglob("*.parquet")):
            break
    return load_parquet(Path(snapshot) / folder, config)
