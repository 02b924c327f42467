"""A model's sizes against those of its base: the model that it is scaled to train like."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import RefusedCombinationError

BASE_OPTIONS = ("base_width", "base_heads", "base_depth")


@dataclass(frozen=True)
class Ratios:
    """The model's size over its base's."""

    width: float = 1.0
    heads: float = 1.0
    depth: float = 1.0

    @property
    def head_dim(self) -> float:
        return self.width / self.heads


class Growth(NamedTuple):
    """A parameter's outputs and inputs over those that it has in the base. A vector has outputs only."""

    outputs: float = 1.0
    inputs: float = 1.0


def resolve_base(options: Mapping[str, Any], width: int, heads: int | None, depth: int) -> dict[str, Any]:
    """Returns the design's `ratios`, and its base options with None for those that equal the model's own sizes."""
    given_width, given_heads, given_depth = (options.get(name) for name in BASE_OPTIONS)
    if given_heads and not given_width:
        raise RefusedCombinationError("base_heads has no effect without base_width.", "base_heads")
    base_width, base_depth, base_heads = given_width or width, given_depth or depth, None
    if heads is not None:
        base_heads = given_heads or heads * base_width / width
        if given_width and (base_heads % 1 or base_width % base_heads) and not width % heads:
            problem = f"base_heads={given_heads} does not" if given_heads else f"Heads of size {width // heads} do not"
            raise RefusedCombinationError(
                f"{problem} divide base_width={base_width}. Give the base's number of heads as base_heads.",
                "base_width",
                "base_heads",
            )
    return {
        "ratios": Ratios(width / base_width, heads / base_heads if heads and base_heads else 1.0, depth / base_depth),
        "base_width": None if base_width == width else base_width,
        "base_heads": None if not base_heads or base_heads == heads else int(base_heads),
        "base_depth": None if base_depth == depth else base_depth,
    }
