"""ViT, CaiT, ConvNeXt and DiT with pluggable norms and placements, and a trainer. The import registers them in timm."""

import importlib
from typing import TYPE_CHECKING, Any

from .importing import collector_paused as _collector_paused

with _collector_paused():
    importlib.import_module("timm")

from .errors import TrialCrashedError, UserError
from .models.catalog import MODELS as _MODELS
from .models.description import describe
from .models.layers.attention import attention_layers
from .models.layers.attention_step import AttentionSite, register_attention
from .models.layers.connections import RESIDUALS as _RESIDUALS
from .models.layers.connections import Connection, ConnectionSite, register_residual
from .models.layers.gates import GATES as _GATES
from .models.layers.gates import register_gate
from .models.layers.inits import WeightInfo, register_init
from .models.layers.norm_factory import create_norm
from .models.layers.norms import NORMS as _NORMS
from .models.layers.norms import NormSite, register_norm
from .models.layers.placements import PLACEMENTS as _PLACEMENTS
from .models.layers.placements import Site, Slots, register_placement
from .models.mup import param_groups
from .models.stamp import WeightsMismatchError
from .models.swap import swap_norms
from .stability.monitor import Monitor, StabilityWarning
from .stability.probes import register_probe
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.comparison import compare
    from .api.diagnosis import Diagnosis, diagnose
    from .api.inspection import Inspection, inspect
    from .api.reporting import Report, report
    from .api.runs import Run, evaluate, load_run, train
    from .api.sweeps import Sweep, load_sweep, sweep
    from .callbacks import register_callback
    from .config.optimizers import register_optimizer
    from .config.presets import register_preset
    from .config.schedule import register_schedule

# These bring heavy libraries, and are imported when they are first used.
_LAZY = {
    "compare": ".api.comparison",
    **dict.fromkeys(["Diagnosis", "diagnose"], ".api.diagnosis"),
    **dict.fromkeys(["Inspection", "inspect"], ".api.inspection"),
    **dict.fromkeys(["Report", "report"], ".api.reporting"),
    **dict.fromkeys(["Run", "evaluate", "load_run", "train"], ".api.runs"),
    **dict.fromkeys(["Sweep", "load_sweep", "sweep"], ".api.sweeps"),
    "register_callback": ".callbacks",
    "register_optimizer": ".config.optimizers",
    "register_preset": ".config.presets",
    "register_schedule": ".config.schedule",
}
__all__ = [
    "AttentionSite",
    "Connection",
    "ConnectionSite",
    "Diagnosis",
    "Inspection",
    "Monitor",
    "NormSite",
    "Report",
    "Run",
    "Site",
    "Slots",
    "StabilityWarning",
    "Sweep",
    "TrialCrashedError",
    "UserError",
    "WeightInfo",
    "WeightsMismatchError",
    "attention_layers",
    "compare",
    "create_norm",
    "describe",
    "diagnose",
    "evaluate",
    "inspect",
    "list_gates",
    "list_models",
    "list_norms",
    "list_placements",
    "list_residuals",
    "load_run",
    "load_sweep",
    "param_groups",
    "register_attention",
    "register_callback",
    "register_gate",
    "register_init",
    "register_norm",
    "register_optimizer",
    "register_placement",
    "register_preset",
    "register_probe",
    "register_residual",
    "register_schedule",
    "report",
    "swap_norms",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'normzoo' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def list_models() -> list[str]:
    """Returns the zoo's names for `timm.create_model`."""
    return list(_MODELS)


def list_norms() -> list[str]:
    """Returns the names that the option `norm` takes."""
    return _NORMS.names()


def list_placements() -> list[str]:
    """Returns the names that the option `placement` takes."""
    return _PLACEMENTS.names()


def list_gates() -> list[str]:
    """Returns the names that the option `gate` takes."""
    return _GATES.names()


def list_residuals() -> list[str]:
    """Returns the names that the option `residual` takes."""
    return _RESIDUALS.names()
