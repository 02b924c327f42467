"""An exponential moving average of a model's state."""

import torch
from torch import Tensor, nn


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._live = model.state_dict()  # shares memory with the model
        self.state: dict[str, Tensor] = {key: value.clone() for key, value in self._live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay ramps up from 0, so the initial weights never linger in a short run's average.
        decay = min(self.decay, (step - 1) / (step + 8))
        averaged = [key for key, value in self.state.items() if value.is_floating_point()]
        torch._foreach_lerp_([self.state[key] for key in averaged], [self._live[key] for key in averaged], 1 - decay)
        for key in self.state.keys() - averaged:
            self.state[key].copy_(self._live[key])

    def load(self, state: dict[str, Tensor]) -> None:
        for key, value in self.state.items():
            value.copy_(state[key])
