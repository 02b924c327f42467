"""The two ends of a stack: what happens to the embeddings, and the classifier."""

import math

import torch
import torch.nn.functional as F
from timm.layers import trunc_normal_
from torch import Tensor, nn

from ..base_size import Growth, Ratios
from ..design import Design
from ..initialization import DEFAULT_STD, InitAtBaseScale, describe_weight
from .inits import INITS
from .precision import upcast


class UnitLength(nn.Module):
    """FixNorm's input side. Its entries have the size that a unit vector's have in the base."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.length = math.sqrt(design.ratios.width)

    def forward(self, x: Tensor) -> Tensor:
        directions = F.normalize(upcast(x), dim=-1)
        return (directions if self.length == 1 else directions * self.length).type_as(x)


def scale_readout(x: Tensor, ratios: Ratios) -> Tensor:
    """Returns the output layer's input, divided by the ratio of the widths."""
    return x if ratios.width == 1 else x / ratios.width


class CosineClassifier(nn.Module):
    """FixNorm's output side: g cos(w, x), with a learned scalar g that starts at the base's √d.

    It is no `nn.Linear`, or peft would merge an adapter into its weight, which changes the function.
    """

    def __init__(self, dim: int, num_classes: int, base_dim: float) -> None:
        super().__init__()
        self.in_features, self.out_features = dim, num_classes
        self.weight = nn.Linear(dim, num_classes, bias=False).weight
        self.bias: Tensor | None = None
        self.g = nn.Parameter(torch.full((1,), math.sqrt(base_dim)))

    def forward(self, input: Tensor) -> Tensor:
        directions = F.normalize(upcast(input), dim=-1).type_as(input)
        return F.linear(directions, F.normalize(self.weight, dim=-1)) * self.g


def create_classifier(design: Design, dim: int, num_classes: int) -> nn.Module:
    """Returns a classifier, initialised as the design says."""
    if num_classes == 0:
        return nn.Identity()
    base_dim = dim / design.ratios.width
    head = CosineClassifier(dim, num_classes, base_dim) if design.fixnorm else nn.Linear(dim, num_classes)
    if INITS[design.init].from_xavier:
        nn.init.xavier_uniform_(head.weight, gain=math.sqrt((dim + num_classes) / (base_dim + num_classes)))
    else:
        trunc_normal_(head.weight, std=design.init_std or DEFAULT_STD)
    info = describe_weight(head.weight, design, "output", "head", design.depth)
    InitAtBaseScale(design)(head.weight, info, Growth(inputs=design.ratios.width))
    if head.bias is not None:
        nn.init.zeros_(head.bias)
    return head
