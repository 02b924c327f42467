"""Attention branches: self-attention, with or without talking heads, and attention to a context."""

import math

import torch
import torch.nn.functional as F
from timm.layers import use_fused_attn
from torch import Tensor, nn

from ...errors import RefusedCombinationError
from ...internals import is_hooked
from .precision import upcast
from .residual import BlockPlan, Branch, Shared
from .rope import rotate

MAX_COSINE_SCALE = 100


class HeadMixing(nn.Linear):
    """Talking heads: a linear layer on (B, N, M, H) that needs no copy when the memory is (B, H, N, M)."""

    mixes_channels = False
    is_side_layer = True

    def forward(self, input: Tensor) -> Tensor:
        maps = input.permute(0, 3, 1, 2)
        weight = self.weight.expand(maps.shape[0], -1, -1)
        return torch.baddbmm(self.bias[:, None], weight, maps.flatten(2)).view_as(maps).permute(0, 2, 3, 1)


class OutputGate(nn.Linear):
    """Gated attention (Qiu et al., 2025): the logits of a sigmoid on each channel of the heads, or on each head."""

    is_side_layer = True

    def __init__(self, plan: BlockPlan, num_heads: int) -> None:
        per_head = plan.design.attn_gate == "head"
        super().__init__(plan.dim, num_heads if per_head else plan.dim, bias=plan.design.qkv_bias)
        self.has_an_output_a_head = per_head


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
        v_norm, base_dim = design.norm_in(self.slots.qkv), round(self.head_dim / design.ratios.head_dim)
        qk_norm = {"cosine": "none", "none": v_norm}.get(design.qk_norm, design.qk_norm)
        self.q_norm = design.make_norm(qk_norm, self.head_dim, base_dim=base_dim)
        self.k_norm = design.make_norm(qk_norm, self.head_dim, base_dim=base_dim)
        self.v_norm = design.make_norm(v_norm, self.head_dim, base_dim=base_dim) if self.slots.qkv else None
        self.soft_cap = design.attn_soft_cap

        # None, not an Identity, on which peft would fail when it looks for layers by this name.
        self.proj_l = HeadMixing(num_heads, num_heads) if talking_heads else None
        self.logits = nn.Identity()  # a forward hook here sees the input of the softmax
        self.proj_w = HeadMixing(num_heads, num_heads) if talking_heads else None
        self.attn_drop = nn.Dropout(attn_drop)
        self.head_gain = nn.Parameter(torch.ones(num_heads)) if self.slots.head_gain else None
        self.input_bias = plan.fixup_bias()
        self.proj_bias = plan.fixup_bias()
        self.output_gate = OutputGate(plan, num_heads) if design.attn_gate != "none" else None
        self.gates_heads = design.attn_gate == "head"
        self.proj = plan.linear(plan.dim, plan.dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def split_heads(self, x: Tensor) -> Tensor:
        # Not unflatten(), after which ONNX's exporter takes the batch size for a constant.
        return x.reshape(x.shape[0], x.shape[1], self.num_heads, self.head_dim).transpose(1, 2)  # B H N D

    def mix_heads(self, layer: nn.Module | None, maps: Tensor) -> Tensor:
        # The heads go last, where a LoRA adapter or a quantised layer expects its features.
        return maps if layer is None else layer(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def uses_fused_kernel(self, q: Tensor) -> bool:
        if self.talking_heads or self.soft_cap or not self.fused_attn or isinstance(q, torch.fx.Proxy):
            return False
        # The kernel would bypass these modules, and with them a hook or whatever stands in their place.
        for module in (self.logits, self.attn_drop):
            if is_hooked(module) or type(module) not in (nn.Identity, nn.Dropout):
                return False
        # On a CPU the fused kernel is several times slower than plain products in half precision.
        return q.device.type != "cpu" or q.element_size() > 2

    def attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, rotation: Tensor | None = None) -> Tensor:
        """`x` is what the queries were made from."""
        q, k = self.q_norm(q), self.k_norm(k)
        if self.v_norm is not None:
            v = self.v_norm(v).type_as(v)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        if self.logit_scale is not None:
            temperature = self.logit_scale.clamp(max=math.log(MAX_COSINE_SCALE)).exp()
            q, k = F.normalize(upcast(q), dim=-1) * temperature[:, None, None], F.normalize(upcast(k), dim=-1)
        q, k = q.type_as(v), k.type_as(v)

        if self.uses_fused_kernel(q):
            dropout = getattr(self.attn_drop, "p", 0.0) if self.attn_drop.training else 0.0
            heads = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=self.scale)
        else:
            logits = self.mix_heads(self.proj_l, (q * self.scale) @ k.transpose(-2, -1))
            logits = self.logits(self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits)
            heads = self.attn_drop(self.mix_heads(self.proj_w, logits.softmax(dim=-1))) @ v

        if self.head_gain is not None:
            heads = heads * self.head_gain[:, None, None]
        merged = self.inner(heads.transpose(1, 2).flatten(2))
        if self.output_gate is not None:
            gates = self.output_gate(x).sigmoid()
            merged = merged * (gates.repeat_interleave(self.head_dim, dim=-1) if self.gates_heads else gates)
        return self.proj_drop(self.proj(self.proj_bias(merged)))


class SelfAttention(Attention):
    def __init__(
        self, plan: BlockPlan, num_heads: int, attn_drop: float, proj_drop: float, talking_heads: bool = False
    ) -> None:
        super().__init__(plan, num_heads, attn_drop, proj_drop, talking_heads)
        self.qkv = plan.linear(plan.dim, 3 * plan.dim, bias=plan.design.qkv_bias)
        self.rope, self.value_residual = plan.design.rope, plan.design.value_residual
        self.reads_shared = self.rope or self.value_residual
        if self.rope and self.head_dim % 4:
            raise RefusedCombinationError(
                f"rope turns pairs of channels by row and by column, so 4 must divide the head size, {self.head_dim}.",
                "rope",
                "num_heads",
            )

    def layers(self) -> list[dict[str, Tensor]]:
        q, k, v = (self.qkv.weight[i * self.dim : (i + 1) * self.dim] for i in range(3))
        return [{"q": q, "k": k, "v": v}, {"out": self.proj.weight}]

    def forward(self, x: Tensor, sources: Tensor | None = None, shared: Shared | None = None) -> Tensor:
        """Attends to the stream. With `sources`, which are all the tokens, `x` may be only the first of them."""
        qkv = self.qkv(self.input_bias(x if sources is None else sources)).chunk(3, dim=-1)
        queries = qkv[0] if sources is None else qkv[0][:, : x.shape[1]]
        shared, values = shared or Shared(None, None), qkv[2]
        if self.rope and shared.rotation is None:
            raise TypeError("With rope a block needs `rotation`, the last of the inputs that `embed` returns for it.")
        if self.value_residual and shared.first_values is None:
            shared.first_values = values
        elif self.value_residual:
            values = (values + shared.first_values) / 2
        q, k, v = (self.split_heads(part) for part in (queries, qkv[1], values))
        return self.attend(x, q, k, v, shared.rotation)


class ClassAttention(Attention):
    """The stream attends to itself and to the context."""

    reads_context = True

    def __init__(self, plan: BlockPlan, num_heads: int, attn_drop: float, proj_drop: float) -> None:
        super().__init__(plan, num_heads, attn_drop, proj_drop)
        self.q = plan.linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)
        self.k = plan.linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)
        self.v = plan.linear(plan.dim, plan.dim, bias=plan.design.qkv_bias)

    def layers(self) -> list[dict[str, Tensor]]:
        return [{"q": self.q.weight, "k": self.k.weight, "v": self.v.weight}, {"out": self.proj.weight}]

    def forward(self, x: Tensor, sources: Tensor) -> Tensor:
        x, sources = self.input_bias(x), self.input_bias(sources)
        q, k, v = self.q(x), self.k(sources), self.v(sources)
        return self.attend(x, self.split_heads(q), self.split_heads(k), self.split_heads(v))


class CrossAttention(ClassAttention):
    """The stream attends to the context alone."""

    sequential = True

    def forward(self, x: Tensor, sources: Tensor) -> Tensor:
        return super().forward(x, sources[:, x.shape[1] :])
