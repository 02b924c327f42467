"""Probes of each block's parameters: gates and gains, gradients, and the size of an update."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..internals import full_tensor
from ..models.discovery import FoundNorm, find_gates, find_norms, find_part_parameters
from ..models.layers.norm_factory import kind_of
from ..models.layers.norms import NORMS, Norm
from ..models.structure import Structure
from .probes import OTHER, Readings, magnitude, ratio


def _watched_parameters(norm: FoundNorm) -> list[tuple[str, Tensor]]:
    """Returns γ, those that a built-in norm names, and all the others of a user's norm, each with its probe."""
    parameters = dict(norm.module.named_parameters())
    names = dict(getattr(norm.module, "probe_names", {}))
    if (kind := kind_of(norm.module)) and not (NORMS.is_built_in(kind) and isinstance(norm.module, Norm)):
        names = {name: f"{norm.kind}_{name}" for name in parameters} | names
    names["weight"] = "norm_gain"
    return [(probe, parameters[name]) for name, probe in names.items() if name in parameters]


def _joint_magnitude(tensors: Iterable[Tensor]) -> Tensor:
    first, *others = map(magnitude, tensors)
    return magnitude(torch.stack([first, *(other.to(first.device) for other in others)]))


class BlockParameters:
    """A model's parameters, grouped by the label of their block."""

    def __init__(self, structure: Structure, blocks: Mapping[str, nn.Module]) -> None:
        model = structure.model
        label_of: dict[Tensor, str] = {
            parameter: label for label, block in blocks.items() for parameter in block.parameters()
        }
        self.groups: dict[str, list[nn.Parameter]] = {label: [] for label in (*blocks, OTHER)}
        for parameter in model.parameters():
            self.groups[label_of.get(parameter, OTHER)].append(parameter)

        is_matrix = {name: role not in ("gain", "bias") for name, role in structure.roles.items()}
        self._matrices = [parameter for name, parameter in model.named_parameters() if is_matrix[name]]

        watched: list[tuple[str, Tensor]] = [("gate", values) for _, _, values in find_gates(model)]
        watched += [pair for norm in find_norms(model) for pair in _watched_parameters(norm)]
        watched += [
            (f"{kind}_{name.removesuffix('.weight').replace('.', '_')}", values)
            for _, kind, name, values in find_part_parameters(model)
        ]
        self.watched: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        for probe, values in watched:
            self.watched[probe, label_of.get(values, OTHER)].append(values)

    def read_values(self) -> Readings:
        """Returns the mean absolute values of the parameters of gates, norms, residual schemes and attentions."""
        readings: Readings = defaultdict(dict)
        for (probe, label), tensors in self.watched.items():
            values = torch.cat([full_tensor(tensor.detach()).flatten() for tensor in tensors])
            readings[probe][label] = values.float().abs().mean()
        return readings

    def read_gradients(self, optimizer: Optimizer | None) -> Readings:
        # A fused optimiser under a GradScaler is handed gradients that are still scaled.
        scale = getattr(optimizer, "grad_scale", None)
        groups = optimizer.param_groups if optimizer is not None and "betas" in optimizer.defaults else []
        eps = {p: g["eps"] for g in groups if isinstance(g.get("eps"), float) and g["eps"] > 0 for p in g["params"]}
        readings: Readings = defaultdict(dict)
        for label, parameters in self.groups.items():
            norms = {p: magnitude(p.grad) for p in parameters if p.grad is not None}
            if scale is not None:
                norms = {p: norm / scale.to(norm.device).reshape(()) for p, norm in norms.items()}
            if norms:
                readings["grad_norm"][label] = _joint_magnitude(norms.values())
            if over_eps := {p: norm / eps[p] for p, norm in norms.items() if p in eps}:
                count = sum(parameter.numel() for parameter in over_eps)
                readings["grad_rms_over_eps"][label] = _joint_magnitude(over_eps.values()) / count**0.5
        return readings

    def copy_matrices(self) -> dict[nn.Parameter, Tensor]:
        return {p: p.detach().clone() for p in self._matrices}

    def read_update(self, before: dict[nn.Parameter, Tensor]) -> Readings:
        """Returns the update ratios of the matrices alone: norm gains, at about 1, would swamp the denominator."""
        ratios: dict[str, Tensor | float] = {}
        for label, parameters in self.groups.items():
            if matrices := [parameter for parameter in parameters if parameter in before]:
                change = _joint_magnitude(matrix.detach() - before[matrix] for matrix in matrices)
                ratios[label] = ratio(change, _joint_magnitude(before[matrix] for matrix in matrices))
        return {"update_ratio": ratios}
