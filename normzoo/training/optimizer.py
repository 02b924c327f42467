"""timm's optimisers by name, with the parameter groups that a recipe asks for."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from timm.optim import (
    create_optimizer_v2,
    get_optimizer_info,
    list_optimizers,
    muon,
    param_groups_layer_decay,
    param_groups_weight_decay,
)
from torch import nn
from torch.optim import Optimizer

from ..config.schema import OptimConfig
from ..models.discovery import find_gains
from ..models.names import RefusedCombinationError, suggest

# Muon orthogonalises hidden matrices only; these go to its AdamW fallback.
_NOT_HIDDEN = (
    *("head.*", "fc.*", "classifier.*", "patch_embed.*", "stem.*"),
    *("*.dw.weight", "*.proj_l.weight", "*.proj_w.weight"),
)


def create_optimizer(model: nn.Module, config: OptimConfig) -> Optimizer:
    """Raises ValueError for an option that this optimiser would ignore."""
    return _create(model, config, exempt=set(find_gains(model)))


def adopt_saved_groups(optimizer: Optimizer, saved: dict[str, Any], model: nn.Module, config: OptimConfig) -> None:
    """Regroups the parameters if the saved state is of a run that decays gains with several axes, as 0.1.0 does."""
    if [len(group["params"]) for group in saved["param_groups"]] != [len(g["params"]) for g in optimizer.param_groups]:
        optimizer.param_groups[:] = _create(model, config, exempt=set()).param_groups


def _parameter_groups(model: nn.Module, config: OptimConfig, exempt: set[str]) -> list[dict[str, Any]]:
    is_muon = "muon" in config.name
    options: dict[str, Any] = {
        "weight_decay": config.weight_decay,
        "no_weight_decay_list": {*getattr(model, "no_weight_decay", set)(), *exempt},
        "fallback_list": _NOT_HIDDEN if is_muon else (),
        "fallback_no_weight_decay": is_muon,
    }
    if config.layer_decay is None:
        return param_groups_weight_decay(model, **options)
    return param_groups_layer_decay(model, layer_decay=config.layer_decay, **options)


def _create(model: nn.Module, config: OptimConfig, exempt: set[str]) -> Optimizer:
    arguments = _arguments(config)
    parameter = next(model.parameters())
    if config.name in ("adam", "adamw") and parameter.device.type in ("cpu", "cuda"):
        arguments["fused"] = True
    optimizer = create_optimizer_v2(_parameter_groups(model, config, exempt), config.name, lr=config.lr, **arguments)
    if config.independent_decay:
        if not config.lr or not _decays_apart_from_gradient(config):
            raise RefusedCombinationError(
                f"independent_decay needs a rate above 0 and an optimiser that multiplies its weights by "
                f"1 − rate × decay, as adamw, radamw, sgdw and muon do; {config.name} at {config.lr:g} does not"
            )
        for group in optimizer.param_groups:
            group["weight_decay"] /= config.lr
    return optimizer


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)


@contextlib.contextmanager
def orthogonalizing_in_fp32() -> Iterator[None]:
    """timm's Muon has no option for it, and its bf16 products are nine times slower on a CPU without bf16."""
    in_bf16 = muon.zeropower_via_newtonschulz
    muon.zeropower_via_newtonschulz = functools.partial(in_bf16, dtype=torch.float32)
    try:
        yield
    finally:
        muon.zeropower_via_newtonschulz = in_bf16


def _arguments(config: OptimConfig) -> dict[str, Any]:
    names: Any = list_optimizers()
    if config.name not in names:
        raise ValueError(
            f"the name {config.name!r} is no optimiser's.{suggest(config.name, names)} "
            "`normzoo list optimizers` shows them all"
        )
    info = get_optimizer_info(config.name)
    if info.second_order:
        raise ValueError(f"the name {config.name} is a second-order optimiser's, and the trainer keeps no graph for it")
    arguments: dict[str, Any] = {}
    for name, is_taken in (("betas", info.has_betas), ("eps", info.has_eps), ("momentum", info.has_momentum)):
        if getattr(config, name) is not None:
            if not is_taken:
                raise RefusedCombinationError(f"{name} has no effect: {config.name} does not take it")
            arguments[name] = getattr(config, name)
    if config.betas is not None:
        if len(config.betas) != info.num_betas:
            raise RefusedCombinationError(f"betas must hold {info.num_betas} numbers for {config.name}")
        arguments["betas"] = tuple(config.betas)
    return arguments


def _decays_apart_from_gradient(config: OptimConfig) -> bool:
    """Tries it: without a gradient, decoupled decay alone moves a weight. timm does not record which do so."""
    weight = nn.Parameter(torch.ones(4, 4, device="cpu"))
    optimizer = create_optimizer_v2([weight], config.name, lr=0.1, weight_decay=0.5, **_arguments(config))
    for lr in (0.1, 0.2):
        set_learning_rate(optimizer, lr)
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
    return torch.allclose(weight, torch.full_like(weight, 0.95 * 0.9))
