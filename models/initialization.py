"""Initial weights: a base distribution, then the init's function, then the placement's scale.

With `base_width` each weight first gets the spread that it has in the base, and is then divided by the root of its
inputs' growth.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn

from .base_size import Growth
from .design import Design
from .layers.gates import gate_kind
from .layers.inits import INITS, VALUE_PATH, WeightInfo, WeightRole
from .layers.norm_factory import kind_of
from .layers.norms import Norm
from .layers.parts import part_kind
from .layers.residual import Block, Branch
from .layers.spectral import spectral_layers

Layer = nn.Linear | nn.Conv2d
Ends = Mapping[nn.Module, WeightRole]  # the roles of the layers that are not hidden
DEFAULT_STD = 0.02
_TRIAL_VALUES = 2**16


def truncated_normal(layer: Layer, std: float) -> None:
    if not layer.weight.is_meta:  # there it draws nothing, slowly
        trunc_normal_(layer.weight, std=std)
    _zero_bias(layer)


def xavier(layer: Layer, growth: Growth) -> None:
    """Draws Xavier-uniform weights, as a matrix. A depthwise kernel has one output for each input."""
    fan_in = layer.weight[0].numel() / growth.inputs
    _uniform(layer.weight, fan_in, fan_in if _is_depthwise(layer) else len(layer.weight) / growth.outputs)
    _zero_bias(layer)


def zero(layer: Layer) -> None:
    nn.init.zeros_(layer.weight)
    _zero_bias(layer)


def _uniform(weight: Tensor, fan_in: float, fan_out: float) -> None:
    bound = math.sqrt(6 / (fan_in + fan_out))
    nn.init.uniform_(weight, -bound, bound)


def _zero_bias(layer: Layer) -> None:
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _is_depthwise(layer: Layer) -> bool:
    return getattr(layer, "groups", 1) > 1


def growth_of(layer: Layer, design: Design, ends: Ends) -> Growth:
    ratios, role = design.ratios, ends.get(layer, "hidden")
    if not getattr(layer, "mixes_channels", True):
        return Growth(ratios.heads, ratios.heads)
    if getattr(layer, "has_an_output_a_head", False):
        return Growth(ratios.heads, ratios.width)
    has_fixed_inputs = role == "input" or _is_depthwise(layer) or getattr(layer, "has_fixed_inputs", False)
    return Growth(1.0 if role == "output" else ratios.width, 1.0 if has_fixed_inputs else ratios.width)


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, Layer]]:
    """Yields the linear and convolutional layers with their names, apart from any inside a plug-in."""
    if isinstance(module, Layer):
        yield name, module
    elif not (kind_of(module) or gate_kind(module) or part_kind(module)):
        for child_name, child in module.named_children():
            yield from _layers(child, f"{name}.{child_name}".lstrip("."))


@torch.no_grad()
def draw_weights(
    model: nn.Module, design: Design, ends: Ends, family_rule: Callable[[Layer, float], None] | None
) -> None:
    """Draws every layer that the model has so far, by the family's rule and a deviation. None stands for Xavier's."""
    if family_rule is not None and not INITS[design.init].from_xavier:
        for _, layer in _layers(model):
            family_rule(layer, design.init_std or DEFAULT_STD)
        return
    for _, layer in _layers(model):
        xavier(layer, growth_of(layer, design, ends))
    for branch in model.modules():
        if isinstance(branch, Branch) and branch.reads_context:
            # Separate q, k and v get the spread that they would have as one 3d × d matrix.
            for weight in branch.layers()[0].values():
                _uniform(weight, len(weight) / design.ratios.width, 3 * len(weight) / design.ratios.width)


def describe_weight(weight: Tensor, design: Design, role: WeightRole, part: str, index: int) -> WeightInfo:
    return WeightInfo(role, part, *_fans(weight.shape, role), index, design.depth, design.branches)


def _fans(shape: Sequence[int], role: WeightRole) -> tuple[int, int]:
    kernel = math.prod(shape[2:])
    return (shape[-1], shape[-1]) if role == "embedding" else (shape[1] * kernel, shape[0] * kernel)


class InitAtBaseScale:
    """Calls the init's function on a weight, and corrects for how that function depends on the width.

    A user's function may read the fans, the weight's shape or neither, so it is tried at both sizes.
    """

    def __init__(self, design: Design) -> None:
        self.function = INITS[design.init].apply
        self._corrections: dict[tuple[object, ...], float] = {}

    @torch.no_grad()
    def __call__(self, weight: Tensor, info: WeightInfo, growth: Growth) -> None:
        self.function(weight, info)
        if growth == Growth() or weight.is_meta:
            return
        key = (info.role, re.sub(r"\d+\.", "", info.part), weight.shape)
        if correction := self._corrections.get(key) or self._correction(weight.shape, info, growth):
            self._corrections[key] = correction
            weight.mul_(correction * (1 if info.role == "output" else growth.inputs**-0.5))

    def _correction(self, shape: Sequence[int], info: WeightInfo, growth: Growth) -> float | None:
        """Returns the spread that the function leaves in the base over that which it leaves here, unless that is 0."""
        base = list(shape)
        for axis, ratio in zip((-1,) if info.role == "embedding" else (0, 1), growth, strict=False):
            base[axis] = max(1, round(base[axis] / ratio))
        fan_in, fan_out = _fans(base, info.role)
        own = self._spread(shape, info)
        return self._spread(base, replace(info, fan_in=fan_in, fan_out=fan_out)) / own if own else None

    def _spread(self, shape: Sequence[int], info: WeightInfo) -> float:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            trials = torch.randn(min(256, math.ceil(_TRIAL_VALUES / math.prod(shape))), *shape)
            trials *= DEFAULT_STD / trials.square().mean().sqrt()
            for weight in trials:
                self.function(weight, info)
        return trials.square().mean().sqrt().item()


@torch.no_grad()
def apply_init(model: nn.Module, design: Design, ends: Ends, embeddings: Mapping[str, Tensor | None]) -> None:
    """Hands each weight to the init's function."""
    change, seen, index = InitAtBaseScale(design), set(), 1
    block_of = {layer: block for block in model.modules() if isinstance(block, Block) for layer in block.modules()}
    for branch in model.modules():
        if isinstance(branch, Branch):
            _apply_to_branch(branch, design, block_of[branch].index, change)
            seen |= {layer for _, layer in _layers(branch) if not getattr(layer, "is_side_layer", False)}
    for name, layer in _layers(model):
        own_index = block_of[layer].index if layer in block_of else min(index, design.depth)
        index = own_index + (layer in block_of)
        if layer not in seen:
            role = ends.get(layer, "hidden")
            change(
                layer.weight,
                describe_weight(layer.weight, design, role, name, own_index),
                growth_of(layer, design, ends),
            )
    for name, embedding in embeddings.items():
        if embedding is not None:
            change(embedding, describe_weight(embedding, design, "embedding", name, 1), Growth(design.ratios.width))
    if (for_attention := INITS[design.init].for_attention) is not None:
        for_attention(model)
    for layer in spectral_layers(model).values():
        layer.start_from_weight()


def _apply_to_branch(branch: Branch, design: Design, index: int, change: InitAtBaseScale) -> None:
    layers, ratio = branch.layers(), design.ratios.width
    weights = {part: weight for layer in layers for part, weight in layer.items()}
    for part, weight in weights.items():
        info = describe_weight(weight, design, "hidden", part, index)
        info = replace(info, branch_size=len(weights), ends_branch=part in layers[-1])
        change(weight, info, Growth(ratio, 1.0 if part == "dw" else ratio))
        if part in VALUE_PATH:
            weight.mul_(branch.slots.init_scale)
    gain = branch.after.gain() if isinstance(branch.after, Norm) else None
    if design.after_norm_init is not None and gain is not None:
        gain.mul_(design.after_norm_init)
