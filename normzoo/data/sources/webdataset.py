"""WebDataset's tar shards, read in place: `key.jpg` is an image, and `key.cls` or `key.json` its label."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import read_text, replacing
from ..images import Source
from .columns import MOST_SPLITS
from .listing import extension, is_image_name, is_litter, normal_name
from .shards import Shard, cache_path, distinct_names, load_shards

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_LABEL_EXTENSIONS = ("cls", "cls2", "class", "label", "json")
_LABEL_KEYS = ("label", "cls", "class")
_NAME_FILES = ("classnames.txt", "classes.txt")
_UNLABELLED = -1
_COLUMN = "column:"


def load_webdataset(root: Path, config: DataConfig) -> Source:
    folder = root.parent if root.is_file() else root
    names = None
    if files := [folder / name for name in _NAME_FILES if (folder / name).is_file()]:
        names = distinct_names([line.strip() for line in read_text(files[0], 4 << 20).splitlines() if line.strip()])
    return load_shards(root, config, _SUFFIXES, lambda path: replace(_read_shard(path), class_names=names))


def _read_shard(path: Path) -> Shard:
    """Lists a shard. That visits every member of the tar file, so the result is cached."""
    if not path.name.lower().endswith(".tar"):
        raise UserError(f"{path} is compressed, so single images cannot be read from it. Run gunzip on the shards.")
    try:
        index = cache_path(path, "webdataset", ".npz")
        if not index.exists():
            index.parent.mkdir(parents=True, exist_ok=True)
            with replacing(index) as partial, partial.open("wb") as stream:
                np.savez(stream, **_scan(path))
        with np.load(index) as arrays:
            offsets, sizes, names, labels = (arrays[key] for key in ("offsets", "sizes", "file_names", "labels"))
            columns = {key.removeprefix(_COLUMN): arrays[key] for key in arrays if key.startswith(_COLUMN)}
            return Shard(path, path, offsets, sizes, names, labels, None, columns)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _scan(path: Path) -> dict[str, Any]:
    """Returns each image's offset, size, name and label, and what may mark its split."""
    images: dict[str, tarfile.TarInfo] = {}
    label_files: dict[str, dict[str, tarfile.TarInfo]] = {}
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            parts = Path(member.name).parts
            if member.isdir() or any(map(is_litter, parts)):
                continue
            key = "/".join([*parts[:-1], parts[-1].partition(".")[0]])
            if is_image_name(member.name):
                if images.setdefault(key, member) is not member:
                    raise ValueError(f"the sample {key} has two images, {images[key].name} and {member.name}")
            elif extension(member.name) in _LABEL_EXTENSIONS:
                label_files.setdefault(key, {})[extension(member.name)] = member
            else:
                continue
            if not member.isreg():
                raise ValueError(f"{member.name} is a link. Pack it with tar --dereference --hard-dereference")
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut for the end
            raise ValueError("it is cut off or damaged")
        if lost := [key for key, files in label_files.items() if key not in images and set(files) != {"json"}]:
            raise ValueError(f"the sample {lost[0]} has a label but no image")
        samples = [_read_sample(tar, label_files.get(key, {})) for key in images]
    labels = [label for label, _ in samples]
    if _UNLABELLED in labels and set(labels) != {_UNLABELLED}:
        raise ValueError(f"the sample {list(images)[labels.index(_UNLABELLED)]} has no label")
    names = [normal_name(str(Path(member.name))) for member in images.values()]
    columns = {key: [f.get(key, "") for _, f in samples] for key in {key for _, f in samples for key in f}}
    columns["folder"] = [name.rpartition("/")[0].partition("/")[0] for name in names]
    if 1 < len(set(columns["folder"])) == len(set(zip(columns["folder"], labels, strict=True))):  # class folders
        del columns["folder"]
    return {
        "offsets": np.array([member.offset_data for member in images.values()], dtype=np.int64),
        "sizes": np.array([member.size for member in images.values()], dtype=np.int64),
        "file_names": np.array([name.encode(errors="replace") for name in names], dtype=np.bytes_),
        "labels": np.array(labels),
    } | {_COLUMN + key: np.array(cells) for key, cells in columns.items() if len(set(cells)) <= MOST_SPLITS}


def _read_sample(tar: tarfile.TarFile, files: dict[str, tarfile.TarInfo]) -> tuple[int | str, dict[str, str]]:
    """Returns its label, and the other fields of its JSON file."""
    streams = {kind: tar.extractfile(files[kind]) for kind in _LABEL_EXTENSIONS if kind in files}
    texts = {kind: stream.read().decode("utf-8-sig").strip() for kind, stream in streams.items() if stream}
    fields = json.loads(texts.pop("json", "{}"))
    fields = fields if isinstance(fields, dict) else {}
    value = next(iter([*texts.values(), *(fields[key] for key in _LABEL_KEYS if key in fields)]), None)
    if not isinstance(value, int | str | None):
        raise ValueError(f"the label in {files['json'].name} is no class number or name")
    label = "" if value is None else str(value)
    others = {k: str(v) for k, v in fields.items() if k not in _LABEL_KEYS and isinstance(v, int | float | str)}
    return int(label) if label.removeprefix("-").isdecimal() else label or _UNLABELLED, others
