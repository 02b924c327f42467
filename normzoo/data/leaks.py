"""The guard against scoring a model on images that it trained on, however they came to be in both splits."""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np

from ..config.schema import DataConfig
from ..errors import UserError
from ..terminal import say
from .fingerprints import UNREADABLE, Hashed
from .images import DecodedImages, EncodedImages, Split

_WORTH_A_NOTE = 0.01


@dataclass(frozen=True)
class ImageKeys:
    """Knows the images that the fingerprint hashes, so no more files are read. Each stands for `weights` images."""

    # A row for each image: hashes of its file and of its pixels. One that is not at hand is the other again.
    keys: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.uint64))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int32))

    @classmethod
    def of(cls, hashed: Hashed, loaded: Split) -> "ImageKeys":
        images, rows = loaded.images, loaded.rows[:: hashed.stride].tolist()
        # An array is quicker to index than a tensor.
        read = images.pixels.numpy().__getitem__ if isinstance(images, DecodedImages) else images.read
        rows = [] if isinstance(images, EncodedImages) else rows
        of_pixels = [hashlib.sha256(np.ascontiguousarray(read(row)).data).digest() for row in rows]
        columns = [b"".join(digest[:8] for digest in digests) for digests in (hashed.digests, of_pixels) if digests]
        keys = np.stack([np.frombuffer(column, dtype="<u8") for column in (columns[0], columns[-1])], axis=1)
        keys = keys[keys[:, 0] != int.from_bytes(UNREADABLE[:8], "little")]
        return cls(keys, np.full(len(keys), hashed.stride, dtype=np.int32))

    def __add__(self, other: "ImageKeys") -> "ImageKeys":
        return ImageKeys(np.concatenate([self.keys, other.keys]), np.concatenate([self.weights, other.weights]))

    def share_in(self, other: "ImageKeys") -> float:
        """Returns the share of these images that are among the others. If those are a sample, a cautious estimate."""
        weights = np.zeros(len(self.keys))
        for weight in np.unique(other.weights)[::-1]:
            weights[np.isin(self.keys, other.keys[other.weights == weight]).any(axis=1)] = weight
        count = weights.sum() - 2 * math.sqrt((weights * (weights - 1)).sum())  # less two standard errors
        return min(1.0, max(0.0, count / max(1, len(weights))))


def check_overlap(val: ImageKeys, trained_on: ImageKeys, config: DataConfig, fault: str, remedy: str) -> None:
    share = val.share_in(trained_on)
    if share > config.max_overlap:
        raise UserError(
            f"{share:.0%} of the validation images {fault}, so the scores would be too good. {remedy}, "
            f"or allow it with data.max_overlap, which is {config.max_overlap:g}."
        )
    if share >= _WORTH_A_NOTE:
        say(f"{share:.0%} of the validation images {fault}.")
