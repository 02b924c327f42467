"""timm's Muon in few operator calls: it takes one matrix at a time, and this takes all of one shape together."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.optim import muon
from torch import Tensor

from ...internals import foreach_add_, foreach_copy_, foreach_mul_, newton_schulz_coefficients


def _batched_muon(
    weights: list[Tensor], gradients: list[Tensor], momenta: list[Tensor], *, lr: float, momentum: float, **group: Any
) -> None:
    """Has the arguments of timm's `muon`, and its default `conv_mode`."""
    coefficients = newton_schulz_coefficients(group["ns_coefficients"])
    options = {name: group[name] for name in ("eps", "safety_factor", "scale_eps")}
    by_shape: dict[torch.Size, list[tuple[Tensor, Tensor, Tensor]]] = {}
    for tensors in zip(weights, gradients, momenta, strict=True):
        by_shape.setdefault(tensors[0].shape, []).append(tensors)
    foreach_mul_(weights, 1 - lr * group["weight_decay"])
    for alike in by_shape.values():
        own_weights, own_gradients, own_momenta = map(list, zip(*alike, strict=True))
        gradient = torch.stack(own_gradients)
        average = torch.stack(own_momenta).lerp_(gradient, 1 - momentum)
        foreach_copy_(own_momenta, average.unbind())
        update = (gradient.lerp_(average, momentum) if group["nesterov"] else average).flatten(2)
        update = muon.zeropower_via_newtonschulz(update, group["ns_steps"], coefficients, **options)
        scale = muon.get_lr_scale(update.shape, group["adjust_lr_fn"])
        foreach_add_(own_weights, gradient.copy_(update.reshape_as(gradient)).unbind(), alpha=-lr * scale)


def _on_all_tensors_at_once(update: Callable[..., None]) -> Callable[..., None]:
    return lambda *tensors, **options: update(*tensors, **options | {"foreach": True})


@contextlib.contextmanager
def quick_muon(is_sharded: bool, in_fp32: bool) -> Iterator[None]:
    """timm has no option for either. Its bf16 is nine times slower than fp32 on a CPU without bf16."""
    parts: dict[str, Any] = {}
    if not is_sharded:
        parts = {name: _on_all_tensors_at_once(getattr(muon, name)) for name in ("adamw", "nadamw")}
        parts["muon"] = _batched_muon
    if in_fp32:
        parts["zeropower_via_newtonschulz"] = functools.partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    timms = {name: getattr(muon, name) for name in parts}
    vars(muon).update(parts)
    try:
        yield
    finally:
        vars(muon).update(timms)
