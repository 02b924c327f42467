"""The atlas's studies: the name of each arm, what it is compared with, and the probes that are kept."""

from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "atlas.md"
FOLDER = PAGE.with_suffix("")
FORECASTS = FOLDER / "forecast.csv"


@dataclass(frozen=True)
class Study:
    sweep: str
    names: dict[str, str]  # by the overrides that make the arm
    probes: tuple[str, ...] = ()
    forecast: str | None = None  # its part in the forecast: "fitted" or "scored"
    has_common_rates: bool = True  # without which sensitivities do not compare
    shown_rate: float | None = None  # at which the table compares the arms as well

    @property
    def csv(self) -> Path:
        return FOLDER / f"{self.sweep}.csv"

    def baseline(self, name: str) -> str:
        """The first arm of its group. A name is `group: arm`, or without groups just `arm`."""
        return next(other for other in self.names.values() if group(other) == group(name))


def group(name: str) -> str:
    return name.rpartition(": ")[0]


def member(name: str) -> str:
    return name.rpartition(": ")[2]


_SCHEDULES = {
    "optim.name=adamw optim.warmup_steps=0": "no warmup",
    "optim.name=adamw optim.warmup_steps=100": "warmup 100",
    "optim.name=adamw optim.warmup_steps=400": "warmup 400",
    "optim.name=radamw optim.warmup_steps=0": "RAdam",
}
_PLACEMENTS = {
    "model.placement=post": "post",
    "model.placement=pre": "pre",
    "model.placement=res-post": "res-post",
    "model.placement=post model.init=xavier": "post, Xavier",
    "model.placement=pre model.init=xavier": "pre, Xavier",
    "model.placement=res-post model.after_norm_init=0": "res-post, gain 0",
}
WARMUP = Study(
    "atlas_warmup",
    {
        f"{model} {schedule}": f"{placement}: {name}"
        for model, placement in _PLACEMENTS.items()
        for schedule, name in _SCHEDULES.items()
    },
    probes=("stream_rms",),
    forecast="fitted",
    has_common_rates=False,
)
_SCHEMES = {
    "preset=pre-ln": "no gate",
    "preset=layerscale": "LayerScale",
    "preset=rezero optim.warmup_steps=0": "ReZero",
    "preset=fixup optim.warmup_steps=0": "Fixup (awaits a rerun)",
    "preset=t-fixup optim.warmup_steps=0": "T-Fixup",
    "preset=deepnorm": "DeepNorm",
    "preset=rezero model.norm=layernorm": "ReZero, restored",
    "preset=fixup model.norm=layernorm": "Fixup, restored (awaits a rerun)",
    "preset=pre-ln model.init=xavier": "no gate, Xavier",
}
DEPTH_12 = Study("atlas_depth_12", _SCHEMES, probes=("branch_ratio_attn", "branch_ratio_mlp"), forecast="scored")
DEEPER = Study(
    "atlas_depth",
    {
        f"{scheme} model.depth={depth}": f"depth {depth}: {name}"
        for depth in (24, 36)
        for scheme, name in _SCHEMES.items()
    },
    probes=DEPTH_12.probes,
    forecast="scored",
)
NORMS = Study(
    "atlas_norms",
    {f"model.norm={name.lower()}": name for name in ("LayerNorm", "RMSNorm", "ScaleNorm", "DyT", "Derf")}
    | {"model.norm=scalenorm model.fixnorm=true optim.warmup_steps=0": "ScaleNorm and FixNorm, no warmup"},
    probes=("scalenorm_g", "dyt_saturation"),
    shown_rate=0.003,
    forecast="fitted",
)
QK_NORM = Study(
    "atlas_qk_norm",
    {
        "model.qk_norm=none": "no q/k norm",
        "model.qk_norm=layernorm-nobias": "q/k LayerNorm",
        "model.qk_norm=cosine": "cosine attention",
    },
    probes=("attn_max_logit", "attn_entropy"),
    shown_rate=0.03,
    forecast="scored",
)
CONVNEXT = Study(
    "atlas_convnext",
    {
        f"model.norm={norm.lower()} model.downsample_norm={switch}": norm + words
        for norm in ("LayerNorm", "BatchNorm")
        for switch, words in (("true", ""), ("false", ", no downsampling norms"))
    },
    probes=("stream_rms",),
    forecast="scored",
)
DIT = Study(
    "atlas_dit",
    {f"model.conditioning={name.lower()}": name for name in ("adaLN-Zero", "adaLN", "cross-attention", "in-context")}
    | {
        "model.norm=layernorm model.zero_init=false": "LayerNorm, no zero init",
        "model.norm=dyt model.zero_init=true": "DyT, zero init",
        "model.norm=dyt model.zero_init=false": "DyT, no zero init",
    },
    shown_rate=0.003,
)
STUDIES = {study.sweep: study for study in (WARMUP, DEPTH_12, DEEPER, NORMS, QK_NORM, CONVNEXT, DIT)}
