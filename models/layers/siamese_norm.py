"""SiameseNorm (Li et al., 2026): a post-norm stream X and a pre-norm stream Y, which share their branches."""

import torch
from torch import Tensor, nn

from .connections import Connection, ConnectionSite, Function, register_residual

Pair = tuple[Tensor, Tensor]


class BothStreams(nn.Module):
    """N(X) + N(Y)"""

    def __init__(self, site: ConnectionSite) -> None:
        super().__init__()
        self.post, self.pre = site.make_norm(), site.make_norm()

    def forward(self, streams: Pair) -> Tensor:
        return self.post(streams[0]) + self.pre(streams[1])


@register_residual("siamese")
class Siamese(Connection):
    """X ← N(X); z = F(X + N(Y)); X += z / √(2l); Y += z"""

    damping: Tensor

    def __init__(self, site: ConnectionSite) -> None:
        super().__init__(site)
        self.post, self.pre = site.make_norm(), site.make_norm()
        # A tensor, so that the blocks share one compiled graph.
        self.register_buffer("damping", torch.full((1,), (2 * site.index) ** -0.5))

    def expand(self, x: Tensor) -> Pair:
        return x, x

    def forward(self, streams: Pair, branch: Function) -> Pair:
        x, y = self.post(streams[0]), streams[1]
        update = branch(x + self.pre(y))
        return x + update * self.damping, y + update

    def reduce(self, streams: Pair) -> Tensor:
        return streams[1]  # the one that can grow

    def final_read(self, site: ConnectionSite) -> nn.Module:
        return BothStreams(site)
