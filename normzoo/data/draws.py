"""Random numbers as a pure function of seed, step and purpose."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


def generator(seed: int, step: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), step, seed])


@dataclass(frozen=True)
class Draws:
    """Draws for every image of the global batch, of which a process keeps its own `rows`.

    Each purpose has a stream of its own, so switching one augmentation on leaves the others as they were.
    """

    seed: int
    step: int
    batch_size: int
    rows: slice

    def uniform(self, purpose: str, *shape: int) -> np.ndarray:
        return generator(self.seed, self.step, purpose).random((self.batch_size, *shape))[self.rows]

    def beta(self, purpose: str, alpha: float) -> np.ndarray:
        return generator(self.seed, self.step, purpose).beta(alpha, alpha, self.batch_size)[self.rows]

    def bytes(self, purpose: str, *shape: int) -> np.ndarray:
        """Skips the rows of other processes, because whole images of these are many."""
        size, source = math.prod(shape), generator(self.seed, self.step, purpose).bit_generator
        words = -(-size // 8)
        source.advance(self.rows.start * words)  # type: ignore[attr-defined]
        raw = source.random_raw((self.rows.stop - self.rows.start, words))
        return raw.view(np.uint8)[:, :size].reshape(-1, *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        values = generator(self.seed, self.step, purpose).standard_normal((self.batch_size, *shape), np.float32)
        return torch.from_numpy(values[self.rows])
