"""2-D rotary positions, in DINOv3's form."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import upcast

BASE = 100


def rotary_table(images: Tensor, patch_size: tuple[int, int], prefix_tokens: int, head_dim: int) -> Tensor:
    """Returns the cosines and sines, as (2, tokens, head_dim). Tokens before the patches are not turned."""
    return _table(images, patch_size, prefix_tokens, head_dim)  # FX leaves a function whole in its own module alone


@torch.fx.wrap
def _table(images: Tensor, patch_size: tuple[int, int], prefix_tokens: int, head_dim: int) -> Tensor:
    like: dict[str, Any] = {"device": images.device, "dtype": torch.promote_types(images.dtype, torch.float32)}
    sides = (side // patch for side, patch in zip(images.shape[-2:], patch_size, strict=True))
    centres = [(2 * torch.arange(side, **like) + 1) / side - 1 for side in sides]
    frequencies = BASE ** (-torch.arange(0, head_dim, 4, **like) / head_dim)
    coordinates = torch.stack(torch.meshgrid(*centres, indexing="ij"), dim=-1).flatten(0, 1)
    angles = F.pad((2 * math.pi * coordinates[..., None] * frequencies).flatten(1).tile(2), (0, 0, prefix_tokens, 0))
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turns each pair of channels i and i + D / 2 of (B, H, N, D). These may be only the first N tokens."""
    x, table = upcast(x), table[:, : x.shape[-2]]
    halves = x.chunk(2, dim=-1)
    return x * table[0] + torch.cat([-halves[1], halves[0]], dim=-1) * table[1]
