"""What was built: each norm and gate of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from .discovery import find_gates, find_norms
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
    """Returns each norm's site, kind, axes and eps, and each gate, in an object that prints as two tables.

    Args:
        model: A zoo model or any other.
    """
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


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def text(value: object) -> str:
        return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    cells = [list(header), *([text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
