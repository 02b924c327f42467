"""WebDataset's tar shards, read in place: `key.jpg` is an image, and `key.cls` or `key.json` its label."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import read_text, replacing
from ..images import Source
from .listing import extension, is_image_name, is_litter, normal_name
from .shards import Shard, cache_path, distinct_names, load_shards

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_LABEL_EXTENSIONS = ("cls", "cls2", "class", "label", "json")
_LABEL_KEYS = ("label", "cls", "class")
_NAME_FILES = ("classnames.txt", "classes.txt")
_UNLABELLED = -1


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
            offsets, sizes, file_names, labels = _scan(path)
            index.parent.mkdir(parents=True, exist_ok=True)
            with replacing(index) as partial, partial.open("wb") as stream:
                np.savez(stream, offsets=offsets, sizes=sizes, file_names=file_names, labels=labels)
        with np.load(index) as arrays:
            return Shard(path, path, arrays["offsets"], arrays["sizes"], arrays["file_names"], arrays["labels"], None)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _scan(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns each image's offset, size, name and label."""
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
        labels = [_label(tar, label_files.get(key, {})) for key in images]
    if _UNLABELLED in labels and set(labels) != {_UNLABELLED}:
        raise ValueError(f"the sample {list(images)[labels.index(_UNLABELLED)]} has no label")
    return (
        np.array([member.offset_data for member in images.values()], dtype=np.int64),
        np.array([member.size for member in images.values()], dtype=np.int64),
        np.array([normal_name(str(Path(m.name))).encode(errors="replace") for m in images.values()], dtype=np.bytes_),
        np.array(labels),
    )


def _label(tar: tarfile.TarFile, files: dict[str, tarfile.TarInfo]) -> int | str:
    kind = next((kind for kind in _LABEL_EXTENSIONS if kind in files), None)
    if kind is None or (stream := tar.extractfile(files[kind])) is None:
        return _UNLABELLED
    label = stream.read().decode("utf-8-sig").strip()
    if kind == "json":
        fields = json.loads(label)
        value = next((fields[key] for key in _LABEL_KEYS if key in fields), None) if type(fields) is dict else None
        if not isinstance(value, int | str | None):
            raise ValueError(f"the label in {files[kind].name} is no class number or name")
        label = "" if value is None else str(value)
    return int(label) if label.removeprefix("-").isdecimal() else label or _UNLABELLED
