"""The two ends of a stack: what happens to the embeddings, and the classifier."""

import math

import torch
import torch.nn.functional as F
from timm.layers import trunc_normal_
from torch import Tensor, nn

from ..design import Design
from ..initialization import DEFAULT_STD, describe_weight
from .inits import INITS
from .norms import upcast


class UnitLength(nn.Module):
    """FixNorm's input side."""

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(upcast(x), dim=-1).type_as(x)


class CosineClassifier(nn.Module):
    """FixNorm's output side: g cos(w, x), with a learned scalar g that starts at √d.

    It is no `nn.Linear`, or peft would merge an adapter into its weight, which changes the function.
    """

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__()
        self.in_features, self.out_features = dim, num_classes
        self.weight = nn.Linear(dim, num_classes, bias=False).weight
        self.bias: Tensor | None = None
        self.g = nn.Parameter(torch.full((1,), math.sqrt(dim)))

    def forward(self, input: Tensor) -> Tensor:
        directions = F.normalize(upcast(input), dim=-1).type_as(input)
        return F.linear(directions, F.normalize(self.weight, dim=-1)) * self.g


def create_classifier(design: Design, dim: int, num_classes: int) -> nn.Module:
    """A classifier, initialised as the design says."""
    if num_classes == 0:
        return nn.Identity()
    head = CosineClassifier(dim, num_classes) if design.fixnorm else nn.Linear(dim, num_classes)
    if INITS[design.init].from_xavier:
        nn.init.xavier_uniform_(head.weight)
    else:
        trunc_normal_(head.weight, std=design.init_std or DEFAULT_STD)
    with torch.no_grad():
        INITS[design.init].plugin(head.weight, describe_weight(head.weight, design, "output", "head", design.depth))
    if head.bias is not None:
        nn.init.zeros_(head.bias)
    return head
