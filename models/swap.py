"""Replaces the norms of a model that is already built."""

import dataclasses
import fnmatch
import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import timm
import torch
from timm.layers import get_device_dtype
from timm.models import load_pretrained, register_model
from torch import Tensor, nn

from ..errors import RefusedCombinationError
from ..internals import saved_model_args, update_model_args
from . import feature_shift
from .base import ZooModel
from .carrying import find_sources
from .design import NORM_OPTIONS, Design
from .discovery import FoundNorm, find_norms
from .layers.norm_factory import create_norm, kind_of, takes_argument, takes_eps
from .layers.norms import DEFAULT_GROUPS, NORMS, NormSite
from .options import parse_option
from .refusals import check_design
from .stamp import summarize

Model = TypeVar("Model", bound=nn.Module)
SWAPPED_ARCHITECTURE = "normzoo_swapped"
_MARK = "norms_swapped_to_"
_logger = logging.getLogger("normzoo")


class SwappedNorm(nn.Module):
    """A last-axis norm in another layer's place: in its layout, and with its dropout and activation."""

    def __init__(self, norm: nn.Module, old: nn.Module, channels_first: bool) -> None:
        super().__init__()
        self.norm = norm
        self.channels_first = channels_first
        self.drop = getattr(old, "drop", nn.Identity())
        self.act = getattr(old, "act", nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_first:
            y = self.norm(x.movedim(1, -1)).movedim(-1, 1)
            # Keeps x's strides, which later view() calls rely on, and lets the activation work in place.
            y = torch.empty_like(x).copy_(y)
        else:
            y = self.norm(x).clone()
        return self.act(self.drop(y))


def swap_norms(
    model: Model,
    norm: str,
    eps: float | None = None,
    groups: int | None = None,
    *,
    only: str | Sequence[str] | None = None,
    norm_args: Mapping[str, Any] | None = None,
    images: Tensor | None = None,
) -> Model:
    """Replaces the norms of a model in place, and returns it. If it cannot, it raises and changes nothing.

    The norms' tensors carry over as with `transfer`. If they have been trained, it logs how far the features moved.

    Args:
        model: A zoo model, a stock timm model, or any other module.
        norm: A name from `list_norms()`.
        eps: The new norms' ε. By default each keeps that of the norm it replaces.
        groups: For `groupnorm`.
        only: Which norms to replace: kinds, as `describe` gives them, or patterns for the names of norms or of the
            modules that hold them, such as `blocks.*.norm1` or `layer4`. By default, all.
        norm_args: The new norm's own hyperparameters.
        images: A batch on which to measure the features. By default, noise.
    """
    norm, selectors = NORMS.resolve(norm), [only] if isinstance(only, str) else only
    everything = list(find_norms(model))
    if not everything:
        raise ValueError(f"Found no norm to replace in this {type(model).__name__}.")
    found = everything if selectors is None else _select(everything, selectors)
    if unknown := [old for old in found if old.dim is None]:
        raise ValueError(
            f"Cannot replace {unknown[0].site} ({type(unknown[0].module).__name__}): "
            "its layout, or the activation inside it, is not known."
        )
    swap = swap_arguments(norm, eps, groups, selectors, norm_args)
    # Refuses an option that the norm lacks.
    anywhere = NormSite("final", None, None, 1)
    create_norm(norm, 2 * (groups or DEFAULT_GROUPS), eps, groups=groups, norm_args=swap["norm_args"], site=anywhere)

    chosen = {old.site for old in found}
    zoo_models = {name: module for name, module in model.named_modules() if isinstance(module, ZooModel)}
    designs = {}
    for name, zoo in zoo_models.items():
        kept = {old.kind for old in everything if _is_within(old.site, name) and old.site not in chosen}
        if kinds := {old.kind for old in found if _is_within(old.site, name)}:
            designs[name] = _swapped_design(zoo.design, kinds, kept, swap)
    replacements: dict[nn.Module, nn.Module] = {}
    dropped: list[str] = []
    for old in found:
        design = next((design for name, design in designs.items() if _is_within(old.site, name)), None)
        try:
            new = _replacement(old, swap, design).to(**get_device_dtype(model))
        except ValueError as error:
            raise type(error)(f"At {old.site}: {error}") from None
        dropped += _carry_over(old, new, swap["norm_args"])
        if old.channels_first or (hasattr(old.module, "act") and not kind_of(old.module)):
            new = SwappedNorm(new, old.module, old.channels_first)
        replacements[old.module] = new.train(old.module.training)

    is_trained = any(map(_is_trained, found))
    batch = (feature_shift.stand_in_images(model) if images is None else images) if is_trained else None
    before = None if batch is None else feature_shift.features(model, batch)
    for old in found:
        parent, _, name = old.site.rpartition(".")
        model.get_submodule(parent).add_module(name, replacements[old.module])
    _leave_fused_paths(model)
    for name, design in designs.items():
        _adopt_design(zoo_models[name], design)
    if not designs:
        label = f"{norm}_{groups or DEFAULT_GROUPS}" if norm == "groupnorm" else norm
        _mark_weights(model, label, None if len(found) == len(everything) else sorted(chosen))
        _record_swap(model, swap)
    if is_trained:
        shift = "changes its features; pass images= to see how far"
        if batch is not None and before is not None:
            shift = feature_shift.describe_shift(before, feature_shift.features(model, batch))
            shift += f", on {len(batch)} images{' of noise' * (images is None)}"
        _logger.warning(
            "Swapping %d trained norms for %s %s.\n  Not carried over: %s", len(found), norm, shift, summarize(dropped)
        )
    return model


def swap_arguments(
    norm: str, eps: float | None, groups: int | None, only: Sequence[str] | None, norm_args: Any
) -> dict[str, Any]:
    """Returns a swap as a saved model records it."""
    own = parse_option("norm_args", norm_args)
    return {"norm": NORMS.resolve(norm), "eps": eps, "groups": groups, "only": only and list(only), "norm_args": own}


@register_model
def normzoo_swapped(
    pretrained: bool = False, base: str = "resnet18", norm_swaps: Sequence[Mapping[str, Any]] = (), **arguments: Any
) -> nn.Module:
    """What a stock model is saved as once its norms are swapped, so that timm swaps them again before it loads."""
    if pretrained and arguments.get("features_only"):
        raise ValueError("features_only would rename a swapped model's weights. Use its forward_intermediates.")
    model: Any = timm.create_model(base, **arguments)
    update_model_args(model, base=base)
    for swap in norm_swaps:
        swap_norms(model, **swap)
    if pretrained:
        sizes = {"num_classes": model.num_classes, "in_chans": arguments.get("in_chans", 3)}
        load_pretrained(model, cache_dir=arguments.get("cache_dir"), **sizes)
    return model


def _is_within(site: str, name: str) -> bool:
    return not name or site.startswith(f"{name}.")


def _select(norms: list[FoundNorm], selectors: Sequence[str]) -> list[FoundNorm]:
    def matches(norm: FoundNorm, selector: str) -> bool:
        return norm.kind.lower() == selector.lower() or any(
            fnmatch.fnmatchcase(norm.site, pattern) for pattern in (selector, f"{selector}.*")
        )

    for selector in selectors or [""]:
        if not any(matches(norm, selector) for norm in norms):
            kinds = ", ".join(dict.fromkeys(norm.kind for norm in norms))
            raise ValueError(
                f"No norm to swap is of the kind, or has the name, {selector!r}. "
                f"The kinds are {kinds}, and the names run from {norms[0].site} to {norms[-1].site}."
            )
    return [norm for norm in norms if any(matches(norm, selector) for selector in selectors)]


def _is_trained(norm: FoundNorm) -> bool:
    return any(not values.is_meta and bool(values.min() != values.max()) for values in norm.tensors().values())


def _leave_fused_paths(model: nn.Module) -> None:
    """Switches off the fused kernel of torch's encoder, which has LayerNorm built in and calls no module."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _swapped_design(design: Design, kinds: set[str], kept: set[str], swap: Mapping[str, Any]) -> Design:
    """Returns the design once the norms of `kinds` are replaced. `kept` are the kinds of those that stay."""
    norm, eps, groups = swap["norm"], swap["eps"], swap["groups"]
    if kinds & {*kept, *design.slot_norms} or (kept and (eps is not None or groups is not None)):
        raise RefusedCombinationError(
            "A zoo model's options could not describe this swap, so it could not be saved. Swap all norms of a kind, "
            f"without eps or groups, or build the model with {', '.join(NORM_OPTIONS)}."
        )
    stays = {"none", "cosine", *kept}
    swapped = dataclasses.replace(design, **{name: norm for name in NORM_OPTIONS if getattr(design, name) not in stays})
    in_use = swapped.norms_in_use
    swapped = dataclasses.replace(
        swapped,
        norm_args={k: v for k, v in design.norm_args.items() if any(takes_argument(kind, k) for kind in in_use)}
        | swap["norm_args"],
        norm_eps=(design.norm_eps if eps is None else eps) if any(map(takes_eps, in_use)) else None,
        norm_groups=(groups or design.norm_groups or DEFAULT_GROUPS) if "groupnorm" in in_use else None,
    )
    check_design(swapped)
    return swapped


def _adopt_design(model: ZooModel, design: Design) -> None:
    """Keeps the stamp and the saved arguments true."""
    changed = [name for name in (*NORM_OPTIONS, "norm_eps", "norm_groups") if name in saved_model_args(model)]
    values = {name: getattr(design, name) for name in ("norm", *changed)}
    given = {"norm_eps": design.norm_eps, "norm_groups": design.norm_groups}
    values |= {name: value for name, value in given.items() if value is not None}
    if design.norm_args or model.design.norm_args:
        values["norm_args"] = design.norm_args
    values = {name: "auto" if value is None else value for name, value in values.items()}
    update_model_args(model, **values)
    model.design, model.options = design, model.options | values


def _replacement(old: FoundNorm, swap: Mapping[str, Any], design: Design | None) -> nn.Module:
    module, norm, eps = old.module, swap["norm"], swap["eps"]
    if design is not None and kind_of(module):
        return design.make_norm(norm, **vars(module)["normzoo_site"])
    if eps is None and takes_eps(norm):
        eps = getattr(module, "eps", None)
    return create_norm(norm, old.dim or 0, eps, groups=swap["groups"], norm_args=swap["norm_args"])


@torch.no_grad()
def _carry_over(old: FoundNorm, new: nn.Module, norm_args: Mapping[str, Any]) -> list[str]:
    """Fills the new norm, except where `norm_args` gives an initial value. Returns the old keys that are left."""
    holder = nn.ModuleDict({"norm": new})
    own, saved = holder.state_dict(keep_vars=True), {f"norm.{key}": value for key, value in old.tensors().items()}
    for key, source in find_sources(saved, {old.kind}, holder).items():
        if f"{key.rpartition('.')[2]}_init" not in norm_args:
            value = saved.pop(source)
            own[key].copy_(value.reshape(own[key].shape))
            own[key].requires_grad_(own[key].requires_grad and value.requires_grad)
    return [old.site + key.removeprefix("norm") for key in saved]


def _mark_weights(model: nn.Module, norm: str, some_sites: list[str] | None) -> None:
    """Adds a key, so that the weights do not load unnoticed into a model with other norms."""
    if some_sites is None:
        for name in [name for name, _ in model.named_buffers(recurse=False) if name.startswith(_MARK)]:
            delattr(model, name)
    else:
        norm += f"_at_{zlib.crc32(' '.join(some_sites).encode()):08x}"
    mark = torch.zeros(1, dtype=torch.uint8, device=get_device_dtype(model)["device"])
    model.register_buffer(_MARK + norm.replace(".", "_"), mark)


def _record_swap(model: Any, swap: dict[str, Any]) -> None:
    """Has timm save one of its models as `normzoo_swapped`."""
    if architecture := getattr(model, "pretrained_cfg", {}).get("architecture"):
        saved = saved_model_args(model)
        base = saved.get("base", architecture)
        update_model_args(model, base=base, norm_swaps=[*saved.get("norm_swaps", ()), swap])
        model.pretrained_cfg = model.default_cfg = model.pretrained_cfg | {"architecture": SWAPPED_ARCHITECTURE}
