"""The designs on which proxies are judged. None of them was trained while the scaling rules were chosen."""

from typing import Any, NamedTuple

from measured import MEASURED

TRIALS = MEASURED / "proxies.csv"
PROXY = 4
SEEDS = (0, 1)
BASE: dict[str, Any] = {
    "data": {"name": "cifar10", "holdout": 1000},
    "augment": {"flip": True},
    "optim": {"name": "adamw", "weight_decay": 0.05, "warmup_steps": 15},
    "train": {"steps": 150, "batch_size": 64, "eval_every": 150, "precision": "fp32", "compile": False, "threads": 1},
    "monitor": {"every": "off"},
    "log": {"wandb": "disabled", "report": False},
}


class Model(NamedTuple):
    real: dict[str, Any]
    narrow: dict[str, Any]  # the proxy's sizes, for the control


def _transformer(name: str, depth: int, heads: int, narrow_heads: int, **more: Any) -> Model:
    real = {"model.name": name, "model.embed_dim": 192, "model.depth": depth, "model.num_heads": heads}
    return Model(real | more, {"model.embed_dim": 48, "model.num_heads": narrow_heads})


VIT = _transformer("vit_slim_patch8_32_nz", 6, 8, 2)
CAIT = _transformer("cait_slim_patch8_32_nz", 4, 4, 1)
DIT = _transformer("dit_micro_4_nz", 4, 6, 2, **{"model.img_size": 16, "diffusion.grid_per_class": 0})
CONVNEXT = Model(
    {"model.name": "convnext_micro_nz", "model.patch_size": 8, "model.dims": [192, 384], "model.depths": [3, 2]},
    {"model.dims": [48, 96]},
)


class Design(NamedTuple):
    title: str
    model: Model
    options: dict[str, Any]
    first_lr: float = 2.0**-10


DESIGNS = {
    "vit-res-post": Design("ViT, res-post", VIT, {"model.placement": "res-post"}),
    "vit-deepnorm": Design("ViT, DeepNorm", VIT, {"preset": "deepnorm"}),
    "vit-scalenorm": Design("ViT, ScaleNorm and FixNorm", VIT, {"preset": "scalenorm"}),
    "vit-rezero-sgd": Design(
        "ViT, ReZero, SGD", VIT, {"preset": "rezero", "optim.name": "sgd", "optim.weight_decay": 1e-4}, 2.0**-6
    ),
    "cait-derf": Design("CaiT, Derf", CAIT, {"model.norm": "derf"}),
    "cait-post": Design("CaiT, post-norm, no gate", CAIT, {"model.placement": "post", "model.gate": "none"}),
    "convnext-batchnorm": Design("ConvNeXt, BatchNorm", CONVNEXT, {"model.norm": "batchnorm"}),
    "convnext-grn": Design("ConvNeXt V2", CONVNEXT, {"model.grn": True, "model.gate": "none"}),
    "convnext-fixup-muon": Design("ConvNeXt, Fixup, Muon", CONVNEXT, {"preset": "fixup", "optim.name": "muon"}),
    "dit-rmsnorm": Design("DiT, RMSNorm", DIT, {"model.norm": "rmsnorm"}),
    "dit-in-context": Design("DiT, in-context", DIT, {"model.conditioning": "in-context"}),
    "dit-dyt": Design("DiT, DyT", DIT, {"model.norm": "dyt"}),
}
KINDS = ("real", "proxy", "plain")


def overrides(design: Design, kind: str) -> dict[str, Any]:
    return (
        design.model.real | design.options | {"real": {}, "proxy": {"proxy": PROXY}, "plain": design.model.narrow}[kind]
    )
