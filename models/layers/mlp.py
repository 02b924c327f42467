"""Feed-forward branches: the transformer's MLP and ConvNeXt's convolution with its MLP."""

import math

import torch
import torch.nn.functional as F
from timm.layers import get_act_layer
from torch import Tensor, nn

from ...errors import OptionError, RefusedCombinationError
from .depthwise import DepthwiseConv
from .precision import upcast
from .residual import BlockPlan, Branch


def _hidden_width(plan: BlockPlan, mlp_ratio: float) -> int:
    dim = plan.dim
    if int(dim * mlp_ratio) < 1:
        raise RefusedCombinationError(f"mlp_ratio={mlp_ratio} leaves no hidden unit at a width of {dim}.", "mlp_ratio")
    hidden = int(dim * mlp_ratio)
    return 8 * math.ceil(max(1, hidden * 2 // 3) / 8) if plan.design.swiglu else hidden  # as many weights as without


def activation(name: str) -> nn.Module:
    try:
        return get_act_layer(name)()
    except (KeyError, TypeError):
        raise OptionError(
            f"Unknown act_layer {name!r}; use a name of timm's, such as 'gelu' or 'relu'.", "act_layer"
        ) from None


class SwiGLU(nn.Module):
    """SiLU of the first half of the channels, times the second."""

    def forward(self, x: Tensor) -> Tensor:
        halves = x.chunk(2, dim=-1)
        return F.silu(halves[0]) * halves[1]


def _first_layer(plan: BlockPlan, hidden: int, act_layer: str) -> tuple[nn.Linear, nn.Module]:
    """Returns the layer that widens, and its activation."""
    if not plan.design.swiglu:
        return plan.linear(plan.dim, hidden), activation(act_layer)
    if act_layer not in ("silu", "gelu", "gelu_tanh"):  # the families' defaults
        raise RefusedCombinationError(f"swiglu takes the place of act_layer={act_layer!r}.", "swiglu", "act_layer")
    return plan.linear(plan.dim, 2 * hidden), SwiGLU()


def _first_weights(fc1: nn.Linear, act: nn.Module) -> dict[str, Tensor]:
    half = len(fc1.weight) // 2
    return {"fc_gate": fc1.weight[:half], "fc1": fc1.weight[half:]} if isinstance(act, SwiGLU) else {"fc1": fc1.weight}


class Mlp(Branch):
    role = "mlp"

    def __init__(self, plan: BlockPlan, mlp_ratio: float, act_layer: str, drop: float) -> None:
        hidden = _hidden_width(plan, mlp_ratio)
        super().__init__(plan, hidden)
        self.fc1, self.act = _first_layer(plan, hidden, act_layer)
        self.drop = nn.Dropout(drop)
        self.fc2 = plan.linear(hidden, plan.dim)
        self.fc1_bias, self.act_bias, self.fc2_bias = (plan.fixup_bias() for _ in range(3))

    def layers(self) -> list[dict[str, Tensor]]:
        return [_first_weights(self.fc1, self.act), {"fc2": self.fc2.weight}]

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.drop(self.act(self.act_bias(self.fc1(self.fc1_bias(x)))))
        return self.drop(self.fc2(self.fc2_bias(self.inner(hidden))))


class GlobalResponseNorm(nn.Module):
    """ConvNeXt V2's GRN on (B, H, W, C). It starts as the identity."""

    eps = 1e-6

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(dim))
        self.bias = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        response = torch.linalg.vector_norm(upcast(x), dim=(1, 2), keepdim=True)
        relative = response / (response.mean(dim=-1, keepdim=True) + self.eps)
        return torch.addcmul(self.bias, x, 1 + self.weight * relative).type_as(x)


class ConvMlp(Branch):
    """A depthwise convolution, the `inner` slot, and an MLP, on (B, H, W, C)."""

    role = "conv"

    def __init__(self, plan: BlockPlan, kernel_size: int, mlp_ratio: float, act_layer: str, dilation: int = 1) -> None:
        super().__init__(plan, plan.dim)
        if kernel_size % 2 == 0:
            raise OptionError(
                f"kernel_sizes must be odd, to keep the size of the map; got {kernel_size}.", "kernel_sizes"
            )
        hidden = _hidden_width(plan, mlp_ratio)
        self.dw = DepthwiseConv(plan.dim, kernel_size, dilation)
        self.fc1, self.act = _first_layer(plan, hidden, act_layer)
        self.grn = GlobalResponseNorm(hidden) if plan.design.grn else nn.Identity()
        self.fc2 = plan.linear(hidden, plan.dim)
        self.dw_bias, self.fc1_bias, self.act_bias, self.fc2_bias = (plan.fixup_bias() for _ in range(4))

    def layers(self) -> list[dict[str, Tensor]]:
        return [{"dw": self.dw.weight}, _first_weights(self.fc1, self.act), {"fc2": self.fc2.weight}]

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.dw(self.dw_bias(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        hidden = self.act(self.act_bias(self.fc1(self.fc1_bias(self.inner(mixed)))))
        return self.fc2(self.fc2_bias(self.grn(hidden)))
