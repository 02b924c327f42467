"""Random numbers as a pure function of seed, step and purpose."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .uploads import upload

# SplitMix64's increment, then each round's shift and multiplier (Steele et al., 2014), as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None))


def generator(seed: int, step: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), step, seed])


def derived_seed(seed: int, step: int, purpose: str) -> int:
    """Returns a seed for another generator."""
    return int(generator(seed, step, purpose).integers(2**63))


def splitmix64(key: int, places: Tensor) -> Tensor:
    """Returns the 64-bit words at these places of the key's stream.

    Unlike torch's generators, it gives any part of a stream without the rest, and the same bits on every device.
    """
    words = (places + 1).mul_(_INCREMENT).add_(key)
    for shift, multiplier in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # torch's shift keeps the sign
        if multiplier:
            words *= multiplier
    return words


@dataclass(frozen=True)
class Draws:
    """Draws for every image of the global batch, of which a process keeps its own `rows`.

    Each purpose has a stream of its own, so switching one augmentation on leaves the others as they were. A few
    numbers for each image are drawn on the host, and whole images of noise on the device.
    """

    seed: int
    step: int
    batch_size: int
    rows: slice

    def uniform(self, purpose: str, *shape: int) -> np.ndarray:
        return generator(self.seed, self.step, purpose).random((self.batch_size, *shape))[self.rows]

    def beta(self, purpose: str, alpha: float) -> np.ndarray:
        return generator(self.seed, self.step, purpose).beta(alpha, alpha, self.batch_size)[self.rows]

    def bytes(self, purpose: str, chosen: np.ndarray, shape: Sequence[int], device: torch.device) -> Tensor:
        """Returns uniform bytes of this shape for the chosen ones of its rows."""
        return self._bits(purpose, chosen, shape, torch.uint8, device)

    def normal(self, purpose: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """Returns standard normal values of this shape for each of its rows."""
        bits = self._bits(purpose, np.arange(self.rows.stop - self.rows.start), shape, torch.int32, device)
        # The centres of 2^24 equal parts of (−1, 1), which float32 holds exactly.
        return (bits >> 8).float().add_(0.5).div_(2**23).erfinv_().mul_(math.sqrt(2))

    def _bits(
        self, purpose: str, chosen: np.ndarray, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        size, key = math.prod(shape), derived_seed(self.seed, self.step, purpose)
        words = -(-size * dtype.itemsize // 8)
        places = upload((self.rows.start + chosen[:, None]) * words, device) + torch.arange(words, device=device)
        return splitmix64(key, places).view(dtype)[:, :size].reshape(-1, *shape)
