"""Attention branches: self-attention, with or without talking heads, and attention to a context."""

import math

import torch
import torch.nn.functional as F
from timm.layers import use_fused_attn
from torch import Tensor, nn

from ...errors import RefusedCombinationError
from ...internals import is_hooked
from .norms import upcast
from .residual import BlockPlan, Branch

MAX_COSINE_SCALE = 100


class HeadMixing(nn.Linear):
    """Talking heads: a linear layer on (B, N, M, H) that needs no copy when the memory is (B, H, N, M)."""

    mixes_channels = False

    def forward(self, input: Tensor) -> Tensor:
        maps = input.permute(0, 3, 1, 2)
        weight = self.weight.expand(maps.shape[0], -1, -1)
        return torch.baddbmm(self.bias[:, None], weight, maps.flatten(2)).view_as(maps).permute(0, 2, 3, 1)


class Attention(Branch):
    """Everything after the projection to queries, keys and values."""

    role = "attention"

    def __init__(
        self, plan: BlockPlan, num_heads: int, attn_drop: float, proj_drop: float, talking_heads: bool = False
    ) -> None:
        super().__init__(plan, plan.dim)
        if plan.dim % num_heads:
            raise RefusedCombinationError(
                f"num_heads={num_heads} does not divide embed_dim={plan.dim}.", "num_heads", "embed_dim"
            )
        design = plan.design
        self.dim = plan.dim
        self.num_heads = num_heads
        self.head_dim = plan.dim // num_heads
        self.talking_heads = talking_heads
        self.fused_attn = use_fused_attn()  # timm's switch, which `exportable=True` turns off

        cosine = design.qk_norm == "cosine"
        # Trained queries and keys line up, so logits grow with the head size itself: √(base size) / size.
        self.scale = 1.0 if cosine else (self.head_dim * design.ratios.head_dim) ** -0.5
        self.logit_scale = nn.Parameter(torch.full((num_heads,), math.log(10))) if cosine else None
        qk_norm, base_dim = "none" if cosine else design.qk_norm, round(self.head_dim / design.ratios.head_dim)
        self.q_norm = design.make_norm(qk_norm, self.head_dim, base_dim=base_dim)
        self.k_norm = design.make_norm(qk_norm, self.head_dim, base_dim=base_dim)

        # None, not an Identity, on which peft would fail when it looks for layers by this name.
        self.proj_l = HeadMixing(num_heads, num_heads) if talking_heads else None
        self.logits = nn.Identity()  # a forward hook here sees the input of the softmax
        self.proj_w = HeadMixing(num_heads, num_heads) if talking_heads else None
        self.attn_drop = nn.Dropout(attn_drop)
        self.head_gain = nn.Parameter(torch.ones(num_heads)) if self.slots.head_gain else None
        self.input_bias = plan.fixup_bias()
        self.proj_bias = plan.fixup_bias()
        self.proj = nn.Linear(plan.dim, plan.dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def split_heads(self, x: Tensor) -> Tensor:
        # Not unflatten(), after which ONNX's exporter takes the batch size for a constant.
        return x.reshape(x.shape[0], x.shape[1], self.num_heads, self.head_dim).transpose(1, 2)  # B H N D

    def mix_heads(self, layer: nn.Module | None, maps: Tensor) -> Tensor:
        # The heads go last, where a LoRA adapter or a quantised layer expects its features.
        return maps if layer is None else layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def uses_fused_kernel(self, q: Tensor) -> bool:
        if self.talking_heads or not self.fused_attn or isinstance(q, torch.fx.Proxy):
            return False
        # The kernel would bypass these modules, and with them a hook or whatever stands in their place.
        for module in (self.logits, self.attn_drop):
            if is_hooked(module) or type(module) not in (nn.Identity, nn.Dropout):
                return False
        # On a CPU the fused kernel is several times slower than plain products in half precision.
        return q.device.type != "cpu" or q.element_size() > 2

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = self.q_norm(q), self.k_norm(k)
        if self.logit_scale is not None:
            temperature = self.logit_scale.clamp(max=math.log(MAX_COSINE_SCALE)).exp()
            q, k = F.normalize(upcast(q), dim=-1) * temperature[:, None, None], F.normalize(upcast(k), dim=-1)
        q, k = q.type_as(v), k.type_as(v)

        if self.uses_fused_kernel(q):
            dropout = getattr(self.attn_drop, "p", 0.0) if self.attn_drop.training else 0.0
            heads = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=self.scale)
        else:
            logits = self.logits(self.mix_heads(self.proj_l, (q * self.scale) @ k.transpose(-2, -1)))
            heads = self.attn_drop(self.mix_heads(self.proj_w, logits.softmax(dim=-1))) @ v

        if self.head_gain is not None:
            heads = heads * self.head_gain[:, None, None]
        merged = self.inner(heads.transpose(1, 2).flatten(2))
        return self.proj_drop(self.proj(self.proj_bias(merged)))


class SelfAttention(Attention):
    def __init__(
        self, plan: BlockPlan, num_heads: int, attn_drop: float, proj_drop: float, talking_heads: bool = False
    ) -> None:
        super().__init__(plan, num_heads, attn_drop, proj_drop, talking_heads)
        self.qkv = nn.Linear(plan.dim, 3 * plan.dim, bias=plan.design.qkv_bias)

    def layers(self) -> list[dict[str, Tensor]]:
        q, k, v = (self.qkv.weight[i * self.dim : (i + 1) * self.dim] for i in range(3))
        return [{"q": q, "k": k, "v": v}, {"out": self.proj.weight}]

    def forward(self, x: Tensor, sources: Tensor | None = None) -> Tensor:
        """Attends to the stream. With `sources`, which are all the tokens, `x` may be only the first of them."""
        qkv = self.qkv(self.input_bias(x if sources is None else sources)).chunk(3, dim=-1)
        queries = qkv[0] if sources is None else qkv[0][:, : x.shape[1]]
        return self.attend(self.split_heads(queries), self.split_heads(qkv[1]), self.split_heads(qkv[2]))


class ClassAttention(Attention):
    """The stream attends to itself and to the context."""

    reads_context = True

    def __init__(self, plan: BlockPlan, num_heads: int, attn_drop: float, proj_drop: float) -> None:
        super().__init__(plan, num_heads, attn_drop, proj_drop)
        self.q = nn.Linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)
        self.k = nn.Linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)
        self.v = nn.Linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)

    def layers(self) -> list[dict[str, Tensor]]:
        return [{"q": self.q.weight, "k": self.k.weight, "v": self.v.weight}, {"out": self.proj.weight}]

    def forward(self, x: Tensor, sources: Tensor) -> Tensor:
        x, sources = self.input_bias(x), self.input_bias(sources)
        q, k, v = self.q(x), self.k(sources), self.v(sources)
        return self.attend(self.split_heads(q), self.split_heads(k), self.split_heads(v))


class CrossAttention(ClassAttention):
    """The stream attends to the context alone."""

    sequential = True

    def forward(self, x: Tensor, sources: Tensor) -> Tensor:
        return super().forward(x, sources[:, x.shape[1] :])
