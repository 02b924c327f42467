"""Decides on the device which updates are not applied."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...data.uploads import upload
from ...internals import scaler_tensors
from ...stability.history import History, is_jump

SPIKE_WINDOW = 128
LEAST_WINDOW = SPIKE_WINDOW // 2  # steps before any is judged a spike
_JUMP_MARGIN = 1.001  # so that float32 misses no jump that the history will see


@dataclass
class SpikeGuard:
    """What OLMo 2's rule remembers. A skipped step counts too, so that a lasting rise is soon let through."""

    deviations: float
    recent: list[list[float]] = field(default_factory=list)  # the loss and the gradient norm of each step
    skipped: int = 0

    def add(self, loss: float, grad_norm: float, was_skipped: bool) -> None:
        if math.isfinite(grad_norm):  # fp16's loss scaler deals with the others
            self.recent = [*self.recent, [loss, grad_norm]][-SPIKE_WINDOW:]
            self.skipped += was_skipped


class StopFlag:
    """Is set by a loss or gradient that is not finite, by a spike or by a jump of the loss, and then stays set."""

    def __init__(
        self, device: torch.device, spikes: SpikeGuard | None, jumps: History | None = None, scaler: Any = None
    ) -> None:
        """Without `jumps` it lets those pass. With a `scaler` it leaves overflows to that."""
        self._is_set = torch.zeros((), dtype=torch.bool, device=device)
        self._spikes, self._jumps, self._scaler = spikes, jumps, scaler
        self._losses = upload(jumps.recent_losses if jumps else [], device, torch.float32)
        self._pairs = upload(spikes.recent if spikes else [], device, torch.float32).view(-1, 2)

    def judge(self, loss: Tensor, grad_norm: Tensor) -> tuple[Tensor, Tensor]:
        """Returns whether a step's numbers are usable, and the flag after it."""
        is_usable = grad_norm.isfinite()
        if self._scaler is not None:  # it overflows on purpose now and then. At a scale of 1 it is not to blame
            is_usable |= scaler_tensors(self._scaler)[0] > 1
        is_usable &= loss.isfinite()
        self._is_set = self._is_set | ~is_usable
        if self._jumps is not None:
            self._is_set |= is_jump(_JUMP_MARGIN * loss, self._losses.mean(), self._jumps.first_loss)
            self._losses = torch.cat([self._losses, loss[None]])[-self._jumps.recent_window :]
        if self._spikes is not None:
            pair, recent = torch.stack([loss, grad_norm]), self._pairs
            if len(recent) >= LEAST_WINDOW:
                limits = recent.mean(0) + self._spikes.deviations * recent.std(0)
                self._is_set |= (pair > limits).any() & grad_norm.isfinite()
            self._pairs = torch.cat([recent, pair[None]])[-SPIKE_WINDOW:]
        return is_usable, self._is_set
