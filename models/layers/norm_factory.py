"""Builds a registered norm, and says what it takes."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ... import arguments as plugin_arguments
from ...errors import RefusedCombinationError
from .norms import NORMS, ActNorm, GroupNorm, Norm, NormSite


def takes_eps(name: str) -> bool:
    factory = NORMS[name]
    if isinstance(factory, type) and issubclass(factory, Norm):
        return factory.default_eps is not None
    return "eps" in inspect.signature(factory).parameters


def is_per_token(name: str) -> bool:
    """Returns whether a token's output depends on that token alone. A user's norm may declare `axes` too."""
    return not {"batch", "tokens"} & set(getattr(NORMS[name], "axes", ()))


def treats_tokens_apart(norm: nn.Module) -> bool:
    """Returns whether leaving tokens out is known to change nothing for the rest. ActNorm's first batch pools them."""
    is_known = NORMS.is_built_in(kind_of(norm)) and not isinstance(norm, ActNorm | GroupNorm)
    return is_known and "batch" not in getattr(norm, "axes", ())


def reserved_arguments(name: str) -> set[str]:
    """Returns those that `norm_args` cannot set, since normzoo or an option of their own does."""
    factory = NORMS[name]
    return {"eps", "base_dim", *["affine"] * NORMS.is_built_in(name), *["groups"] * (factory is GroupNorm)}


def takes_argument(name: str, argument: str) -> bool:
    return plugin_arguments.takes(NORMS[name], argument, reserved_arguments(name))


def has_optional_affine(name: str) -> bool:
    """Returns whether it is a user's norm with an argument `affine` whose default is not False."""
    factory = NORMS[name]
    if NORMS.is_built_in(name) or (isinstance(factory, type) and issubclass(factory, Norm)):
        return False
    parameter = inspect.signature(factory).parameters.get("affine")
    return parameter is not None and parameter.default not in (parameter.empty, False)


def create_norm(
    name: str,
    dim: int,
    eps: float | None = None,
    *,
    groups: int | None = None,
    affine: bool = True,
    single_token: bool = False,
    norm_args: Mapping[str, Any] | None = None,
    base_dim: int | None = None,
    site: NormSite | None = None,
) -> nn.Module:
    """Builds a norm over the last axis.

    Args:
        name: A name from `list_norms()`.
        dim: The number of channels.
        eps: Its ε, if it has one. By default, its own.
        groups: For `groupnorm`.
        affine: False drops γ and β, in a norm that takes this argument.
        single_token: Whether it will see one token an image, which some norms cannot normalise.
        norm_args: Its own hyperparameters, such as `{"alpha_init": 0.8}` for `dyt`.
        base_dim: Its width in the base of a model that has `base_width`. By default, `dim`.
        site: Where it sits, for a norm that takes this argument.
    """
    name = NORMS.resolve(name)
    factory = NORMS[name]
    taken = inspect.signature(factory).parameters
    known = {"affine": affine, "base_dim": base_dim or dim, "site": site}
    needed = {key for key, parameter in taken.items() if parameter.default is parameter.empty}
    arguments: dict[str, Any] = {key: value for key, value in known.items() if key in taken and value is not None}
    if affine and "affine" not in needed:
        arguments.pop("affine", None)  # its own default stands
    if "site" in taken and taken["site"].default not in (None, inspect.Parameter.empty):
        arguments.pop("site", None)  # a hyperparameter of that name
    if site is None and "site" in needed - set(norm_args or ()):
        raise ValueError(f"The norm {name!r} asks for its site, which only a model of the zoo can tell it.")
    if norm_args:
        arguments |= plugin_arguments.checked(
            factory, norm_args, "norm_args", f"norm={name!r}", reserved_arguments(name)
        )
    if eps is not None:
        if not takes_eps(name):
            raise ValueError(f"The norm {name!r} has no epsilon to set.")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be a finite number of at least 0, not {eps!r}.")
        arguments["eps"] = eps
    if groups is not None:
        if factory is not GroupNorm:
            raise ValueError(f"The norm {name!r} has no groups to set.")
        arguments["groups"] = groups
    norm: Any = factory(dim, **arguments)
    if not isinstance(norm, nn.Module):
        raise ValueError(f"The norm {name!r} must build an nn.Module, but gave {type(norm).__name__}.")
    if not affine and "affine" not in taken and any(values.numel() == dim for values in norm.parameters()):
        warnings.warn(
            f"Under adaLN the built-in norms drop their gain and bias, but {name!r} keeps all its parameters. "
            "For a fair comparison, give it an argument `affine`, which will be false there.",
            stacklevel=1,
        )

    axes = getattr(norm, "axes", ())
    is_single = {"channels": dim == getattr(norm, "groups", 1), "tokens": single_token}
    if axes and all(is_single.get(axis, False) for axis in axes):
        raise RefusedCombinationError(
            f"{name} takes its statistics over {' and '.join(axes)}, which hold a single value "
            f"at a site of width {dim}: its output would not depend on the size of its input."
        )
    if isinstance(norm, GroupNorm) and single_token and dim == 2 * norm.groups:
        raise RefusedCombinationError(
            f"groupnorm with norm_groups={norm.groups} on one token of width {dim} standardises pairs of values, "
            "which leaves only a sign of each pair and next to no gradient.",
            "norm_groups",
        )
    # Lets describe(), swap_norms() and the init rules find norms of any class, and rebuild them.
    vars(norm)["normzoo_kind"] = name
    vars(norm)["normzoo_site"] = known | {"dim": dim, "single_token": single_token}
    return norm


def kind_of(module: nn.Module) -> str | None:
    """Returns the name under which `create_norm` built this module, if it did."""
    return vars(module).get("normzoo_kind")
