"""Replaces the norms of a model that is already built."""

import dataclasses
from typing import Any, TypeVar

import torch
from timm.layers import get_device_dtype
from timm.models._input import update_model_args
from torch import Tensor, nn

from .base import ZooModel
from .design import NORM_OPTIONS, Design
from .discovery import FoundNorm, find_norms
from .layers.norms import DEFAULT_GROUPS, NORMS, Norm, create_norm, kind_of, takes_eps

Model = TypeVar("Model", bound=nn.Module)
_MARK = "norms_swapped_to_"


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


def swap_norms(model: Model, norm: str, eps: float | None = None, groups: int | None = None) -> Model:
    """Replaces every norm of `model` with `norm`, in place, and returns the model.

    γ and β carry over where both norms have them. Raises, and changes nothing, if it finds no norm
    or one that it cannot replace.
    """
    norm = NORMS.resolve(norm)
    found = list(find_norms(model))
    if not found:
        raise ValueError(f"Found no norm to replace in this {type(model).__name__}.")
    if unknown := [old for old in found if old.dim is None]:
        raise ValueError(
            f"Cannot replace {unknown[0].site} ({type(unknown[0].module).__name__}): "
            "its layout, or the activation inside it, is not known."
        )
    create_norm(norm, 2 * (groups or DEFAULT_GROUPS), eps, groups=groups)  # refuses an eps or groups that it lacks

    zoo_models = {name: module for name, module in model.named_modules() if isinstance(module, ZooModel)}
    designs = {name: _swapped_design(zoo.design, norm, eps, groups) for name, zoo in zoo_models.items()}
    replacements: dict[nn.Module, nn.Module] = {}
    for old in found:
        design = next(
            (d for name, d in designs.items() if f".{old.site}".startswith(f".{name}".rstrip(".") + ".")),
            None,
        )
        try:
            new = _replacement(old, norm, eps, groups, design)
        except ValueError as error:
            raise ValueError(f"At {old.site}: {error}") from None
        replacements[old.module] = new.to(**get_device_dtype(model)).train(old.module.training)

    for old in found:
        parent, _, name = old.site.rpartition(".")
        model.get_submodule(parent).add_module(name, replacements[old.module])
    for name, design in designs.items():
        _adopt_design(zoo_models[name], design)
    if not designs:
        _mark_weights(model, f"{norm}_{groups or DEFAULT_GROUPS}" if norm == "groupnorm" else norm)
    return model


def _swapped_design(design: Design, norm: str, eps: float | None, groups: int | None) -> Design:
    changes: dict[str, Any] = {name: norm for name in NORM_OPTIONS if getattr(design, name) not in ("none", "cosine")}
    changes["norm_eps"] = (design.norm_eps if eps is None else eps) if takes_eps(norm) else None
    changes["norm_groups"] = (groups or design.norm_groups or DEFAULT_GROUPS) if norm == "groupnorm" else None
    swapped = dataclasses.replace(design, **changes)
    swapped.check()
    return swapped


def _adopt_design(model: ZooModel, design: Design) -> None:
    """Keeps the stamp and the saved arguments true."""
    changed = [name for name in (*NORM_OPTIONS, "norm_eps", "norm_groups") if name in model._model_args]
    values = {name: getattr(design, name) for name in ("norm", *changed)}
    given = {"norm_eps": design.norm_eps, "norm_groups": design.norm_groups}
    values |= {name: value for name, value in given.items() if value is not None}
    update_model_args(model, **{name: "auto" if value is None else value for name, value in values.items()})
    model.design = design


def _replacement(old: FoundNorm, norm: str, eps: float | None, groups: int | None, design: Design | None) -> nn.Module:
    module = old.module
    if design is not None and kind_of(module):
        new = design.make_norm(norm, **vars(module)["normzoo_site"])
    else:
        kept_eps = getattr(module, "eps", None) if takes_eps(norm) else None
        new = create_norm(norm, old.dim or 0, kept_eps if eps is None else eps, groups=groups)
    if isinstance(new, Norm):
        for name in ("weight", "bias"):
            source, target = getattr(module, name, None), getattr(new, name)
            if isinstance(source, Tensor) and target is not None and source.shape == target.shape:
                setattr(new, name, nn.Parameter(source.detach().clone(), source.requires_grad))
    if old.channels_first or (hasattr(module, "act") and not kind_of(module)):
        return SwappedNorm(new, module, old.channels_first)
    return new


def _mark_weights(model: nn.Module, norm: str) -> None:
    """Adds a key, so that the weights do not load unnoticed into the model as timm builds it."""
    for name in [name for name in model._buffers if name.startswith(_MARK)]:
        delattr(model, name)
    mark = torch.zeros(1, dtype=torch.uint8, device=get_device_dtype(model)["device"])
    model.register_buffer(_MARK + norm.replace(".", "_"), mark)
