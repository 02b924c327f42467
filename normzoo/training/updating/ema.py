"""An exponential moving average of a model's weights and statistics."""

import torch
from torch import Tensor, nn

from ...internals import foreach_lerp_
from ..distributed.sharding import local, split_like


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._model = model
        saved = model.state_dict()
        self._parameters = {key: value for key, value in model.named_parameters(remove_duplicate=False) if key in saved}
        buffers = model.named_buffers(remove_duplicate=False)
        self._buffer_keys = [key for key, value in buffers if key in saved and value.is_floating_point()]
        self.state: dict[str, Tensor] = {key: saved[key].clone() for key in (*self._parameters, *self._buffer_keys)}

    @torch.no_grad()
    def update(self, step: int, is_skipped: Tensor | None = None) -> None:
        # The decay ramps up from 0, so the initial weights never linger in a short run's average.
        decay = min(self.decay, (step - 1) / (step + 8))
        # Looked up each time: FSDP moves its shards, and a norm may assign its buffers anew.
        weights = list(map(local, [*self._parameters.values(), *map(self._model.get_buffer, self._buffer_keys)]))
        share = torch.full((), 1 - decay, device=weights[0].device)
        averages = list(map(local, self.state.values()))
        foreach_lerp_(averages, weights, share if is_skipped is None else share * ~is_skipped)

    def load(self, state: dict[str, Tensor]) -> None:
        for key, value in self.state.items():
            value.copy_(split_like(state[key], value))
