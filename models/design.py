"""A model's options, resolved against its family and depth, and checked against each other."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torch import nn

from ..errors import RefusedCombinationError
from .layers.gates import GATES, starts_closed
from .layers.inits import INITS, zeroes
from .layers.norms import DEFAULT_GROUPS, NORMS, Norm, create_norm, is_per_token, takes_argument, takes_eps
from .layers.placements import NORM_SLOTS, PLACEMENTS, Site, Slots

NORM_OPTIONS = ("norm", "qk_norm", "embed_norm", "final_norm", "downsample_norm")

_DEFAULTS: dict[str, Any] = {
    "norm": "layernorm",
    "placement": "pre",
    "gate": "none",
    "gate_init": "auto",
    "init": "default",
    "init_std": "auto",
    "norm_args": {},
    "qk_norm": "none",
    "qkv_bias": False,
    "norm_eps": "auto",
    "norm_groups": "auto",
    "after_norm_init": "auto",
    "stream_norm_every": 0,
    "embed_norm": "auto",
    "final_norm": "auto",
    "fixnorm": False,
    "downsample_norm": "none",
    "grn": False,
    "conditioning": "none",
    "zero_init": False,
}
_ONLY_SOME_FAMILIES = {
    "qk_norm": "it has no attention",
    "qkv_bias": "it has no attention",
    "fixnorm": "it has no classifier to make a cosine classifier of",
    "downsample_norm": "it has no downsampling layers",
    "grn": "GRN belongs to ConvNeXt's block",
    "conditioning": "it is not conditioned on a time step or class",
    "zero_init": "that option is DiT's; here, try gate='rezero' or after_norm_init=0",
}
_INITIAL_VALUES_ONLY = ("gate_init", "init", "init_std", "after_norm_init", "zero_init", "depth", "roles")


@dataclass(frozen=True)
class Family:
    """What a family has by default. It refuses those of `_ONLY_SOME_FAMILIES` that `defaults` lacks."""

    name: str
    defaults: Mapping[str, Any]
    roles: tuple[str, ...] = ("attention", "mlp")
    norms_stem_and_head: bool = False  # whatever the placement
    task: Literal["classification", "diffusion"] = "classification"
    has_quick_kernels: bool = False  # with LayerNorm, in fp32 on a CPU, compiling gains nothing


@dataclass(frozen=True)
class Design:
    """Every option, with nothing left to `auto`. None means that each norm keeps its own value."""

    family: str
    depth: int
    roles: tuple[str, ...]
    norm: str
    placement: str
    gate: str
    gate_init: float | None
    init: str
    qk_norm: str
    qkv_bias: bool
    norm_eps: float | None
    norm_groups: int | None
    after_norm_init: float | None
    stream_norm_every: int
    embed_norm: str
    final_norm: str
    fixnorm: bool
    downsample_norm: str
    grn: bool
    conditioning: str
    zero_init: bool
    init_std: float | None = None
    norm_args: dict[str, Any] = field(default_factory=dict, hash=False)
    slot_norms: tuple[str, ...] = ()  # those that the placement's slots name

    @property
    def fixup_scalars(self) -> bool:
        return INITS[self.init].fixup_scalars

    @property
    def branches(self) -> int:
        return self.depth * len(self.roles)

    @property
    def modulated(self) -> bool:
        return self.conditioning in ("adaln", "adaln-zero")

    @property
    def norms_in_use(self) -> list[str]:
        return sorted({getattr(self, option) for option in NORM_OPTIONS}.union(self.slot_norms) - {"none", "cosine"})

    def norm_in(self, slot: bool | str) -> str:
        """Returns the name of the norm that a slot holds."""
        return slot if isinstance(slot, str) else self.norm if slot else "none"

    def slots(self, role: str, index: int) -> Slots:
        return _slots(self.placement, Site(role, index, self.depth, self.branches))

    def make_norm(self, kind: str, dim: int, affine: bool = True, single_token: bool = False) -> nn.Module:
        eps = self.norm_eps if takes_eps(kind) else None
        groups = self.norm_groups if kind == "groupnorm" else None
        own = {name: value for name, value in self.norm_args.items() if takes_argument(kind, name)}
        return create_norm(kind, dim, eps, groups=groups, affine=affine, single_token=single_token, norm_args=own)

    def norm_args_with_defaults(self) -> dict[str, Any]:
        """Returns `norm_args`, and the defaults of the other arguments that its norms take."""
        defaults = {
            name: parameter.default
            for kind in self.norms_in_use
            for name, parameter in inspect.signature(NORMS[kind]).parameters.items()
            if takes_argument(kind, name) and isinstance(parameter.default, str | int | float)
        }
        return defaults | self.norm_args

    def function_options(self) -> dict[str, Any]:
        """The options that decide which function a set of weights computes."""
        options = {name: value for name, value in asdict(self).items() if name not in _INITIAL_VALUES_ONLY}
        if all(getattr(NORMS[kind], "default_eps", 0) in (None, self.norm_eps) for kind in self.norms_in_use):
            options["norm_eps"] = None
        # Only where they are set, so that other models keep the stamp of release 0.1.0.
        del options["norm_args"], options["slot_norms"]
        norm_args = {name: value for name, value in self.norm_args.items() if not name.endswith("_init")}
        added = {"norm_args": norm_args, "slot_norms": list(self.slot_norms)}
        return options | {"fixup_scalars": self.fixup_scalars} | {name: value for name, value in added.items() if value}

    def check(self) -> None:
        """Raises if an option would have no effect, or the combination no meaning."""
        slots = [self.slots(role, index) for index in range(1, self.depth + 1) for role in self.roles]
        _check_norm_options(self, slots)
        _check_placement(self, slots)
        _check_initial_values(self, slots)


def _slots(placement: str, site: Site) -> Slots:
    slots = PLACEMENTS[placement](site)
    if not isinstance(slots, Slots):
        raise ValueError(f"The placement {placement!r} must return normzoo.Slots, but gave {slots!r}.")
    return slots


def resolve_design(family: Family, options: Mapping[str, Any], depth: int, extra_blocks: int = 0) -> Design:
    """`options` are canonical. `extra_blocks` follow the stack without counting towards its depth."""
    for name, reason in _ONLY_SOME_FAMILIES.items():
        if name not in family.defaults and options.get(name, "auto") not in ("auto", _DEFAULTS[name]):
            raise RefusedCombinationError(f"{family.name} does not take {name}={options[name]!r}: {reason}.", name)
    values = _DEFAULTS | dict(family.defaults) | {k: v for k, v in options.items() if v != "auto"}
    roles = family.roles + (("attention",) if values["conditioning"] == "cross-attention" else ())

    sites = [Site(role, i + 1, depth, depth * len(roles)) for i in range(depth + extra_blocks) for role in family.roles]
    *_, last = slots = [_slots(values["placement"], site) for site in sites]
    held = {getattr(each, name) for each in slots for name in NORM_SLOTS}
    values["slot_norms"] = tuple(sorted(name for name in held if isinstance(name, str)))
    present_by_default = {
        "embed_norm": family.norms_stem_and_head,
        "final_norm": family.norms_stem_and_head or not last.sum,
        "downsample_norm": True,
    }
    for name in NORM_OPTIONS:
        if values[name] is True and values["norm"] == "none":
            raise RefusedCombinationError(
                f"{name}=True asks for the model's norm, but norm='none'. Name a norm instead.", name, "norm"
            )
        if values[name] in (True, "auto"):
            values[name] = values["norm"] if values[name] is True or present_by_default[name] else "none"

    if values["gate_init"] == "auto":
        values["gate_init"] = GATES[values["gate"]].auto_init(depth)
    if values["norm_groups"] == "auto" and "groupnorm" in {*held, *(values[name] for name in NORM_OPTIONS)}:
        values["norm_groups"] = DEFAULT_GROUPS
    resolved: dict[str, Any] = {name: None if value == "auto" else value for name, value in values.items()}
    design = Design(family=family.name, depth=depth, roles=roles, **resolved)
    design.check()
    return design


def _check_norm_options(design: Design, slots: list[Slots]) -> None:
    if design.qk_norm != "cosine" and not is_per_token(design.qk_norm):
        raise RefusedCombinationError(
            f"qk_norm must normalise each query and key alone, but {design.qk_norm} pools over tokens.", "qk_norm"
        )
    if design.norm_eps is not None and not any(map(takes_eps, design.norms_in_use)):
        raise RefusedCombinationError(
            f"norm_eps has no effect: norm={design.norm!r} has no epsilon.", "norm_eps", "norm"
        )
    if design.norm_groups is not None and "groupnorm" not in design.norms_in_use:
        raise RefusedCombinationError(
            f"norm_groups has no effect: it is groupnorm's, and norm={design.norm!r}.", "norm_groups", "norm"
        )
    for name in design.norm_args:
        if not any(takes_argument(kind, name) for kind in design.norms_in_use):
            hint = f" Use norm_{name}." if name in ("eps", "groups") else ""
            raise RefusedCombinationError(
                f"norm_args.{name} has no effect: norm={design.norm!r} takes no such argument.{hint}",
                "norm_args",
                "norm",
            )
    if design.stream_norm_every and design.norm == "none":
        raise RefusedCombinationError("stream_norm_every has no effect with norm='none'.", "stream_norm_every", "norm")
    if design.stream_norm_every > design.depth:
        raise RefusedCombinationError(
            f"stream_norm_every={design.stream_norm_every} has no effect: there are {design.depth} blocks.",
            "stream_norm_every",
        )
    if design.after_norm_init is not None:
        if not any(slot.after for slot in slots):
            raise RefusedCombinationError(
                f"after_norm_init has no effect: placement={design.placement!r} puts no norm after a branch.",
                "after_norm_init",
                "placement",
            )
        for kind in {design.norm_in(slot.after) for slot in slots if slot.after}:
            sample = design.make_norm(kind, 2 * (design.norm_groups or 1))
            if not isinstance(sample, Norm) or sample.gain() is None:
                raise RefusedCombinationError(
                    f"after_norm_init sets a gain that norm={kind!r} does not offer.", "after_norm_init", "norm"
                )


def _check_placement(design: Design, slots: list[Slots]) -> None:
    if any(slot.parallel for slot in slots) and "mlp" not in design.roles:
        raise RefusedCombinationError(
            f"placement={design.placement!r} runs attention and MLP side by side, "
            f"but a {design.family} block has a single branch.",
            "placement",
        )
    if any(slot.sum and slot.skip > 1 and design.norm_in(slot.sum) in ("none", "affine") for slot in slots):
        raise RefusedCombinationError(
            f"placement={design.placement!r} multiplies the stream at every sum and relies on a norm to undo "
            f"that, but norm={design.norm!r} starts as the identity: the stream would grow exponentially.",
            "placement",
            "norm",
        )
    if any(slot.init_scale == 0 for slot in slots):
        raise RefusedCombinationError(
            f"placement={design.placement!r} scales a branch's weights by 0 at this depth, "
            "so they would never receive a gradient.",
            "placement",
        )


def _check_initial_values(design: Design, slots: list[Slots]) -> None:
    if design.gate == "none" and design.gate_init is not None:
        raise RefusedCombinationError(
            "gate_init has no effect with gate='none'. Choose a gate, or gate_init='auto'.", "gate_init", "gate"
        )
    if design.init_std is not None and design.init != "default":
        raise RefusedCombinationError(
            f"init_std has no effect: init={design.init!r} sets the weights' size itself.", "init_std", "init"
        )
    zero_factors = {
        f"init={design.init!r}": zeroes(design.init, "hidden"),
        "after_norm_init=0": design.after_norm_init == 0,
        "conditioning='adaln-zero'": design.conditioning == "adaln-zero" and design.zero_init,
    }
    zeros = [name for name, is_zero in zero_factors.items() if is_zero]
    if zeros and design.gate_init is not None and starts_closed(design.gate, design.gate_init):
        zeros.insert(0, f"gate={design.gate!r} at 0")
    if len(zeros) > 1:
        raise RefusedCombinationError(
            f"{' and '.join(zeros)} each start a factor of the same branch at zero, so none of them "
            "would ever receive a gradient. Keep one.",
            "gate",
            "gate_init",
            "init",
            "after_norm_init",
            "conditioning",
        )
    if INITS[design.init].scales_by_depth and any(slot.init_scale != 1 for slot in slots):
        raise RefusedCombinationError(
            f"init={design.init!r} and placement={design.placement!r} each scale the initial weights "
            "by depth, and neither rule holds with the other. Keep one.",
            "init",
            "placement",
        )
    if design.fixnorm and zeroes(design.init, "output"):
        raise RefusedCombinationError(
            f"init={design.init!r} zeroes the classifier, but fixnorm's cosine classifier uses only its "
            "direction, which a zero vector lacks.",
            "init",
            "fixnorm",
        )
    if design.conditioning != "none" and not design.zero_init and zeroes(design.init, "output"):
        raise RefusedCombinationError(
            f"init={design.init!r} zeroes the output layer, which zero_init=False forbids.", "init", "zero_init"
        )
