"""An exponential moving average of a model's state."""

import torch
from torch import Tensor, nn

from .sharding import local, split_like


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        live = model.state_dict()  # shares memory with the model
        self.state: dict[str, Tensor] = {key: value.clone() for key, value in live.items()}
        pairs = [(local(self.state[key]), local(value)) for key, value in live.items()]
        self._averaged = [pair for pair in pairs if pair[0].is_floating_point()]
        self._copied = [pair for pair in pairs if not pair[0].is_floating_point()]

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay ramps up from 0, so the initial weights never linger in a short run's average.
        decay = min(self.decay, (step - 1) / (step + 8))
        averages, weights = zip(*self._averaged, strict=True)
        torch._foreach_lerp_(list(averages), list(weights), 1 - decay)
        for copy, value in self._copied:
            copy.copy_(value)

    def load(self, state: dict[str, Tensor]) -> None:
        for key, value in self.state.items():
            value.copy_(split_like(state[key], value))
