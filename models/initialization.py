"""Initial weights: a base distribution, then the init's function, then the placement's scale."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn

from .design import Design
from .layers.gates import gate_kind
from .layers.inits import INITS, VALUE_PATH, WeightInfo, WeightRole
from .layers.norms import Norm, kind_of
from .layers.residual import Block, Branch

Layer = nn.Linear | nn.Conv2d
DEFAULT_STD = 0.02


def truncated_normal(layer: Layer, std: float) -> None:
    trunc_normal_(layer.weight, std=std)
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


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, Layer]]:
    """Yields the linear and convolutional layers with their names, apart from any inside a user's norm or gate."""
    if isinstance(module, Layer):
        yield name, module
    elif kind_of(module) is None and gate_kind(module) is None:
        for child_name, child in module.named_children():
            yield from _layers(child, f"{name}.{child_name}".lstrip("."))


@torch.no_grad()
def draw_base_weights(model: nn.Module, design: Design, family_rule: Callable[[Layer, float], None] | None) -> None:
    """Draws every layer that the model has so far, by the family's rule and a deviation. None stands for Xavier's."""
    if family_rule is not None and not INITS[design.init].from_xavier:
        for _, layer in _layers(model):
            family_rule(layer, design.init_std or DEFAULT_STD)
        return
    for _, layer in _layers(model):
        xavier(layer)
    for branch in model.modules():
        if isinstance(branch, Branch) and branch.reads_context:
            # Separate q, k and v get the spread that they would have as one 3d × d matrix.
            for weight in branch.layers()[0].values():
                _uniform(weight, len(weight), 3 * len(weight))


def describe_weight(weight: Tensor, design: Design, role: WeightRole, part: str, index: int) -> WeightInfo:
    fans = [weight.shape[-1]] * 2 if role == "embedding" else [weight[0].numel(), weight[:, 0].numel()]
    return WeightInfo(role, part, fans[0], fans[1], index, design.depth, design.branches)


@torch.no_grad()
def apply_init(
    model: nn.Module, design: Design, ends: Mapping[nn.Module, WeightRole], embeddings: Mapping[str, Tensor | None]
) -> None:
    """Hands each weight to the init's function. `ends` has the roles of the layers that are not hidden."""
    change, seen, index = INITS[design.init].plugin, set(), 1
    block_of = {layer: block for block in model.modules() if isinstance(block, Block) for layer in block.modules()}
    for branch in model.modules():
        if isinstance(branch, Branch):
            _apply_to_branch(branch, design, block_of[branch].index)
            seen |= {layer for _, layer in _layers(branch) if getattr(layer, "mixes_channels", True)}
    for name, layer in _layers(model):
        own_index = block_of[layer].index if layer in block_of else min(index, design.depth)
        index = own_index + (layer in block_of)
        if layer not in seen:
            role = ends.get(layer, "hidden")
            change(layer.weight, describe_weight(layer.weight, design, role, name, own_index))
    for name, embedding in embeddings.items():
        if embedding is not None:
            change(embedding, describe_weight(embedding, design, "embedding", name, 1))


def _apply_to_branch(branch: Branch, design: Design, index: int) -> None:
    layers = branch.layers()
    weights = {part: weight for layer in layers for part, weight in layer.items()}
    for part, weight in weights.items():
        info = describe_weight(weight, design, "hidden", part, index)
        INITS[design.init].plugin(weight, replace(info, branch_size=len(weights), ends_branch=part in layers[-1]))
        if part in VALUE_PATH:
            weight.mul_(branch.slots.init_scale)
    gain = branch.after.gain() if isinstance(branch.after, Norm) else None
    if design.after_norm_init is not None and gain is not None:
        gain.mul_(design.after_norm_init)
