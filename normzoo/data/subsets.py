"""Subsets and held-out splits. They depend on `data.subset_seed`, never on the run's seed."""

import zlib

import numpy as np

from ..errors import UserError
from .class_lists import stable_generator
from .images import Split


def _ranks(split: Split, classes: list[str], seed: int) -> np.ndarray:
    """Returns each image's place in a shuffle of its class, which is the same whichever other classes are kept."""
    ranks = np.empty(len(split), dtype=np.int64)
    members = np.split(np.argsort(split.labels, kind="stable"), np.cumsum(_counts(split, classes))[:-1])
    for name, positions in zip(classes, members, strict=True):
        generator = stable_generator(seed, zlib.crc32(name.encode(errors="replace")))
        ranks[positions] = generator.permutation(len(positions))
    return ranks


def _counts(split: Split, classes: list[str]) -> np.ndarray:
    return np.bincount(split.labels, minlength=len(classes))


def balanced(split: Split, classes: list[str], size: int, seed: int, key: str) -> Split:
    """Takes one image of each class in turn, so that a smaller subset lies inside every larger one."""
    if size > len(split):
        raise UserError(f"{key}={size}, but there are only {len(split)} images to choose from.")
    return split.take(np.sort(np.lexsort((split.labels, _ranks(split, classes, seed)))[:size]))


def at_most_per_class(split: Split, classes: list[str], count: int, seed: int) -> Split:
    return split.take(_ranks(split, classes, seed) < count)


def hold_out(split: Split, classes: list[str], amount: float, seed: int) -> tuple[Split, Split]:
    """Returns training and validation parts, with the classes in the same proportions. `amount` below 1 is a share."""
    size = max(1, round(amount * len(split))) if amount < 1 else int(amount)
    ranks, counts = _ranks(split, classes, seed), _counts(split, classes)[split.labels]
    can_go = ranks < counts - 1  # every class keeps an image
    if size > can_go.sum():
        raise UserError(f"data.holdout={amount:g} leaves too few of the {len(split)} training images to train on.")
    order = np.lexsort((split.labels, np.where(can_go, (ranks + 0.5) / counts, np.inf)))
    return split.take(np.sort(order[size:])), split.take(np.sort(order[:size]))
