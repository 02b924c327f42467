"""Finds the norms and gates of any model: the zoo's, torch's and timm's, with their layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import timm.layers.grn
from timm.models import mlp_mixer
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from ..internals import AnyBatchNorm, AnyInstanceNorm, all_children
from .layers.gates import gate_kind
from .layers.mlp import GlobalResponseNorm
from .layers.norm_factory import kind_of
from .layers.parts import part_kind

_CHANNELS_FIRST_TYPES = (AnyBatchNorm, AnyInstanceNorm, nn.GroupNorm, FrozenBatchNorm2d)
_KINDS: tuple[tuple[tuple[type, ...], str, tuple[str, ...]], ...] = (
    ((nn.LayerNorm,), "layernorm", ("channels",)),
    ((nn.RMSNorm, timm.layers.RmsNorm, timm.layers.RmsNorm2d), "rmsnorm", ("channels",)),
    ((timm.layers.SimpleNorm, timm.layers.SimpleNorm2d), "simplenorm", ("channels",)),
    ((AnyBatchNorm,), "batchnorm", ("batch", "tokens")),
    ((FrozenBatchNorm2d, timm.layers.FrozenBatchNormAct2d), "frozen-batchnorm", ()),
    ((nn.GroupNorm,), "groupnorm", ("tokens", "channels")),
    ((AnyInstanceNorm,), "instancenorm", ("tokens",)),
    ((mlp_mixer.Affine,), "affine", ()),
)
# GRN recalibrates channels inside an MLP; it does not stand where a norm would.
_NOT_NORMS = (GlobalResponseNorm, timm.layers.grn.GlobalResponseNorm)


@dataclass(frozen=True)
class FoundNorm:
    site: str
    module: nn.Module
    kind: str
    axes: tuple[str, ...] | None  # None where the norm does not say
    dim: int | None  # None where its width and layout cannot be told
    channels_first: bool = False

    def tensors(self) -> dict[str, Tensor]:
        """Returns its parameters and buffers, without those of an activation that timm has fused with it."""
        if isinstance(self.module, mlp_mixer.Affine):
            return {"weight": self.module.alpha, "bias": self.module.beta}
        state = self.module.state_dict(keep_vars=True).items()
        return {key: value for key, value in state if isinstance(value, Tensor) and not key.startswith("act.")}


def find_norms(model: nn.Module, prefix: str = "") -> Iterator[FoundNorm]:
    for name, module in all_children(model).items():
        if module is None or kind_of(module) == "none" or gate_kind(module):
            continue
        found = _identify(prefix + name, module)
        if found is not None:
            yield found
        else:
            yield from find_norms(module, f"{prefix}{name}.")


def batch_norms(model: nn.Module) -> list[AnyBatchNorm]:
    """Returns torch's BatchNorm layers, of any dimension, inside other norms too."""
    return [module for module in model.modules() if isinstance(module, AnyBatchNorm)]


def find_gates(model: nn.Module) -> Iterator[tuple[str, str, nn.Parameter]]:
    """Yields the site, kind and values of each parameter of a gate."""
    for site, module in model.named_modules():
        if kind := gate_kind(module):
            parameters = dict(module.named_parameters())
            for name, values in parameters.items():
                yield site if len(parameters) == 1 else f"{site}.{name}", kind, values
        elif isinstance(module, timm.layers.LayerScale | timm.layers.LayerScale2d):
            yield site, "layerscale", module.gamma
        elif type(module).__name__.endswith(("Block", "BlockClassAttn")):  # timm's CaiT and ConvNeXt
            for name, values in module.named_parameters(recurse=False):
                if name.startswith("gamma"):
                    yield f"{site}.{name}", "layerscale", values


def find_part_parameters(model: nn.Module) -> Iterator[tuple[str, str, str, nn.Parameter]]:
    """Yields the site, kind, name and values of each parameter of a residual scheme or an attention, but its norms'."""
    for site, module in model.named_modules():
        if kind := part_kind(module):
            of_norms = {values for norm in find_norms(module) for values in norm.module.parameters()}
            for name, values in module.named_parameters():
                if values not in of_norms:
                    yield site, kind, name, values


def _identify(site: str, module: nn.Module) -> FoundNorm | None:
    if kind := kind_of(module):
        return FoundNorm(site, module, kind, getattr(module, "axes", None), vars(module)["normzoo_site"]["dim"])
    for types, kind, axes in _KINDS:
        if isinstance(module, types):
            is_2d = any("2d" in ancestor.__name__.lower() for ancestor in type(module).__mro__)
            channels_first = is_2d or isinstance(module, _CHANNELS_FIRST_TYPES)
            return FoundNorm(site, module, kind, axes, _width(module), channels_first)
    owns_weights = next(module.parameters(recurse=False), None) is not None
    holds_layers = any(next(child.parameters(), None) is not None for child in module.children())
    name = type(module).__name__
    if "Norm" in name and owns_weights and not holds_layers and not isinstance(module, _NOT_NORMS):
        return FoundNorm(site, module, name, None, None)
    return None


def _width(module: nn.Module) -> int | None:
    shape = getattr(module, "normalized_shape", None)
    if shape is not None:
        return shape[0] if len(shape) == 1 else None
    if isinstance(module, nn.GroupNorm):
        return module.num_channels
    if isinstance(module, mlp_mixer.Affine):
        return module.alpha.numel()
    return getattr(module, "num_features", None) or len(module.get_buffer("running_mean"))
