"""Small image sets on disk, and what a run would see of them."""

import zlib

import numpy as np
from PIL import Image

from normzoo.config.schema import DataConfig
from normzoo.data.dataset import load_data


def load(root=".", name="folder", **options):
    return load_data(DataConfig(name=name, root=str(root), download=False, **options))


def fill(root, *folders, count=5):
    """Writes 0.png, 1.png, ... into each folder. No two images are alike."""
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(folder.encode()))
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(root / folder / f"{index}.png")
    return root


def outline(data):
    return data.classes, len(data.train), len(data.val), data.val_name


def contents(data):
    """The classes, and each split's labels and pixels in order, which fix the batches."""
    splits = (data.train, data.val)
    return data.classes, [(s.labels.tolist(), [s.images.read(row).tolist() for row in s.rows]) for s in splits]
