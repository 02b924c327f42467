"""The stamp that weights carry, and the check that they belong in the model that loads them."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .base_size import BASE_OPTIONS
from .design import LATER_OPTIONS, NORM_OPTIONS, Design

STAMP_KEY = "_extra_state"
_ABSENT_UNLESS_SET = ("norm_args", "stem_type", *BASE_OPTIONS, *LATER_OPTIONS)
_logger = logging.getLogger("normzoo")


class WeightsMismatchError(ValueError, RuntimeError):
    """The weights were made for another design. Also a RuntimeError, as torch's loading errors are."""


def encode(stamp: Mapping[str, Any]) -> Tensor:
    """Returns JSON as bytes in a tensor, which every checkpoint format can hold."""
    return torch.tensor(list(json.dumps(stamp, sort_keys=True).encode()), dtype=torch.uint8, device="cpu")


def decode(stamp: Tensor) -> dict[str, Any]:
    try:
        # Scripts that average or cast checkpoints turn every tensor into floats.
        return dict(json.loads(bytes(stamp.float().round().int().tolist())))
    except (ValueError, TypeError) as error:
        raise WeightsMismatchError(f"The weights' stamp ({STAMP_KEY}) is damaged: {error}") from None


def twin_stamp(design: Design, placement: str) -> dict[str, Any]:
    """Returns what unstamped weights are taken to be. What their keys show, such as a gate, is left to the keys."""
    stamp = {name: "layernorm" for name in NORM_OPTIONS if getattr(design, name) != "none"}
    stamp |= {"norm": "layernorm", "placement": placement}
    if design.conditioning != "none":
        stamp |= {"conditioning": "adaln-zero", "final_norm": "layernorm"}
    return stamp | {"fixnorm": False}


def compare(saved_stamp: Mapping[str, Any], own_stamp: Mapping[str, Any]) -> list[str]:
    """Returns the differences. An option that the saved stamp lacks is one only if its absence means "not set"."""
    return [
        f"{name} is {_shown(name, value)} in the weights and {_shown(name, own_stamp.get(name))} in the model"
        for name, value in {**dict.fromkeys(_ABSENT_UNLESS_SET), **saved_stamp}.items()
        if own_stamp.get(name) != value
    ]


def _shown(name: str, value: Any) -> str:
    return repr(LATER_OPTIONS.get(name) if value is None else value)


def refuse(differences: Collection[str]) -> None:
    """Raises if there are any."""
    if differences:
        raise WeightsMismatchError(
            f"These weights do not belong in this model: {'; '.join(differences)}. Build the model with the "
            "options that the weights were trained with, or with transfer=True to load the tensors that fit."
        )


def reconcile(
    weights: Mapping[str, Tensor],
    saved_stamp: Mapping[str, Any],
    own: Mapping[str, Tensor],
    own_stamp: Mapping[str, Any],
    head_prefixes: tuple[str, ...],
    transfer: bool,
) -> dict[str, Tensor]:
    """Returns the tensors to load in place of `weights`. Keys of the head are left to the caller's `strict`."""
    differences = compare(saved_stamp, own_stamp)
    fitting = {key for key in weights if key in own and _shape(weights[key]) == _shape(own[key])}
    if saved_stamp.get("residual") != own_stamp.get("residual"):  # two schemes may mean different things by one name
        fitting = {key for key in fitting if not {"connection", "stream_ends"} & set(key.split("."))}
    unused = [key for key in weights if key not in fitting]
    unfilled = [key for key in own if key not in fitting]
    if transfer and saved_stamp.get("sigma_reparam") != own_stamp.get("sigma_reparam"):
        raise WeightsMismatchError(
            "Weights cannot be transferred to or from sigma_reparam, under which a matrix has no size of its own."
        )
    if transfer:
        _logger.warning(
            "Transferred %d of the model's %d tensors (%s).\n  Not carried over: %s\n  Left as initialised: %s",
            len(fitting),
            len(own),
            "; ".join(differences) or "no stamped option differs",
            summarize(unused),
            summarize(unfilled),
        )
        return {key: weights[key] if key in fitting else value for key, value in own.items()}

    if not differences:
        key_problems = {
            "they lack": [key for key in unfilled if key not in weights],
            "the model has no place for": [key for key in unused if key not in own],
            "the shapes differ for": [key for key in unused if key in own],
        }
        for problem, keys in key_problems.items():
            if backbone := [key for key in keys if not key.startswith(head_prefixes)]:
                differences.append(f"{problem} {summarize(backbone, limit=6)}")
    refuse(differences)
    return dict(weights)


def _shape(entry: Any) -> Any:
    """Returns a tensor's shape. A quantised layer's state also holds a dtype, and a tuple of its weight and bias."""
    return tuple(map(_shape, entry)) if isinstance(entry, tuple) else getattr(entry, "shape", None)


def summarize(keys: Iterable[str], limit: int | None = None) -> str:
    """Lists keys, with those that differ only in the numbers of their stage and block folded into one."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        pattern = ".".join("*" if part.isdigit() else part for part in key.split("."))
        groups.setdefault(pattern, []).append(key)
    names = [_fold(pattern, members) for pattern, members in groups.items()]
    if limit is not None and len(names) > limit:
        names[limit:] = [f"and {len(names) - limit} more"]
    return ", ".join(names) or "nothing"


def _fold(pattern: str, members: Collection[str]) -> str:
    return next(iter(members)) if len(members) == 1 else f"{pattern} ({len(members)} tensors)"
