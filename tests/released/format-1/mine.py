import torch

import normzoo


@normzoo.register_norm("released-gain")
class Gain(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1, 1, dim))

    def forward(self, x):
        return self.gain * torch.nn.functional.normalize(x, dim=-1)
