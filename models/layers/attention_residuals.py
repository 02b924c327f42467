"""Attention residuals (Kimi Team, 2026): each sublayer attends over the outputs of the earlier ones."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .connections import ROUTING_EPS, Connection, ConnectionSite, Function, Scorer, register_residual
from .precision import upcast

Sources = tuple[Tensor, ...]  # not stacked, which would keep a copy of each for every later sublayer


class DepthAttention(nn.Module):
    """Σᵢ pᵢ vᵢ, with p = softmaxᵢ(w · RMSNorm(vᵢ)) for each token."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.gain = nn.Parameter(torch.ones(dim))
        self.query = Scorer(dim, 1)

    def forward(self, sources: Sources) -> Tensor:
        query = self.query.weight * self.gain
        # The score is divided by the RMS, and not the source, of which the backward pass would keep a copy.
        scores = [
            upcast(source * query).sum(dim=-1, keepdim=True)
            * (upcast(source).square().mean(dim=-1, keepdim=True) + ROUTING_EPS).rsqrt()
            for source in sources
        ]
        shares = F.softmax(torch.stack(scores), dim=0).type_as(sources[0])
        return functools.reduce(torch.add, [shares[index] * source for index, source in enumerate(sources)])


@register_residual("attn-residuals")
class AttentionResidual(Connection):
    """Attention over the embedding and each earlier branch's output, or the sums of `residual_groups` groups."""

    def __init__(self, site: ConnectionSite, groups: int | None = None) -> None:
        super().__init__(site)
        self.opens_group = site.position % math.ceil(site.count / (groups or site.count)) == 0
        self.attention = DepthAttention(site.dim) if site.position else None  # the first has one source

    def expand(self, x: Tensor) -> Sources:
        return (x,)

    def forward(self, streams: Sources, branch: Function) -> Sources:
        update = branch(streams[0] if self.attention is None else self.attention(streams)).type_as(streams[0])
        return (*streams, update) if self.opens_group else (*streams[:-1], streams[-1] + update)

    def reduce(self, streams: Sources) -> Tensor:
        return functools.reduce(torch.add, streams)

    def final_read(self, site: ConnectionSite) -> nn.Module:
        return DepthAttention(site.dim)
