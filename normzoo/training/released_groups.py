"""How release 0.1.0 grouped parameters. Its checkpoints do not say, and their optimiser state is in that order."""

from torch import nn

from ..config.schema import OptimConfig
from .optimizer import parameter_groups

_NOT_FOR_MUON = (
    *("head.*", "fc.*", "classifier.*", "patch_embed.*", "stem.*"),
    *("*.dw.weight", "*.proj_l.weight", "*.proj_w.weight"),
)


def released_group_names(model: nn.Module, config: OptimConfig) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = parameter_groups(model, config, getattr(model, "no_weight_decay", set)(), _NOT_FOR_MUON)
    return [[names[parameter] for parameter in group["params"]] for group in groups]
