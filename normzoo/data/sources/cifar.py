"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), in the Python or the binary format."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ...config.schema import DataConfig
from ...errors import UserError
from ..download import Archive, obtain
from ..images import DecodedImages, Source, Split
from .pickles import as_text, read_pickle

_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Cifar:
    num_classes: int
    train_files: tuple[str, ...]
    test_file: str
    python_meta: str
    binary_meta: str
    label_prefix: str
    label_bytes: int  # in a binary record; the last of them is the label
    python: Archive
    binary: Archive

    def load(self, root: Path, config: DataConfig) -> Source:
        folder, suffix = self._locate(root, config)
        with _reading(folder / (self.binary_meta if suffix else self.python_meta)) as path:
            names = path.read_text().split() if suffix else read_pickle(path)[f"{self.label_prefix}label_names"]
            if len(names) != self.num_classes:
                raise ValueError(f"it names {len(names)} classes, not {self.num_classes}")
        train, test = (
            self._split([folder / (name + suffix) for name in files]) for files in (self.train_files, (self.test_file,))
        )
        return Source.of_arrays(root, [as_text(name) for name in names], train, test)

    def _locate(self, root: Path, config: DataConfig) -> tuple[Path, str]:
        for archive, suffix in ((self.python, ""), (self.binary, ".bin")):
            for folder in (root / archive.folder, root):
                if (folder / (self.train_files[0] + suffix)).is_file():
                    return folder, suffix
        binary = any((root / name).exists() for name in (self.binary.file_name, self.binary.folder))
        return (obtain(self.binary, root, config), ".bin") if binary else (obtain(self.python, root, config), "")

    def _split(self, paths: list[Path]) -> Split:
        rows, labels = (np.concatenate(parts) for parts in zip(*map(self._read, paths), strict=True))
        pixels = torch.from_numpy(rows).view(-1, 3, 32, 32).permute(0, 2, 3, 1).contiguous()
        return Split.whole(DecodedImages(pixels), labels)

    def _read(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        with _reading(path):
            if path.suffix == ".bin":
                raw = np.fromfile(path, dtype=np.uint8)
                if len(raw) % (self.label_bytes + _IMAGE_BYTES):
                    raise ValueError("it ends in the middle of an image")
                records = raw.reshape(-1, self.label_bytes + _IMAGE_BYTES)
                rows, labels = records[:, self.label_bytes :], records[:, self.label_bytes - 1]
            else:
                batch = read_pickle(path)
                rows, labels = batch["data"], np.asarray(batch[f"{self.label_prefix}labels"])
            if rows.dtype != np.uint8 or rows.shape != (len(labels), _IMAGE_BYTES) or not len(labels):
                raise ValueError(f"it holds {len(labels)} labels and pixels of shape {rows.shape}")
            if labels.min() < 0 or labels.max() >= self.num_classes:
                raise ValueError(f"its labels are not all between 0 and {self.num_classes - 1}")
            return rows, labels


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        raise UserError(
            f"Cannot read the CIFAR file {path}: {reason}. "
            "Restore it, or remove its folder to have the data set unpacked or downloaded again."
        ) from None


_SITE = "https://www.cs.toronto.edu/~kriz"
CIFAR10 = Cifar(
    num_classes=10,
    train_files=tuple(f"data_batch_{i}" for i in range(1, 6)),
    test_file="test_batch",
    python_meta="batches.meta",
    binary_meta="batches.meta.txt",
    label_prefix="",
    label_bytes=1,
    python=Archive(
        f"{_SITE}/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        "cifar-10-batches-py",
        "data_batch_1 to data_batch_5, test_batch, batches.meta",
    ),
    binary=Archive(
        f"{_SITE}/cifar-10-binary.tar.gz",
        "c32a1d4ab5d03f1284b67883e8d87530",
        "cifar-10-batches-bin",
        "data_batch_1.bin to data_batch_5.bin, test_batch.bin, batches.meta.txt",
    ),
)
CIFAR100 = Cifar(
    num_classes=100,
    train_files=("train",),
    test_file="test",
    python_meta="meta",
    binary_meta="fine_label_names.txt",
    label_prefix="fine_",
    label_bytes=2,
    python=Archive(
        f"{_SITE}/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
        "train, test, meta",
    ),
    binary=Archive(
        f"{_SITE}/cifar-100-binary.tar.gz",
        "03b5dce01913d631647c71ecec9e9cb8",
        "cifar-100-binary",
        "train.bin, test.bin, fine_label_names.txt",
    ),
)
