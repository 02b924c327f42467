"""What was built: each norm and gate of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import timm.layers
from torch import nn

from .discovery import find_norms
from .layers.gates import Gate
from .layers.residual import Block


@dataclass(frozen=True)
class NormRow:
    site: str
    kind: str
    dim: int | None
    axes: tuple[str, ...] | None  # what its statistics pool over; None if it does not say
    eps: float | None


@dataclass(frozen=True)
class GateRow:
    site: str
    kind: str
    size: int
    mean: float | None  # of the magnitudes; None where the value depends on the input, or is not in memory


@dataclass(frozen=True, repr=False)
class Description:
    """Prints as two tables."""

    norms: list[NormRow]
    gates: list[GateRow]

    def __repr__(self) -> str:
        norms = [
            (
                row.site,
                row.kind,
                row.dim,
                "?" if row.axes is None else ", ".join(row.axes) or "pointwise",
                row.eps,
            )
            for row in self.norms
        ]
        gates = [(row.site, row.kind, row.size, row.mean) for row in self.gates]
        return "\n\n".join(
            [
                text_table(("norm", "kind", "width", "axes", "eps"), norms) if norms else "no norms",
                text_table(("gate", "kind", "size", "mean magnitude"), gates) if gates else "no gates",
            ]
        )


def describe(model: nn.Module) -> Description:
    """Each norm's site, kind, axes and eps, and each gate, for a zoo model or any other."""
    norms = [
        NormRow(norm.site, norm.kind, norm.dim, norm.axes, getattr(norm.module, "eps", None))
        for norm in find_norms(model)
    ]
    gates = [
        GateRow(site, kind, values.numel(), None if values.is_meta else values.float().abs().mean().item())
        for site, kind, values in find_gates(model)
    ]
    gates += [
        GateRow(f"{site}.modulation", "adaln-zero", block.modulation.linear.in_features, None)
        for site, block in model.named_modules()
        if isinstance(block, Block) and block.modulation is not None and block.adaln_gate_positions()
    ]
    return Description(norms, gates)


def find_gates(model: nn.Module) -> Iterator[tuple[str, str, nn.Parameter]]:
    """The site, kind and values of each gate that is a parameter."""
    for site, module in model.named_modules():
        if isinstance(module, Gate):
            yield site, "fixup" if site.endswith("fixup_gain") else module.kind, module.weight
        elif isinstance(module, timm.layers.LayerScale | timm.layers.LayerScale2d):
            yield site, "layerscale", module.gamma
        elif type(module).__name__.endswith(("Block", "BlockClassAttn")):  # timm's CaiT and ConvNeXt
            for name, values in module.named_parameters(recurse=False):
                if name.startswith("gamma"):
                    yield f"{site}.{name}", "layerscale", values


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def text(value: object) -> str:
        return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    cells = [list(header), *([text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
