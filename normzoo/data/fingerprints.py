"""Fingerprints, which tell whether two runs read the same images with the same labels in the same order."""

import hashlib
import math
from functools import partial
from typing import NamedTuple

from .images import EncodedImages, Split, map_in_threads

HASHED_BYTES = 2 << 30  # of each split; ImageNet must not be read whole at every start


class Fingerprints(NamedTuple):
    content: str
    size: str  # knows an encoded image by its size alone; runs stored by release 0.1.0 have only this one


def compute_fingerprints(classes: list[str], splits: list[Split]) -> Fingerprints:
    """Hashes the classes, and each image's label, place and content.

    Of a split with more than `HASHED_BYTES` of encoded images, every size and every nth image's bytes are hashed.
    """
    digest, contents = hashlib.sha256(repr(classes).encode()), []
    for index, split in enumerate(splits):
        images, rows = split.images, split.rows.tolist()
        if isinstance(images, EncodedImages):
            sizes = [images.encoded_size(row) for row in rows]
            stride = max(1, math.ceil(sum(sizes) / HASHED_BYTES))
            contents += list(map_in_threads(partial(_content_digest, images), rows[::stride]))
            identities = (b"%d" % size for size in sizes)
        else:
            identities = (images.read(row).numpy().tobytes() for row in rows)
        for label, identity in zip(split.labels.tolist(), identities, strict=True):
            digest.update(b"|%d %d " % (index, label) + identity)
    by_size = digest.hexdigest()[:16]
    digest.update(b"".join(contents))  # nothing for decoded images, whose two fingerprints are thus one
    return Fingerprints(digest.hexdigest()[:16], by_size)


def _content_digest(images: EncodedImages, row: int) -> bytes:
    try:
        return hashlib.sha256(images.read_bytes(row)).digest()
    except OSError:  # decoding names the file, or skips it
        return b"unreadable"
