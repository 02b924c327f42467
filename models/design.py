"""A model's options, resolved against its family and its sizes."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from torch import nn

from .. import arguments
from ..errors import RefusedCombinationError
from .base_size import BASE_OPTIONS, Ratios, resolve_base
from .layers.attention_step import ATTENTIONS
from .layers.connections import ARGUMENTS, RESIDUALS, scheme_defaults
from .layers.gates import GATES
from .layers.inits import INITS
from .layers.norm_factory import create_norm, has_optional_affine, reserved_arguments, takes_argument, takes_eps
from .layers.norms import DEFAULT_GROUPS, NORMS, NormSite
from .layers.placements import NORM_SLOTS, Site, Slots, slots_at
from .refusals import check_design

NORM_OPTIONS = ("norm", "qk_norm", "embed_norm", "final_norm", "downsample_norm", "patch_norm")
ARGUMENT_OPTIONS = ("norm_args", "residual_args", "attention_args")  # mappings of a plug-in's arguments
DEFAULT_SOFT_CAP = 50.0

# What release 0.1.0 lacked. The stamp has these only where they differ from this, so that other models keep theirs.
LATER_OPTIONS: dict[str, Any] = {
    "residual": "sum",
    "residual_args": {},
    "streams": "auto",
    "residual_groups": "auto",
    "attention": "softmax",
    "attention_args": {},
    "attn_gate": "none",
    "attn_soft_cap": 0.0,
    "value_residual": False,
    "rope": False,
    "registers": 0,
    "swiglu": False,
    "sigma_reparam": False,
    "patch_norm": "none",
    "pass_affine": False,
}
ATTENTION_DEFAULTS = {"qk_norm": "none", "qkv_bias": True, "base_heads": 0} | {
    name: LATER_OPTIONS[name]
    for name in ("attention", "attention_args", "attn_gate", "attn_soft_cap", "value_residual", "rope", "registers")
}
CLASSIFIER_DEFAULTS = {"fixnorm": False, "patch_norm": "none"}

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
    **dict.fromkeys(BASE_OPTIONS, 0),
    **LATER_OPTIONS,
    "pass_affine": True,
}
_ONLY_SOME_FAMILIES = {
    **dict.fromkeys(ATTENTION_DEFAULTS, "it has no attention"),
    "patch_norm": "its output depends on each patch's mean and spread, which that would discard",
    "fixnorm": "it has no classifier to make a cosine classifier of",
    "downsample_norm": "it has no downsampling layers",
    "grn": "GRN belongs to ConvNeXt's block",
    "conditioning": "it is not conditioned on a time step or class",
    "pass_affine": "it has no adaLN",
    "zero_init": "that option is DiT's; here, try gate='rezero' or after_norm_init=0",
}
_INITIAL_VALUES_ONLY = ("gate_init", "init", "init_std", "after_norm_init", "zero_init", "depth", "roles", "ratios")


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
    base_width: int | None = None  # each is None where the base's is the model's own
    base_heads: int | None = None
    base_depth: int | None = None
    ratios: Ratios = Ratios()  # noqa: RUF009
    residual: str = "sum"
    residual_args: dict[str, Any] = field(default_factory=dict, hash=False)
    streams: int | None = None
    residual_groups: int | None = None
    attention: str = "softmax"
    attention_args: dict[str, Any] = field(default_factory=dict, hash=False)
    attn_gate: str = "none"
    attn_soft_cap: float = 0.0
    value_residual: bool = False
    rope: bool = False
    registers: int = 0
    swiglu: bool = False
    sigma_reparam: bool = False
    patch_norm: str = "none"
    pass_affine: bool = True

    @property
    def carries_more(self) -> bool:
        """Whether a block hands the next one more than a tensor."""
        return self.residual != "sum" or self.value_residual

    @property
    def fixup_scalars(self) -> bool:
        return INITS[self.init].fixup_scalars

    @property
    def branches(self) -> int:
        return self.depth * len(self.roles)

    @property
    def modulated(self) -> bool:
        return self.conditioning in ("adaln", "adaln-zero")

    @functools.cached_property  # the plug-ins may be unloaded while the model lives
    def heeds_pass_affine(self) -> bool:
        """Whether `pass_affine` changes this model. Only then is it saved, so that other models keep their files."""
        if not self.modulated or "affine" in self.norm_args:
            return False
        held = {self.slots(role, index).before for index in range(1, self.depth + 1) for role in self.roles}
        return any(map(has_optional_affine, {self.final_norm, *map(self.norm_in, held)}))

    @property
    def norms_in_use(self) -> list[str]:
        return sorted({getattr(self, option) for option in NORM_OPTIONS}.union(self.slot_norms) - {"none", "cosine"})

    def norm_in(self, slot: bool | str) -> str:
        """Returns the name of the norm that a slot holds."""
        return slot if isinstance(slot, str) else self.norm if slot else "none"

    def slots(self, role: str, index: int) -> Slots:
        return slots_at(self.placement, Site(role, index, self.depth, self.branches))

    def base_dim(self, dim: int) -> int:
        return max(1, round(dim / self.ratios.width))

    def make_norm(
        self,
        kind: str,
        dim: int,
        site: NormSite | str,
        affine: bool = True,
        single_token: bool = False,
        base_dim: int | None = None,
    ) -> nn.Module:
        """Builds a norm with this design's settings. Outside the blocks, `site` is the name of the slot."""
        base_dim = base_dim or self.base_dim(dim)
        eps = self.norm_eps if takes_eps(kind) else None
        groups = self.norm_groups if kind == "groupnorm" else None
        own = {name: value for name, value in self.norm_args.items() if takes_argument(kind, name)}
        site = NormSite(site, None, None, self.depth) if isinstance(site, str) else site
        if not self.pass_affine and has_optional_affine(kind):
            own.setdefault("affine", inspect.signature(NORMS[kind]).parameters["affine"].default)
        where: dict[str, Any] = {"affine": affine, "single_token": single_token, "base_dim": base_dim, "site": site}
        return create_norm(kind, dim, eps, groups=groups, norm_args=own, **where)

    def scheme_arguments(self) -> dict[str, Any]:
        """Returns what the residual scheme is built with, beside its site."""
        own = {name: value for option, name in ARGUMENTS.items() if (value := getattr(self, option))}
        owner = f"residual={self.residual!r}"
        return own | arguments.checked(RESIDUALS[self.residual], self.residual_args, "residual_args", owner)

    def attention_arguments(self) -> dict[str, Any]:
        """Returns what the attention is built with, beside its site."""
        own = {"cap": self.attn_soft_cap} if self.attn_soft_cap else {}
        owner = f"attention={self.attention!r}"
        return own | arguments.checked(ATTENTIONS[self.attention], self.attention_args, "attention_args", owner)

    def plugin_arguments(self) -> dict[str, Any]:
        """Returns the plug-ins' arguments, with the defaults, under keys such as `norm_args.alpha_init`."""
        defaults = [
            *(("norm_args", arguments.defaults(NORMS[kind], reserved_arguments(kind))) for kind in self.norms_in_use),
            ("residual_args", arguments.defaults(RESIDUALS[self.residual], ARGUMENTS.values())),
            ("attention_args", arguments.defaults(ATTENTIONS[self.attention])),
        ]
        given = [(option, getattr(self, option)) for option in ARGUMENT_OPTIONS]
        return {f"{option}.{name}": value for option, values in defaults + given for name, value in values.items()}

    def function_options(self) -> dict[str, Any]:
        """Returns the options that decide which function a set of weights computes."""
        options = {name: value for name, value in asdict(self).items() if name not in _INITIAL_VALUES_ONLY}
        if all(getattr(NORMS[kind], "default_eps", 0) in (None, self.norm_eps) for kind in self.norms_in_use):
            options["norm_eps"] = None
        # Only where they are set, so that other models keep the stamp of release 0.1.0.
        for option in ARGUMENT_OPTIONS:
            options[option] = {name: value for name, value in options[option].items() if not name.endswith("_init")}
        del options["slot_norms"]
        options["pass_affine"] &= self.heeds_pass_affine
        base = {name: options.pop(name) for name in BASE_OPTIONS}
        later = {name: value for name, unset in LATER_OPTIONS.items() if (value := options.pop(name)) != unset}
        if self.attn_soft_cap:
            del later["attention"]  # which that implies
        later.pop("registers", None)  # the keys show them, in timm's weights too
        added = {"norm_args": options.pop("norm_args"), "slot_norms": list(self.slot_norms), **base, **later}
        return options | {"fixup_scalars": self.fixup_scalars} | {name: value for name, value in added.items() if value}


def resolve_design(
    family: Family, options: Mapping[str, Any], depth: int, width: int, heads: int | None = None, extra_blocks: int = 0
) -> Design:
    """Resolves and checks canonical `options`. `extra_blocks` follow the stack without counting towards its depth."""
    for name, reason in _ONLY_SOME_FAMILIES.items():
        if name not in family.defaults and options.get(name, "auto") not in ("auto", _DEFAULTS[name]):
            raise RefusedCombinationError(f"{family.name} does not take {name}={options[name]!r}: {reason}.", name)
    values = _DEFAULTS | dict(family.defaults) | {k: v for k, v in options.items() if v != "auto"}
    roles = family.roles + (("attention",) if values["conditioning"] == "cross-attention" else ())

    sites = [Site(role, i + 1, depth, depth * len(roles)) for i in range(depth + extra_blocks) for role in family.roles]
    *_, last = slots = [slots_at(values["placement"], site) for site in sites]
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

    taken = scheme_defaults(values["residual"])
    for name in ARGUMENTS:
        if values[name] == "auto":
            values[name] = taken.get(name)
        elif name not in taken:
            raise RefusedCombinationError(
                f"{name} has no effect: residual={values['residual']!r} does not take it.", name, "residual"
            )
    if values["attention"] == "soft-cap" or (values["attention"] == "softmax" and values["attn_soft_cap"]):
        if options.get("attn_soft_cap") == 0:
            raise RefusedCombinationError("attention='soft-cap' needs a cap above 0.", "attn_soft_cap", "attention")
        values |= {"attention": "soft-cap", "attn_soft_cap": values["attn_soft_cap"] or DEFAULT_SOFT_CAP}
    values |= resolve_base(values, width, heads, depth)
    if values["gate_init"] == "auto":
        values["gate_init"] = GATES[values["gate"]].auto_init(values["base_depth"] or depth)
    if values["norm_groups"] == "auto" and "groupnorm" in {*held, *(values[name] for name in NORM_OPTIONS)}:
        values["norm_groups"] = DEFAULT_GROUPS
    resolved: dict[str, Any] = {name: None if value == "auto" else value for name, value in values.items()}
    design = Design(family=family.name, depth=depth, roles=roles, **resolved)
    check_design(design)
    return design if design.heeds_pass_affine else replace(design, pass_affine=True)
