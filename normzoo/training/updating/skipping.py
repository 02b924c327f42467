"""Lets the device undo a step by itself, on a condition that the host has not read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...internals import foreach_copy_, forget_unscaling, fused_update_skipped_if, scaler_tensors
from ..distributed.sharding import local

SYNCHRONOUS_DEVICES: tuple[str, ...] = ("cpu",)  # where reading a result costs nothing


class Backup:
    """Copies of tensors, joined by dtype, so that any number of them take a few kernels."""

    def __init__(self, tensors: Callable[[], Sequence[Tensor]]) -> None:
        """`tensors` is asked again when they are restored, as a norm may assign its buffers anew."""
        self._tensors, self._joined = tensors, [_join(group) for group in _by_dtype(tensors())]

    def restore(self, only_if: Tensor | None = None) -> None:
        for group, before in zip(_by_dtype(self._tensors()), self._joined, strict=True):
            values = before if only_if is None else torch.where(only_if, before, _join(group))
            parts = values.split([tensor.numel() for tensor in group])
            foreach_copy_(group, [part.view_as(tensor) for part, tensor in zip(parts, group, strict=True)])


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(local(tensor.detach()))
    return list(groups.values())


def _join(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Returns false where reading a condition is free, and for an optimiser with a state that cannot be restored."""
    return optimizer.param_groups[0]["params"][0].device.type not in SYNCHRONOUS_DEVICES and all(
        isinstance(slots, dict) and all(isinstance(value, Tensor | int | float) for value in slots.values())
        for slots in optimizer.state.values()
    )


def run_unless(
    condition: Tensor, apply: Callable[[], None], optimizer: Optimizer, scaler: Any, buffers: Backup
) -> Callable[[], None]:
    """Runs the optimiser's step. If the condition holds, the model, the optimiser and the scaler stay as they were.

    An optimiser may also count its steps on the host. This returns the function that takes those counts back.
    """
    if not can_skip_on_device(optimizer):
        if condition:
            buffers.restore()
            forget_unscaling(scaler)
        else:
            apply()
        return lambda: None

    buffers.restore(only_if=condition)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    on_device, device = weights + scaler_tensors(scaler), weights[0].device

    def saved(slots: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: value for name, value in slots.items() if isinstance(value, Tensor)}
        on_device.extend(value for value in tensors.values() if value.device == device)
        return slots | {name: value.clone() for name, value in tensors.items() if value.device != device}

    is_fused = scaler is None and all(group.get("fused") for group in optimizer.param_groups)
    groups = [saved(group) for group in optimizer.param_groups]
    state = dict(optimizer.state) if is_fused else {weight: saved(slots) for weight, slots in optimizer.state.items()}

    def rewind() -> None:
        optimizer.param_groups[:] = groups
        optimizer.state.clear()
        optimizer.state.update(state)

    if is_fused:  # its kernel takes the condition, so nothing need be copied
        with fused_update_skipped_if(condition, optimizer):
            apply()
    else:
        backup = Backup(lambda: on_device)
        apply()
        backup.restore(only_if=condition)
    return rewind
