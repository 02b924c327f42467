"""What in a design is known to make training fail, and the change that removes it."""

from typing import Any, NamedTuple

from ..models.design import Design
from ..models.initialization import DEFAULT_STD
from ..models.layers.norms import NORMS

_PLAIN_NORM = {"model.norm": "layernorm"}
_LARGE = 3  # times the usual size of a gate or a weight


class Risk(NamedTuple):
    text: str
    overrides: dict[str, Any]


def design_risks(design: Design) -> list[Risk]:
    """Returns them, the likeliest cause first."""
    slots = [design.slots(role, index) for index in range(1, design.depth + 1) for role in design.roles]
    plain_norm = _PLAIN_NORM | ({"model.norm_args": "none"} if design.norm_args else {})
    plain_norm |= {"model.norm_groups": "auto"} if design.norm == "groupnorm" else {}
    plain_placement = {"model.placement": "pre" if "attention" in design.roles else "inner"}
    plain_placement |= {} if design.after_norm_init is None else {"model.after_norm_init": "auto"}
    is_users_norm, is_pointwise = design.norm in NORMS.added(), getattr(NORMS[design.norm], "axes", None) == ()
    risks: list[tuple[bool, str, dict[str, Any]]] = [
        (design.norm == "none", "there is no norm, so nothing bounds the stream", plain_norm),
        (
            design.norm != "none" and any(slot.sum for slot in slots),
            f"placement {design.placement} norms the stream itself, which narrows the range of learning rates",
            plain_placement,
        ),
        (design.norm != "none" and is_pointwise, f"{design.norm} does not rescale its input by its size", plain_norm),
        (is_users_norm and not is_pointwise, f"{design.norm} is not one of the tested norms", plain_norm),
        (abs(design.gate_init or 0) > _LARGE, "the gates start large", {"model.gate_init": "auto"}),
        ((design.init_std or 0) > _LARGE * DEFAULT_STD, "the weights start large", {"model.init_std": "auto"}),
        (
            design.conditioning == "adaln-zero" and not design.zero_init,
            "the blocks do not start as the identity",
            {"model.zero_init": True},
        ),
    ]
    return [Risk(text, overrides) for applies, text, overrides in risks if applies]
