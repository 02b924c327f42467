"""Initial weights: a base distribution, then the rules that scale or zero parts of each branch."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn

from .design import Design
from .layers.norms import Norm, kind_of
from .layers.residual import Branch

Layer = nn.Linear | nn.Conv2d
_VALUE_PATH = ("v", "out", "fc1", "fc2")  # the weights that set the size of a branch's output


def truncated_normal(layer: Layer) -> None:
    trunc_normal_(layer.weight, std=0.02)
    _zero_bias(layer)


def xavier(layer: Layer) -> None:
    """Xavier-uniform on the weight seen as a matrix; a depthwise kernel has one output for each input."""
    fan_in = layer.weight[0].numel()
    _uniform(layer.weight, fan_in, fan_in if getattr(layer, "groups", 1) > 1 else len(layer.weight))
    _zero_bias(layer)


def zero(layer: Layer) -> None:
    nn.init.zeros_(layer.weight)
    _zero_bias(layer)


def _uniform(weight: Tensor, fan_in: int, fan_out: int) -> None:
    bound = math.sqrt(6 / (fan_in + fan_out))
    nn.init.uniform_(weight, -bound, bound)


def _zero_bias(layer: Layer) -> None:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _layers(module: nn.Module) -> Iterator[Layer]:
    """The linear and convolutional layers, apart from any inside a user's norm."""
    if isinstance(module, Layer):
        yield module
    elif kind_of(module) is None:
        for child in module.children():
            yield from _layers(child)


@torch.no_grad()
def initialize(
    model: nn.Module,
    design: Design,
    family_rule: Callable[[Layer], None],
    stem: nn.Conv2d,
    embeddings: Sequence[Tensor] = (),
) -> None:
    """Initialises every layer that `model` has so far. `embeddings` are its learned tokens and positions."""
    rule = family_rule if design.init == "default" else xavier
    for layer in _layers(model):
        rule(layer)
    for branch in model.modules():
        if isinstance(branch, Branch):
            _initialize_branch(branch, design, is_xavier=rule is xavier)
    if design.init == "t-fixup":
        scale = (9 * design.depth) ** -0.25
        stem.weight.mul_(scale)
        for embedding in embeddings:
            embedding.normal_(std=scale * embedding.shape[-1] ** -0.5)


def _initialize_branch(branch: Branch, design: Design, is_xavier: bool) -> None:
    layers = branch.layers()
    weights = {role: weight for layer in layers for role, weight in layer.items()}
    if is_xavier and branch.reads_context:
        # Separate q, k and v get the spread that they would have as one 3d × d matrix.
        for weight in layers[0].values():
            _uniform(weight, len(weight), 3 * len(weight))

    value_scale = 0.67 * design.depth**-0.25 if design.init == "t-fixup" else branch.slots.init_scale
    for role in weights.keys() & _VALUE_PATH:
        weights[role].mul_(value_scale)
    if design.init == "t-fixup" and "v" in weights:
        weights["v"].mul_(math.sqrt(2))  # T-Fixup starts from Xavier on v alone
    if design.init == "fixup":
        for weight in weights.values():  # q, k and v each count as a layer, as in the authors' code
            weight.mul_(design.branches ** (-1 / (2 * len(weights) - 2)))
        for weight in layers[-1].values():
            weight.zero_()

    gain = branch.after.gain() if isinstance(branch.after, Norm) else None
    if design.after_norm_init is not None and gain is not None:
        gain.mul_(design.after_norm_init)
