"""Gates: learned factors on a branch's output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..names import Registry


@dataclass(frozen=True)
class GateKind:
    summary: str
    auto_init: Callable[[int], float] | None = None  # from the depth; None where there is no gate
    per_channel: bool = False
    per_block: bool = False  # one gate that a block's branches share


def _layerscale_init(depth: int) -> float:
    return 0.1 if depth <= 18 else 1e-5 if depth <= 24 else 1e-6


GATES: Registry[GateKind] = Registry("gate")
GATES.add("none", GateKind("no gate"))
GATES.add("layerscale", GateKind("a factor for each channel", _layerscale_init, per_channel=True))
GATES.add("rezero", GateKind("a scalar for each block", lambda depth: 0.0, per_block=True))
GATES.add("skipinit", GateKind("a scalar for each branch", lambda depth: 0.0))
GATES.seal()


class Gate(nn.Module):
    def __init__(self, kind: str, dim: int, init: float) -> None:
        super().__init__()
        self.kind = kind
        self.weight = nn.Parameter(torch.full((dim if GATES[kind].per_channel else 1,), init))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight

    def extra_repr(self) -> str:
        return self.kind
