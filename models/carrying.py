"""Which weights carry over into a model of another design: the one rule of `transfer` and `swap_norms`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..internals import AnyConv
from .discovery import FoundNorm, find_norms
from .layers.norms import Norm

_SYNONYMS = {"gamma": "weight", "beta": "bias"}
_NEUTRAL = {"weight": 1, "bias": 0}


def shape_of(entry: Any) -> Any:
    """Returns a tensor's shape. A quantised layer's state also holds a dtype, and a tuple of its weight and bias."""
    return tuple(map(shape_of, entry)) if isinstance(entry, tuple) else getattr(entry, "shape", None)


def find_sources(saved: Mapping[str, Any], saved_norms: Collection[str], model: nn.Module) -> dict[str, str]:
    """Returns the key in `saved` for each of the model's that it can fill. `saved_norms` are the kinds that it has."""
    own = model.state_dict()
    sources = {key: key for key in own if key in saved and shape_of(saved[key]) == shape_of(own[key])}
    keys_within = defaultdict(list)
    for key in saved:
        for site in itertools.accumulate(key.split(".")[:-1], "{}.{}".format):
            keys_within[site].append(key)
    for norm in find_norms(model):
        theirs = _by_last_name(keys_within[norm.site])
        is_new_plugin = norm.kind not in saved_norms and not isinstance(norm.module, Norm)
        for name, key in _by_last_name(_own_keys(norm)).items():
            if is_new_plugin and name in _NEUTRAL and not _is_all(own[key], _NEUTRAL[name]):
                sources.pop(key, None)  # it means something else, as the w of (1 + w) · x does
            elif name in theirs and _sides(saved[theirs[name]]) == _sides(own[key]):
                sources.setdefault(key, theirs[name])
    return sources


def _own_keys(norm: FoundNorm) -> list[str]:
    """Returns a norm's keys. Those of a norm inside it are its own, and those of a layer are not."""
    modules = norm.module.named_modules(prefix=norm.site)
    layers = tuple(f"{site}." for site, module in modules if isinstance(module, nn.Linear | AnyConv))
    state = norm.module.state_dict(prefix=f"{norm.site}.")
    return [key for key, value in state.items() if isinstance(value, Tensor) and not key.startswith(layers)]


def _by_last_name(keys: Iterable[str]) -> dict[str, str]:
    """Returns those keys that the last part of their name identifies."""
    names = {key: _SYNONYMS.get(last := key.rpartition(".")[2], last) for key in keys}
    counts = Counter(names.values())
    return {name: key for key, name in names.items() if counts[name] == 1}


def _is_all(tensor: Tensor, value: float) -> bool:
    return tensor.is_meta or bool((tensor == value).all())


def _sides(tensor: Tensor) -> list[int]:
    return [side for side in tensor.shape if side != 1]
