"""σReparam (Zhai et al., 2023): a weight is g W / σ(W), with a learned scalar g."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import outside_autocast, upcast

SETTLING_STEPS = 50


def _power_step(weight: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Returns better estimates of the first left and right singular vectors, from one of the right."""
    v = F.normalize(weight @ u.type_as(weight), dim=0)
    return v, F.normalize(weight.T @ v, dim=0)


@torch.fx.wrap
def _reparametrized(weight: Tensor, gain: Tensor, stored_u: Tensor, stores: bool) -> Tensor:
    with outside_autocast(weight):
        wide = upcast(weight)
        v, u = _power_step(wide.detach(), stored_u)
        if stores:
            stored_u.copy_(u)
        return (wide * (gain / (v @ (wide @ u)))).type_as(weight)


class SpectralLinear(nn.Linear):
    """Each pass takes one step of the power iteration, and keeps it in training mode."""

    u: Tensor

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("u", torch.ones(in_features))

    @torch.no_grad()
    def start_from_weight(self) -> None:
        """Sets g to σ(W), so that the layer is the plain one."""
        if not self.weight.is_meta:
            _, values, right_vectors = torch.linalg.svd(upcast(self.weight), full_matrices=False)
            self.gain.copy_(values[0])
            self.u.copy_(right_vectors[0])

    @torch.no_grad()
    def settled_u(self, weight: Tensor) -> Tensor:
        """Returns u for weights that are near its own, as their moving average is."""
        u = self.u.to(weight.device)
        for _ in range(SETTLING_STEPS):
            _, u = _power_step(weight, u)
        return u

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, _reparametrized(self.weight, self.gain, self.u, self.training), self.bias)


def spectral_layers(module: nn.Module) -> dict[str, SpectralLinear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, SpectralLinear)}


class _Rewinding:
    """A context in which the layers have the u that they had when it was made."""

    def __init__(self, block: nn.Module) -> None:
        self._earlier = {layer: layer.u.clone() for layer in spectral_layers(block).values()}

    def __enter__(self) -> None:
        self._current = {layer: layer.u for layer in self._earlier}
        for layer, u in self._earlier.items():
            layer.u = u.clone()

    def __exit__(self, *error: object) -> None:
        for layer, u in self._current.items():
            layer.u = u


def checkpoint_contexts(block: nn.Module) -> tuple[Any, Any]:
    """Returns contexts for gradient checkpointing, under which a block's second pass repeats its first."""
    return contextlib.nullcontext(), _Rewinding(block)
