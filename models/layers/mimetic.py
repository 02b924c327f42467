"""Mimetic initialisation (Trockman and Kolter, 2023): attention that starts as trained attention looks."""

from typing import Any

import torch
from torch import Tensor

from ...errors import RefusedCombinationError
from .conditioning import sincos_positions

QUERY_KEY = (0.7, 0.7)  # the weights of the noise and of the identity in the product
VALUE_OUTPUT = (0.4, -0.4)


def _factors(like: Tensor, noise: float, identity: float, rank: int) -> tuple[Tensor, Tensor]:
    """Returns A and B, each (rank, d), with AᵀB as near as it can be to noise · Z + identity · I."""
    dim = like.shape[1]
    product = noise * torch.randn(dim, dim, device=like.device) / dim**0.5
    left, values, right = torch.linalg.svd(product + identity * torch.eye(dim, device=like.device))
    roots = values[:rank, None].sqrt()
    return roots * left.T[:rank], roots * right[:rank]


@torch.no_grad()
def initialize_mimetically(model: Any) -> None:
    """Sets a transformer's self-attention, and starts its learned positions as sines and cosines."""
    if model.embed_dim % 4:
        raise RefusedCombinationError(
            f"init='mimetic' needs an embed_dim that 4 divides for its positions, not {model.embed_dim}.", "init"
        )
    if model.pos_embed.is_meta:
        return
    positions = sincos_positions(model.embed_dim, *model.patch_embed.grid_size)
    model.pos_embed[:, -positions.shape[1] :] = positions
    for attention in (block.attn for block in model.blocks):
        weights = {part: weight for layer in attention.layers() for part, weight in layer.items()}
        for q, k in zip(*(weights[part].split(attention.head_dim) for part in "qk"), strict=True):
            q[:], k[:] = _factors(q, *QUERY_KEY, rank=attention.head_dim)
        v, out = _factors(weights["v"], *VALUE_OUTPUT, rank=model.embed_dim)
        weights["v"].copy_(v * attention.slots.init_scale)
        weights["out"].copy_(out.T * attention.slots.init_scale)
