"""The norms. Each is written once, for tensors whose last axis holds the channels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from ...errors import RefusedCombinationError
from ...internals import traceable_assert
from ...names import Registry
from .precision import upcast

NormFactory = Callable[..., nn.Module]
Factory = TypeVar("Factory", bound=NormFactory)

DEFAULT_GROUPS = 4
NORMS: Registry[NormFactory] = Registry("norm")


@dataclass(frozen=True)
class NormSite:
    """Where a norm sits.

    Attributes:
        slot: In a block: `before`, `inner`, `after`, `sum`, `q`, `k`, `v`, `stream`, or `residual` for a scheme's own.
            Outside: `patch`, `embed`, `downsample` or `final`.
        role: Of its branch: `attention`, `mlp` or `conv`; None where it has none. Parallel branches share attention's.
        index: Of its block, from 1; None outside the blocks.
        depth: L, the number of blocks.
    """

    slot: str
    role: str | None
    index: int | None
    depth: int


def register_norm(name: str) -> Callable[[Factory], Factory]:
    """Registers a module that is built as `Norm(dim)` and acts on the last axis.

    Its further keyword arguments can be set through `norm_args`, and its `eps` through `norm_eps`.
    Three more are filled in if it takes them: `affine`, which is false where adaLN supplies the gain and bias;
    `site`, a `NormSite`; and `base_dim`, its width in the model's base.

    Args:
        name: What the option `norm` calls it.
    """
    return NORMS.register(name, lambda norm: register_notrace_module(norm) if isinstance(norm, type) else norm)


class Norm(nn.Module):
    """A built-in norm: `normalize` in fp32 or wider, then the per-channel gain γ and bias β."""

    axes: ClassVar[tuple[str, ...]] = ()  # what its statistics pool over
    default_eps: ClassVar[float | None] = None
    has_gain: ClassVar[bool] = True
    has_bias: ClassVar[bool] = True
    probe_names: ClassVar[dict[str, str]] = {}  # the parameters to log besides γ, and under which probe

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True) -> None:
        super().__init__()
        self.dim = dim
        self.eps: Any = self.default_eps if eps is None else eps
        self.weight = nn.Parameter(torch.ones(dim)) if affine and self.has_gain else None
        self.bias = nn.Parameter(torch.zeros(dim)) if affine and self.has_bias else None

    def normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def gain(self) -> Tensor | None:
        """Returns the parameter that scales the output, if it stays as initialised until the first update."""
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        y = self.normalize(upcast(x))
        if self.weight is not None:
            y = y * self.weight
        if self.bias is not None:
            y = y + self.bias
        return y.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}" if self.eps is None else f"{self.dim}, eps={self.eps}"


@register_norm("layernorm")
class LayerNorm(Norm):
    """γ (x − μ) / √(σ² + ε) + β, per token."""

    axes = ("channels",)
    default_eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        # torch's kernel already accumulates in fp32.
        return F.layer_norm(x, (self.dim,), self.weight, self.bias, self.eps)


@register_norm("layernorm-nobias")
class LayerNormNoBias(LayerNorm):
    """LayerNorm without β."""

    has_bias = False


@register_norm("layernorm-noaffine")
class LayerNormNoAffine(LayerNorm):
    """LayerNorm without γ and β."""

    has_gain = False
    has_bias = False


@register_norm("rmsnorm")
class RMSNorm(Norm):
    """γ x / √(mean(x²) + ε), per token."""

    axes = ("channels",)
    default_eps = 1e-6
    has_bias = False

    def normalize(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, (self.dim,), None, self.eps)


@register_norm("rmsnorm-zero-centered")
class ZeroCenteredRMSNorm(RMSNorm):
    """(1 + w) x / √(mean(x²) + ε), per token, where w starts at 0 and weight decay draws it back there."""

    has_gain = False
    probe_names: ClassVar[dict[str, str]] = {"offset": "norm_offset"}
    optim_groups: ClassVar[dict[str, Any]] = {"offset": {"weight_decay": True}}

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True) -> None:
        super().__init__(dim, eps, affine)
        # A row and not a vector, which timm's optimisers would never decay.
        self.offset = nn.Parameter(torch.zeros(1, dim)) if affine else None

    def normalize(self, x: Tensor) -> Tensor:
        y = super().normalize(x)
        return y if self.offset is None else y * (1 + upcast(self.offset[0]))


@register_norm("scalenorm")
class ScaleNorm(Norm):
    """g x / max(‖x‖, ε), with one scalar g that starts at √d."""

    axes = ("channels",)
    default_eps = 1e-5
    has_gain = False
    has_bias = False
    probe_names: ClassVar[dict[str, str]] = {"g": "scalenorm_g"}

    def __init__(
        self,
        dim: int,
        eps: float | None = None,
        affine: bool = True,
        g_init: float | None = None,
        base_dim: int | None = None,
    ) -> None:
        super().__init__(dim, eps, affine)
        # g keeps the base's size, so that an update changes it by the same share at every width.
        self.g = nn.Parameter(torch.full((1,), math.sqrt(base_dim or dim) if g_init is None else float(g_init)))
        self.multiplier = math.sqrt(dim / (base_dim or dim))

    def gain(self) -> Tensor:
        return self.g

    def normalize(self, x: Tensor) -> Tensor:
        g = self.g if self.multiplier == 1 else self.g * self.multiplier
        return x * (g / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(self.eps))


@register_norm("dyt")
class DynamicTanh(Norm):
    """γ tanh(α x) + β, with one scalar α that starts at 0.5."""

    probe_names: ClassVar[dict[str, str]] = {"alpha": "dyt_alpha"}

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True, alpha_init: float = 0.5) -> None:
        super().__init__(dim, eps, affine)
        self.alpha = nn.Parameter(torch.full((1,), float(alpha_init)))

    def normalize(self, x: Tensor) -> Tensor:
        return torch.tanh(self.alpha * x)


@register_norm("derf")
class DynamicErf(DynamicTanh):
    """γ erf(α x + s) + β, with scalars α and s that start at 0.5 and 0."""

    def __init__(
        self, dim: int, eps: float | None = None, affine: bool = True, alpha_init: float = 0.5, shift_init: float = 0.0
    ) -> None:
        super().__init__(dim, eps, affine, alpha_init)
        self.shift = nn.Parameter(torch.full((1,), float(shift_init)))

    def normalize(self, x: Tensor) -> Tensor:
        return torch.erf(self.alpha * x + self.shift)


@register_norm("actnorm")
class ActNorm(Norm):
    """x exp(a) + b, with a and b set once so that the first training batch comes out standardised."""

    default_eps = 1e-5
    has_gain = False
    has_bias = False
    initializes_from_data = True
    initialized: Tensor

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True) -> None:
        super().__init__(dim, eps, affine)
        self.log_scale = nn.Parameter(torch.zeros(dim))
        self.shift = nn.Parameter(torch.zeros(dim))
        self.register_buffer("initialized", torch.zeros(1, dtype=torch.uint8))
        # The buffer is the truth. This flag spares reading it, which would sync and break compiled graphs.
        self._may_need_init = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._may_need_init = True

    @torch.no_grad()
    def _initialize(self, x: Tensor) -> None:
        var, mean = torch.var_mean(x.reshape(-1, self.dim), dim=0, correction=0)
        if dist.is_available() and dist.is_initialized():
            local_mean, mean = mean, _mean_over_ranks(mean)
            var = _mean_over_ranks(var + (local_mean - mean).square())
        # A constant channel has no scale to measure; the formula would amplify it by ε^-½.
        log_scale = torch.where(var > 0, -0.5 * torch.log(var + self.eps), 0.0)
        done = self.initialized.bool()
        self.log_scale.copy_(torch.where(done, self.log_scale, log_scale))
        self.shift.copy_(torch.where(done, self.shift, -mean * log_scale.exp()))
        self.initialized.fill_(1)

    def normalize(self, x: Tensor) -> Tensor:
        if self.training and self._may_need_init:
            self._initialize(x)
            self._may_need_init = False
        return x * upcast(self.log_scale).exp() + self.shift


def _mean_over_ranks(value: Tensor) -> Tensor:
    total = value.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


@register_norm("affine")
class Affine(Norm):
    """γ x + β."""

    def normalize(self, x: Tensor) -> Tensor:
        return x


@register_norm("batchnorm")
class BatchNorm(Norm):
    """γ (x − μ) / √(σ² + ε) + β, per channel over the batch; running statistics in evaluation."""

    axes = ("batch", "tokens")
    default_eps = 1e-5

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True) -> None:
        super().__init__(dim, eps, affine)
        # A child, not a base class: SyncBatchNorm's conversion then keeps our layout.
        self.statistics = nn.BatchNorm1d(dim, self.eps, affine=False)

    def normalize(self, x: Tensor) -> Tensor:
        # The kernel accumulates in fp32, but wants its input no wider than its buffers.
        rows = x.reshape(-1, self.dim).type_as(self.statistics.running_mean)  # type: ignore[arg-type]
        return self.statistics(rows).view_as(x)


@register_norm("groupnorm")
class GroupNorm(Norm):
    """γ (x − μ) / √(σ² + ε) + β, per image and group of channels, over all tokens."""

    axes = ("tokens", "channels")
    default_eps = 1e-5

    def __init__(self, dim: int, eps: float | None = None, affine: bool = True, groups: int = DEFAULT_GROUPS) -> None:
        super().__init__(dim, eps, affine)
        if groups < 1 or dim % groups:
            raise RefusedCombinationError(f"norm_groups={groups} does not divide a width of {dim}.", "norm_groups")
        self.groups = groups

    def normalize(self, x: Tensor) -> Tensor:
        grouped = x.reshape(x.shape[0], -1, self.groups, self.dim // self.groups)
        if self.groups == self.dim:
            traceable_assert(grouped.shape[1] > 1, "groupnorm got one token and has one channel a group")
        moments = torch.var_mean(grouped, dim=(1, 3), correction=0, keepdim=True)
        return ((grouped - moments[1]) * torch.rsqrt(moments[0] + self.eps)).view_as(x)


@register_norm("none")
class NoNorm(nn.Identity):
    """The identity."""

    axes = ()

    def __init__(self, dim: int) -> None:
        super().__init__()
