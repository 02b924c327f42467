"""Skips an update whose loss or gradient norm stands out from the recent ones, by OLMo 2's rule."""

import math
from dataclasses import dataclass, field

import numpy as np

WINDOW = 128
LEAST = WINDOW // 2  # steps before it judges any


@dataclass
class SpikeGuard:
    deviations: float
    recent: list[list[float]] = field(default_factory=list)  # the loss and the gradient norm of each step
    skipped: int = 0

    def skips(self, loss: float, grad_norm: float) -> bool:
        """Judges a step and remembers it. A skipped one counts too, so that a lasting rise is soon let through."""
        if not math.isfinite(grad_norm):  # fp16's loss scaler deals with it
            return False
        values, recent = [loss, grad_norm], np.array(self.recent)
        is_spike = len(recent) >= LEAST and any(values > recent.mean(0) + self.deviations * recent.std(0, ddof=1))
        self.recent = [*self.recent, values][-WINDOW:]
        self.skipped += is_spike
        return is_spike
