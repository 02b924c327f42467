"""The atlas's studies. Each is one `normzoo compare`, whose first arm is the baseline."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from normzoo.experiments.question import Question, ask
from normzoo.reports.verdicts import MIN_SEEDS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs/atlas"
LINEAR, COSTS = FOLDER / "linear.csv", FOLDER / "costs.csv"
BASELINE = "Pre-norm"
_FP32 = "--train.precision=fp32"


@dataclass(frozen=True)
class Study:
    name: str
    arms: dict[str, str]  # each one's overrides
    tune: dict[str, list[str]] = field(default_factory=dict)
    search: str = "unbroken"
    config: str = "ablation_vit.yaml"
    overrides: tuple[str, ...] = (_FP32,)
    scale: str = "width 64, 600 steps"
    data: str = "CIFAR-10"
    decimals: int = 3  # of a loss

    @property
    def csv(self) -> Path:
        return FOLDER / f"{self.name}.csv"

    @property
    def baseline(self) -> str:
        return next(iter(self.arms))

    @property
    def command(self) -> str:
        words = ["normzoo compare --config", self.config, *self.overrides, f"--search={self.search}"]
        lines = [" ".join([*words, f"--out runs/{self.name}"])]
        lines += [f"--tune {key}={','.join(values)}" for key, values in self.tune.items()]
        lines += [f"--arm {shlex.quote(name)} {settings}" for name, settings in self.arms.items()]
        return " \\\n  ".join(lines)

    def question(self) -> Question:
        arms = {name: settings.split() for name, settings in self.arms.items()}
        return ask(self.config, {}, arms, self.tune, self.overrides, MIN_SEEDS, None, None, None, {}, self.search)


def without_warmup(name: str) -> str:
    return f"{name}, no warmup"


def _with_embedding_norm(preset: str) -> str:
    return f"preset={preset} model.embed_norm=layernorm"


def _bare(preset: str) -> str:
    return f"preset={preset} model.embed_norm=unset"


_RECIPE = _with_embedding_norm("pre-ln")
NORMED_BASELINE = "Pre-norm + embedding norm"
PLACEMENTS = {
    BASELINE: _bare("pre-ln"),
    "Post-norm": _bare("post-ln"),
    "DeepNorm": _bare("deepnorm"),
    "KEEL": _bare("keel"),
    NORMED_BASELINE: _RECIPE,
    "Res-post + embedding norm": "model.placement=res-post model.after_norm_init=0",  # both as in Swin V2
}
REMEDIES = {
    "Post-norm, long warmup": f"{_bare('post-ln')} optim.warmup_steps=150",
    "Post-norm, RAdam, no warmup": f"{_bare('post-ln')} optim.name=radamw optim.warmup_steps=0",
}
_NO_WARMUP = {without_warmup(name): f"{settings} optim.warmup_steps=0" for name, settings in PLACEMENTS.items()}
WARMUP = Study("warmup", PLACEMENTS | _NO_WARMUP | REMEDIES)

POSTNORM = Study(
    "postnorm",
    {name: PLACEMENTS[name] for name in (NORMED_BASELINE, "Post-norm")}
    | {"Post-norm + embedding norm": _with_embedding_norm("post-ln")},
)

_GATES = {"LayerScale": "layerscale", "ReZero": "rezero", "Fixup": "fixup", "T-Fixup": "t-fixup"}
GATES = Study("gates", {"No gate": _RECIPE} | {name: _with_embedding_norm(preset) for name, preset in _GATES.items()})

_GATE_LRS = {  # each arm's choice at depth 12
    "No gate": "6.25e-5",
    "LayerScale": "1.25e-4",
    "ReZero": "2.5e-4",
    "Fixup": "1.25e-4",
    "T-Fixup": "1.25e-4",
}
DEEP = Study(
    "deep",
    {name: f"{GATES.arms[name]} optim.lr={lr}" for name, lr in _GATE_LRS.items()},
    search="near",
    overrides=(_FP32, "--model.depth=36"),
    scale="depth 36",
)

NORMS = Study(
    "norms",
    {"LayerNorm": _RECIPE} | {name: f"model.norm={name.lower()}" for name in ("RMSNorm", "ScaleNorm", "DyT", "Derf")},
    tune={"model.norm_args.alpha_init": ["0.5", "0.25", "0.125", "1", "2"]},
)

_WIDTH_256 = "--proxy=1.5"
SCALENORM = Study(
    "scalenorm",
    {"LayerNorm": _RECIPE} | {name: f"{NORMS.arms[name]} optim.lr=1.25e-4" for name in ("RMSNorm", "ScaleNorm")},
    search="near",
    overrides=(_FP32, _WIDTH_256),
    scale="width 256",
)

# On ablation_vit.yaml the quick stem and head limit the learning rate before attention's logits grow.
ATTENTION = Study(
    "attention",
    {
        "Plain attention": "preset=pre-ln",
        "Q/k norm": "preset=qk-norm",
        "Soft cap": "preset=soft-cap",
        "Gated attention": "preset=gated-attention",
        "σReparam": "model.sigma_reparam=true",
    },
    config="ablation.yaml",
)

SCHEMES = {
    "Hyper-connections": "hyper-connections",
    "Attention residuals": "attn-residuals",
    "SiameseNorm": "siamese-norm",
}
LONGER = "One stream, twice the steps"
STREAMS = Study(
    "streams",
    {"One stream": _RECIPE}
    | {name: _with_embedding_norm(preset) for name, preset in SCHEMES.items()}
    | {LONGER: f"{_RECIPE} train.steps=1200"},
)

CONVNEXT = Study(
    "convnext",
    {
        "ConvNeXt": "model.norm=layernorm",
        "ConvNeXt, BatchNorm": "model.norm=batchnorm",
        "ConvNeXt, no downsampling norms": "model.downsample_norm=false",
    },
    config="ablation_convnext.yaml",
    scale="width 16 to 128, 600 steps",
)

_CONDITIONINGS = ("adaLN-Zero", "adaLN")
DIT = Study(
    "dit",
    {name: f"model.conditioning={name.lower()}" for name in _CONDITIONINGS},
    search="near",
    config="ablation_dit.yaml",
    overrides=(_FP32, "--optim.lr=1e-3"),
    scale="width 96, 600 steps",
    decimals=4,
)

_ONE_LR = "model.embed_norm=none optim.stem_lr_factor=1 optim.head_lr_factor=1"  # which gives ablation.yaml
CONTROLS = Study(
    "controls",
    {
        "Twelve blocks": _RECIPE,
        "One block": "model.depth=1 optim.lr=1.25e-4",
        "One lr, twelve blocks": f"{_ONE_LR} optim.lr=5e-4",
        "One lr, one block": f"{_ONE_LR} model.depth=1 optim.lr=2e-3",
    },
    search="near",
)

# Each search starts at the learning rate that the arm chose at width 64.
_FINDING_ARMS = {
    NORMED_BASELINE: _RECIPE,
    "Post-norm": PLACEMENTS["Post-norm"],
    "LayerScale": f"{GATES.arms['LayerScale']} optim.lr=1.25e-4",
    "One block": CONTROLS.arms["One block"],
}


def _rung(name: str, scale: str, *overrides: str, data: str = Study.data) -> Study:
    return Study(name, _FINDING_ARMS, search="near", overrides=(_FP32, *overrides), scale=scale, data=data)


_TEN_CLASSES = ("--data.name=tiny-imagenet", "--data.classes=10", "--data.holdout=1000", "--model.img_size=32")
WIDE = _rung("wide", "width 256", _WIDTH_256)
TINY = _rung("tiny", "Tiny ImageNet", *_TEN_CLASSES, data="Tiny ImageNet")
LONG = _rung("long", "9,600 steps", "--train.steps=9600")
RUNGS = (WIDE, LONG, TINY)
REPEATS = (DEEP, SCALENORM, *RUNGS)  # the studies that try another's designs again, with one setting changed

_QUESTIONS = (WARMUP, POSTNORM, GATES, DEEP, NORMS, SCALENORM, ATTENTION, STREAMS, CONVNEXT, DIT, CONTROLS)
STUDIES = {study.name: study for study in (*_QUESTIONS, *RUNGS)}  # in the page's order


class Design(NamedTuple):
    """A row of the first table: an arm of a study, and the arm that it is set against."""

    name: str
    study: Study
    baseline: str
    timed_against: str = BASELINE


_PLAIN = list(PLACEMENTS)[: list(PLACEMENTS).index(NORMED_BASELINE)]
DESIGNS = [Design(name, WARMUP, BASELINE if name in _PLAIN else NORMED_BASELINE) for name in PLACEMENTS]
DESIGNS += [Design(name, study, study.baseline) for study in (GATES, NORMS) for name in list(study.arms)[1:]]
DESIGNS += [Design(name, STREAMS, STREAMS.baseline) for name in SCHEMES]
DESIGNS += [Design(name, ATTENTION, ATTENTION.baseline) for name in ATTENTION.arms]
DESIGNS += [Design(name, study, study.baseline, study.baseline) for study in (CONVNEXT, DIT) for name in study.arms]

FINDINGS = [
    Design("Post-norm", WARMUP, NORMED_BASELINE),
    Design("LayerScale", GATES, GATES.baseline),
    Design("One block", CONTROLS, CONTROLS.baseline),
]
