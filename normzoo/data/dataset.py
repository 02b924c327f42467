"""From a config to the images that a run trains and validates on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.schema import DataConfig
from ..errors import UserError
from ..terminal import say, with_progress
from . import subsets
from .class_lists import choose_classes
from .fingerprints import compute_fingerprints
from .images import DecodedImages, EncodedImages, Split, UnreadableImageError, map_in_threads
from .sources import find_source

CACHE_BYTES = 2 << 30
DEFAULT_HOLDOUT = 0.1
_SIZE_SAMPLES = 32


@dataclass(frozen=True)
class Data:
    classes: list[str]
    train: Split
    val: Split
    val_name: str  # the source's split, or "holdout"
    fingerprint: str
    holdout_fingerprint: str | None  # of all that is held out, before `val_size`
    size_fingerprint: str  # this and the next are what release 0.1.0 stored under the two names above
    holdout_size_fingerprint: str | None
    skipped: list[str]

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.train.images, EncodedImages)

    def record(self) -> dict[str, Any]:
        """As `data.json` holds it."""
        return {
            "fingerprint": self.fingerprint,
            "holdout_fingerprint": self.holdout_fingerprint,
            "size_fingerprint": self.size_fingerprint,
            "holdout_size_fingerprint": self.holdout_size_fingerprint,
            "train_images": len(self.train),
            "val_images": len(self.val),
            "val_split": self.val_name,
            "classes": self.classes,
            "skipped": self.skipped,
        }


def load_data(config: DataConfig) -> Data:
    source = find_source(config.name)[1].load(Path(config.root or ""), config)
    kept = choose_classes(source.classes, config.classes, config.class_seed)
    classes, seed = [source.classes[label] for label in kept], config.subset_seed
    train = subsets.keep_classes(source.train, kept)

    if config.val_split and (source.val is None or source.val_name != Path(config.val_split).name):
        raise UserError(f"data.val_split: {config.name} has no labelled split called {config.val_split!r}.")
    held_out = None
    if config.holdout or source.val is None:
        val_name = "holdout"
        train, val = subsets.hold_out(train, classes, config.holdout or DEFAULT_HOLDOUT, seed)
        held_out = compute_fingerprints(classes, [val])
    else:
        val_name, val = source.val_name, subsets.keep_classes(source.val, kept)
    if config.train_size:
        train = subsets.balanced(train, classes, config.train_size, seed, "data.train_size")
    if config.per_class:
        train = subsets.at_most_per_class(train, classes, config.per_class, seed)
        if short := int((np.bincount(train.labels, minlength=len(classes)) < config.per_class).sum()):
            say(f"{short} of the {len(classes)} classes have fewer than {config.per_class} training images.")
    if config.val_size:
        val = subsets.balanced(val, classes, config.val_size, seed, "data.val_size")

    cache = config.cache
    if cache is None:
        cache = _decoded_bytes(train) + _decoded_bytes(val) <= CACHE_BYTES
    skipped: list[str] = []
    splits, readable_splits = [], []
    for role, split in (("training", train), ("validation", val)):
        readable, pixels = _decode(split, cache, config.on_error == "skip", skipped)
        if not len(readable):
            raise UserError(f"There are no {role} images of the chosen classes.")
        readable_splits.append(readable)
        splits.append(Split.whole(pixels, readable.labels) if pixels else readable)
    if skipped:
        say(f"Skipped {len(skipped)} unreadable images, which data.json lists; the first is {skipped[0]}")
    fingerprints = compute_fingerprints(classes, readable_splits)
    return Data(
        classes=classes,
        train=splits[0],
        val=splits[1],
        val_name=val_name,
        fingerprint=fingerprints.content,
        holdout_fingerprint=held_out.content if held_out else None,
        size_fingerprint=fingerprints.size,
        holdout_size_fingerprint=held_out.size if held_out else None,
        skipped=skipped,
    )


def _try_reading(split: Split, row: int) -> Tensor | UnreadableImageError:
    try:
        return split.images.read(row)
    except UnreadableImageError as error:
        return error


def _decoded_bytes(split: Split) -> float:
    """An estimate, from a few images spread over the split."""
    samples = [_try_reading(split, row) for row in split.rows[:: len(split) // _SIZE_SAMPLES + 1]]
    sizes = [sample.numel() for sample in samples if isinstance(sample, Tensor)]
    return len(split) * sum(sizes) / max(1, len(sizes))


def _decode(split: Split, cache: bool, skip: bool, skipped: list[str]) -> tuple[Split, DecodedImages | None]:
    """The readable part of the split, and its pixels if they are to be cached.

    Skipping reads even a streamed set once beforehand, so that batches stay a function of seed and step.
    """
    if not isinstance(split.images, EncodedImages) or not (cache or skip):
        return split, None
    is_readable = np.ones(len(split), dtype=bool)
    pixels = []
    images = map_in_threads(lambda row: _try_reading(split, row), split.rows.tolist())
    for position, image in enumerate(with_progress(images, "Reading images", len(split))):
        if isinstance(image, UnreadableImageError):
            if not skip:
                raise image
            is_readable[position] = False
            skipped.append(image.where)
        elif cache:
            pixels.append(image)
    same_size = len({image.shape for image in pixels}) == 1
    return split.take(is_readable), DecodedImages(torch.stack(pixels) if same_size else pixels) if cache else None
