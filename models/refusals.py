"""The combinations of options that have no effect or no meaning."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import RefusedCombinationError
from .layers.connections import ARGUMENTS, RESIDUALS, maps_streams
from .layers.gates import starts_closed
from .layers.inits import INITS, depends_on_depth, zeroes
from .layers.norm_factory import is_per_token, takes_argument, takes_eps
from .layers.norms import Norm, NormSite
from .layers.placements import Site, Slots, slots_at

if TYPE_CHECKING:
    from .design import Design


def check_design(design: Design) -> None:
    slots = [design.slots(role, index) for index in range(1, design.depth + 1) for role in design.roles]
    _check_norm_options(design, slots)
    _check_placement(design, slots)
    _check_attention(design, slots)
    _check_residual(design, slots)
    _check_initial_values(design, slots)
    if design.base_depth is not None:
        _check_depth_rule(design, slots, design.base_depth)


def _check_norm_options(design: Design, slots: list[Slots]) -> None:
    if design.qk_norm != "cosine" and not is_per_token(design.qk_norm):
        raise RefusedCombinationError(
            f"qk_norm must normalise each query and key alone, but {design.qk_norm} pools over tokens.", "qk_norm"
        )
    if design.norm_eps is not None and not any(map(takes_eps, design.norms_in_use)):
        raise RefusedCombinationError(
            f"norm_eps has no effect: norm={design.norm!r} has no epsilon.", "norm_eps", "norm"
        )
    if design.norm_groups is not None and "groupnorm" not in design.norms_in_use:
        raise RefusedCombinationError(
            f"norm_groups has no effect: it is groupnorm's, and norm={design.norm!r}.", "norm_groups", "norm"
        )
    for name in design.norm_args:
        if not any(takes_argument(kind, name) for kind in design.norms_in_use):
            hint = f" Use norm_{name}." if name in ("eps", "groups") else ""
            raise RefusedCombinationError(
                f"norm_args.{name} has no effect: norm={design.norm!r} takes no such argument.{hint}",
                "norm_args",
                "norm",
            )
    if design.stream_norm_every and design.norm == "none":
        raise RefusedCombinationError("stream_norm_every has no effect with norm='none'.", "stream_norm_every", "norm")
    if design.stream_norm_every > design.depth:
        raise RefusedCombinationError(
            f"stream_norm_every={design.stream_norm_every} has no effect: there are {design.depth} blocks.",
            "stream_norm_every",
        )
    if design.after_norm_init is not None:
        if not any(slot.after for slot in slots):
            raise RefusedCombinationError(
                f"after_norm_init has no effect: placement={design.placement!r} puts no norm after a branch.",
                "after_norm_init",
                "placement",
            )
        for kind in {design.norm_in(slot.after) for slot in slots if slot.after}:
            sample = design.make_norm(
                kind, 2 * (design.norm_groups or 1), NormSite("after", design.roles[0], 1, design.depth)
            )
            if not isinstance(sample, Norm) or sample.gain() is None:
                raise RefusedCombinationError(
                    f"after_norm_init sets a gain that norm={kind!r} does not offer.", "after_norm_init", "norm"
                )


def _check_placement(design: Design, slots: list[Slots]) -> None:
    if any(slot.parallel for slot in slots) and "mlp" not in design.roles:
        raise RefusedCombinationError(
            f"placement={design.placement!r} runs attention and MLP side by side, "
            f"but a {design.family} block has a single branch.",
            "placement",
        )
    if any(slot.sum and slot.skip > 1 and design.norm_in(slot.sum) in ("none", "affine") for slot in slots):
        raise RefusedCombinationError(
            f"placement={design.placement!r} multiplies the stream at every sum and relies on a norm to undo "
            f"that, but norm={design.norm!r} starts as the identity: the stream would grow exponentially.",
            "placement",
            "norm",
        )
    if any(slot.init_scale == 0 for slot in slots):
        raise RefusedCombinationError(
            f"placement={design.placement!r} scales a branch's weights by 0 at this depth, "
            "so they would never receive a gradient.",
            "placement",
        )


def _check_attention(design: Design, slots: list[Slots]) -> None:
    needs = {"placement": any(slot.qkv for slot in slots), "init": INITS[design.init].for_attention is not None}
    for option, is_needed in needs.items():
        if is_needed and "attention" not in design.roles:
            raise RefusedCombinationError(
                f"{option}={getattr(design, option)!r} is about attention, which a {design.family} lacks.", option
            )
    for kind in {design.norm_in(slot.qkv) for slot in slots}:
        if not is_per_token(kind):
            raise RefusedCombinationError(
                f"placement={design.placement!r} must normalise each query, key and value alone, "
                f"but {kind} pools over tokens.",
                "placement",
                "norm",
            )
    if design.attn_soft_cap and design.attention != "soft-cap":
        raise RefusedCombinationError(
            f"attn_soft_cap is an attention of its own, and attention={design.attention!r} is another. Keep one.",
            "attn_soft_cap",
            "attention",
        )
    if design.attn_soft_cap and "cap" in design.attention_args:
        raise RefusedCombinationError("attention_args.cap is called attn_soft_cap.", "attention_args")
    design.attention_arguments()
    if design.value_residual and design.depth == 1:
        raise RefusedCombinationError("value_residual has no effect: there is no second block.", "value_residual")


def _check_residual(design: Design, slots: list[Slots]) -> None:
    for option, argument in ARGUMENTS.items():
        if argument in design.residual_args:
            raise RefusedCombinationError(f"residual_args.{argument} is called {option}.", "residual_args")
    design.scheme_arguments()
    if design.residual != "sum" and any(slot.skip == 0 for slot in slots):
        raise RefusedCombinationError(
            f"placement={design.placement!r} drops the stream, which leaves residual={design.residual!r} nothing.",
            "placement",
            "residual",
        )
    if maps_streams(design.residual):
        return
    others = {
        "placement": any(slot.changes_stream for slot in slots),
        "stream_norm_every": design.stream_norm_every > 0,
    }
    for option, changes_stream in others.items():
        if changes_stream:
            raise RefusedCombinationError(
                f"{option}={getattr(design, option)!r} norms or scales the stream itself, "
                f"and residual={design.residual!r} has its own rule for the stream. Keep one"
                + ("." if RESIDUALS.is_built_in(design.residual) else ", or give the scheme a map_streams."),
                option,
                "residual",
            )


def _check_initial_values(design: Design, slots: list[Slots]) -> None:
    if design.sigma_reparam and zeroes(design.init, "hidden"):
        raise RefusedCombinationError(
            f"init={design.init!r} zeroes a matrix, which sigma_reparam would divide by its norm.",
            "init",
            "sigma_reparam",
        )
    if design.gate == "none" and design.gate_init is not None:
        raise RefusedCombinationError(
            "gate_init has no effect with gate='none'. Choose a gate, or gate_init='auto'.", "gate_init", "gate"
        )
    if design.init_std is not None and design.init != "default":
        raise RefusedCombinationError(
            f"init_std has no effect: init={design.init!r} sets the weights' size itself.", "init_std", "init"
        )
    zero_factors = {
        f"init={design.init!r}": zeroes(design.init, "hidden"),
        "after_norm_init=0": design.after_norm_init == 0,
        "conditioning='adaln-zero'": design.conditioning == "adaln-zero" and design.zero_init,
    }
    zeros = [name for name, is_zero in zero_factors.items() if is_zero]
    if zeros and design.gate_init is not None and starts_closed(design.gate, design.gate_init):
        zeros.insert(0, f"gate={design.gate!r} at 0")
    if len(zeros) > 1:
        raise RefusedCombinationError(
            f"{' and '.join(zeros)} each start a factor of the same branch at zero, so none of them "
            "would ever receive a gradient. Keep one.",
            "gate",
            "gate_init",
            "init",
            "after_norm_init",
            "conditioning",
        )
    if INITS[design.init].scales_by_depth and any(slot.init_scale != 1 for slot in slots):
        raise RefusedCombinationError(
            f"init={design.init!r} and placement={design.placement!r} each scale the initial weights "
            "by depth, and neither rule holds with the other. Keep one.",
            "init",
            "placement",
        )
    if design.fixnorm and zeroes(design.init, "output"):
        raise RefusedCombinationError(
            f"init={design.init!r} zeroes the classifier, but fixnorm's cosine classifier uses only its "
            "direction, which a zero vector lacks.",
            "init",
            "fixnorm",
        )
    if design.conditioning != "none" and not design.zero_init and zeroes(design.init, "output"):
        raise RefusedCombinationError(
            f"init={design.init!r} zeroes the output layer, which zero_init=False forbids.", "init", "zero_init"
        )


def _check_depth_rule(design: Design, slots: list[Slots], base_depth: int) -> None:
    """Raises unless the stream is a plain sum of branches that are alike at every depth, as CompleteP needs."""
    sites = [Site(role, 1, base_depth, base_depth * len(design.roles)) for role in design.roles]
    placement = f"placement={design.placement!r}"
    reasons = {
        f"{placement} norms or scales the stream itself": any(slot.changes_stream for slot in slots),
        f"residual={design.residual!r} is no plain sum": design.residual != "sum",
        "stream_norm_every norms the stream itself": design.stream_norm_every > 0,
        f"{placement} changes with depth": slots != [slots_at(design.placement, site) for site in sites] * design.depth,
        f"init={design.init!r} changes with depth": INITS[design.init].scales_by_depth or depends_on_depth(design.init),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise RefusedCombinationError(f"base_depth has no rule here: {reason}.", "base_depth", "placement", "init")
