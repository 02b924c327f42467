"""ViT, CaiT, ConvNeXt and DiT with pluggable norms and placements. The import registers them in timm."""

from .models.catalog import MODELS as _MODELS
from .models.description import describe
from .models.layers.gates import GATES as _GATES
from .models.layers.norms import NORMS as _NORMS
from .models.layers.norms import create_norm, register_norm
from .models.layers.placements import PLACEMENTS as _PLACEMENTS
from .models.layers.placements import Site, Slots, register_placement
from .models.stamp import WeightsMismatchError
from .models.swap import swap_norms
from .stability.monitor import Monitor

__version__ = "0.2.0"
__all__ = [
    "Monitor",
    "Site",
    "Slots",
    "WeightsMismatchError",
    "create_norm",
    "describe",
    "list_gates",
    "list_models",
    "list_norms",
    "list_placements",
    "register_norm",
    "register_placement",
    "swap_norms",
]


def list_models() -> list[str]:
    return list(_MODELS)


def list_norms() -> list[str]:
    return _NORMS.names()


def list_placements() -> list[str]:
    return _PLACEMENTS.names()


def list_gates() -> list[str]:
    return _GATES.names()
