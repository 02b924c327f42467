"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from timm.layers import calculate_drop_path_rates, resample_abs_pos_embed
from torch import Tensor, nn

from ..errors import RefusedCombinationError
from ..internals import is_hooked, update_model_args
from ..names import choose
from .catalog import register, small_image_cfg
from .design import ATTENTION_DEFAULTS, CLASSIFIER_DEFAULTS, Family, resolve_design
from .layers.attention import SelfAttention
from .layers.attention_step import ATTENTIONS
from .layers.gates import Scale, gate_kind
from .layers.mlp import Mlp
from .layers.norm_factory import kind_of, treats_tokens_apart
from .layers.residual import Block, BlockPlan
from .stamp import STAMP_KEY, decode
from .transformer import Conditioning, Indices, Size, TransformerClassifier, with_prefix

NORM_KEYS = ((r"\.norm1\.", ".attn_res.before."), (r"\.norm2\.", ".mlp_res.before."))


class VisionTransformer(TransformerClassifier):
    family = Family("ViT", ATTENTION_DEFAULTS | CLASSIFIER_DEFAULTS)
    pools = ("token", "avg", "avgmax", "max", "")
    twin_keys = (
        *NORM_KEYS,
        # gamma_1 and gamma_2 are the names in the files of DeiT III's authors.
        (r"\.(ls1\.gamma|gamma_1)$", ".attn.gate.weight"),
        (r"\.(ls2\.gamma|gamma_2)$", ".mlp.gate.weight"),
    )

    def __init__(
        self,
        options: Mapping[str, Any],
        img_size: Size = 224,
        patch_size: Size = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "token",
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4.0,
        act_layer: str = "gelu",
        class_token: bool = True,
        fc_norm: bool | None = None,
        dynamic_img_size: bool = False,
        drop_rate: float = 0.0,
        pos_drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        no_embed_class: bool = False,
        stem_type: str = "patch",
    ) -> None:
        design = resolve_design(self.family, options, depth, embed_dim, num_heads)

        def block(index: int, drop_path: Any) -> Block:
            plan = BlockPlan(design, embed_dim, index, drop_path)
            attention = SelfAttention(plan, num_heads, attn_drop_rate, proj_drop_rate)
            return Block(plan, attn=attention, mlp=Mlp(plan, mlp_ratio, act_layer, proj_drop_rate))

        blocks = [block(*pair) for pair in enumerate(calculate_drop_path_rates(drop_path_rate, depth), 1)]
        super().__init__(
            design, img_size, patch_size, in_chans, num_classes, embed_dim, num_heads, act_layer, blocks, stem_type
        )
        self.has_class_token = class_token
        self.num_reg_tokens = design.registers
        self.num_prefix_tokens = int(class_token) + self.num_reg_tokens
        self.no_embed_class = no_embed_class and self.num_prefix_tokens > 0
        self.dynamic_img_size = dynamic_img_size
        self.patch_embed.strict_img_size = not dynamic_img_size

        # As in timm, the final norm follows the pooling where that is over patches.
        global_pool = choose("global_pool", global_pool, self.pools)
        self.norm_after_pool = global_pool not in ("token", "") if fc_norm is None else fc_norm
        if fc_norm and design.final_norm == "none":
            raise RefusedCombinationError(
                "fc_norm=True moves the final norm after the pooling, but there is none; set final_norm.",
                "fc_norm",
                "final_norm",
            )
        final_norm = design.make_norm(design.final_norm, embed_dim, "final", single_token=self.norm_after_pool)
        self.norm = nn.Identity() if self.norm_after_pool else final_norm
        self.fc_norm = final_norm if self.norm_after_pool else nn.Identity()
        self.add_ends(global_pool, 1e-6 if class_token else None, drop_rate, pos_drop_rate)
        self._built_classes = {type(module) for module in self.blocks.modules()}

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        super().reset_classifier(num_classes, global_pool)
        if self.design.final_norm != "none" and self.norm_after_pool != (self.global_pool not in ("token", "")):
            update_model_args(self, fc_norm=self.norm_after_pool)  # the norm stays where it was built

    @contextlib.contextmanager
    def skipping_unread_tokens(self) -> Iterator[None]:
        """Lets the last block compute the class token alone, if neither the head, a hook nor an adapter can tell."""
        last = self.blocks[-1]
        affected = [self.blocks, *last.modules(), *self.norm.modules()]
        reads_one_token = self.global_pool == "token" and self.design.residual == "sum"
        last.first_token_only = reads_one_token and all(map(self._ignores_other_tokens, affected))
        try:
            yield
        finally:
            last.first_token_only = False

    def _ignores_other_tokens(self, module: nn.Module) -> bool:
        if is_hooked(module):
            return False
        if type(module) is SelfAttention:  # a user's attention may mix queries, and the largest logit be any's
            return ATTENTIONS.is_built_in(self.design.attention) and module.max_logits is None
        if kind_of(module):
            return treats_tokens_apart(module)
        if gate_kind(module):
            return isinstance(module, Scale)
        # A class that the user put here may mix tokens, as a convolutional adapter does.
        return type(module) in self._built_classes or type(module).__module__.startswith("normzoo.")

    def stamp(self) -> dict[str, Any]:
        # Only where it is on, so that other models keep the stamp that they always had.
        return super().stamp() | ({"no_embed_class": True} if self.no_embed_class else {})

    def adapt_pretrained(self, weights: dict[str, Any]) -> dict[str, Tensor]:
        weights = weights.get("model", weights)
        return super().adapt_pretrained(self._with_own_prefix_positions(weights.get("state_dict", weights)))

    def _with_own_prefix_positions(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Gives saved positions this model's class and register rows. timm would take any others for patches'."""
        if "pos_embed" not in weights or "register_tokens" in weights:  # timm converts DINOv2's own files
            return weights
        counts = [weights[key].shape[1] if key in weights else 0 for key in ("cls_token", "reg_token")]
        own_counts = [int(self.has_class_token), self.num_reg_tokens]
        saved = decode(weights[STAMP_KEY]) if STAMP_KEY in weights else self.arguments
        if saved.get("no_embed_class"):
            counts = [0, 0]
        if self.no_embed_class:
            own_counts = [0, 0]
        if counts == own_counts or weights["pos_embed"].shape[-1] != self.embed_dim:
            return weights
        *prefixes, patches = weights["pos_embed"].tensor_split([counts[0], sum(counts)], dim=1)
        own_prefixes = self.pos_embed.detach()[:, : sum(own_counts)].to(patches).split(own_counts, dim=1)
        kept = [
            theirs if theirs.shape == own.shape else own for theirs, own in zip(prefixes, own_prefixes, strict=True)
        ]
        return weights | {"pos_embed": torch.cat([*kept, patches], dim=1)}

    def head_prefixes(self, weights: Mapping[str, Tensor]) -> tuple[str, ...]:
        pooling_changed = self.norm_after_pool != any(key.startswith("fc_norm.") for key in weights)
        return ("head.", "norm.", "fc_norm.") if pooling_changed else ("head.",)

    def embed(self, x: Tensor) -> tuple[Tensor, Conditioning]:  # type: ignore[override]
        positions = self.pos_embed
        if self.dynamic_img_size:
            grid = self.patch_embed.dynamic_feat_size((x.shape[-2], x.shape[-1]))
            positions = resample_abs_pos_embed(positions, grid, self.patch_embed.grid_size, self.num_prefix_positions)
        tokens = self.patch_embed(x)
        tokens = self._with_prefix(tokens + positions) if self.no_embed_class else self._with_prefix(tokens) + positions
        return self.enter_stream(self.pos_drop(tokens)), self.block_inputs(x)

    def _with_prefix(self, patches: Tensor) -> Tensor:
        return with_prefix(patches, self.cls_token, self.reg_token)

    def get_intermediate_layers(
        self,
        x: Tensor,
        n: Indices = 1,
        reshape: bool = False,
        return_prefix_tokens: bool = False,
        norm: bool = False,
    ) -> Any:
        """Returns blocks' outputs, under the name and arguments that code written for DINO uses."""
        return self.forward_intermediates(
            x,
            n,
            return_prefix_tokens=return_prefix_tokens,
            norm=norm,
            output_fmt="NCHW" if reshape else "NLC",
            intermediates_only=True,
        )


for _size, _width, _depth, _heads in (
    ("tiny", 192, 12, 3),
    ("small", 384, 12, 6),
    ("base", 768, 12, 12),
    ("large", 1024, 24, 16),
):
    register(VisionTransformer, f"vit_{_size}_patch16_224", embed_dim=_width, depth=_depth, num_heads=_heads)

_WIDTH_DEPTH_HEADS = {
    "small": (384, 12, 6),
    "medium": (512, 12, 8),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}


def _register_with_layerscale(name: str, size: str, gate_init: float, **defaults: Any) -> None:
    defaults["embed_dim"], defaults["depth"], defaults["num_heads"] = _WIDTH_DEPTH_HEADS[size]
    register(VisionTransformer, name, **defaults, gate="layerscale", gate_init=gate_init)


for _size in ("small", "base", "large"):
    _register_with_layerscale(f"vit_{_size}_patch14_dinov2", _size, 1e-5, patch_size=14)
    _register_with_layerscale(
        f"vit_{_size}_patch14_reg4_dinov2", _size, 1e-5, patch_size=14, registers=4, no_embed_class=True
    )
    for _pixels in (224, 384):
        _register_with_layerscale(f"deit3_{_size}_patch16_{_pixels}", _size, 1e-6, no_embed_class=True)
_register_with_layerscale("deit3_medium_patch16_224", "medium", 1e-6, no_embed_class=True)
_register_with_layerscale("deit3_huge_patch14_224", "huge", 1e-6, patch_size=14, no_embed_class=True)

_SMALL_IMAGES = small_image_cfg(VisionTransformer, "head", fixed_input_size=True)
for _size, _patch, _width, _depth, _heads in (
    ("micro", 4, 64, 4, 4),
    ("mini", 4, 128, 6, 4),
    ("slim", 8, 64, 12, 4),
):
    register(
        VisionTransformer,
        f"vit_{_size}_patch{_patch}_32",
        _SMALL_IMAGES,
        patch_size=_patch,
        embed_dim=_width,
        depth=_depth,
        num_heads=_heads,
    )
