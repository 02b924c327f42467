"""Makes runs fail, diagnoses each, and trains its first remedy on another seed.

It writes docs/measured/failures.csv. Given the same folder again, it carries on.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from measured import MEASURED

import normzoo
from normzoo.experiments.diagnosis import spelt

SHORT: dict[str, Any] = {"train.steps": 150, "train.batch_size": 32, "data.holdout": 1000, "train.threads": 1}
SHORT |= {"log.wandb": "disabled", "log.report": False}
CAIT: dict[str, Any] = {
    "model": {"name": "cait_slim_patch8_32_nz", "embed_dim": 32, "num_heads": 2, "depth": 4},
    "data": {"name": "cifar10"},
    "augment": {"flip": True},
    "optim": {"lr": 3e-3, "weight_decay": 0.05, "warmup_steps": 30},
    "train": {"eval_every": 1000, "precision": "fp32"},
}
PROXY: dict[str, Any] = {"proxy": 6, "data": {"name": "cifar10"}, "augment": {"flip": True}}
PROXY["optim"] = {"lr": 5e-4, "betas": [0.9, 0.95], "weight_decay": 0.05, "schedule": "wsd", "warmup_steps": 30}
PROXY["train"] = {"eval_every": 10000}
VIT = {"name": "vit_small_patch16_224_nz", "patch_size": 8, "stem_type": "conv", "global_pool": "max"}
CONVNEXT = {"name": "convnext_tiny_nz", "stem_type": "small", "patch_size": 2, "kernel_sizes": 3}
DIT = {"model": {"name": "dit_s_4_nz", "img_size": 16}, "diffusion": {"grid_per_class": 0}}
FAMILIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "ViT": (PROXY | {"model": VIT}, {"model.depth": 6, "model.class_token": False}),
    "CaiT": (CAIT, {}),
    "ConvNeXt": (PROXY | {"model": CONVNEXT}, {"model.depths": [1, 1, 3, 1], "optim.lr": 1e-3}),
    "DiT": (PROXY | DIT, {"model.depth": 4, "optim.weight_decay": 0}),
}
CAUSES: list[tuple[str, dict[str, Any]]] = [
    ("ViT", {"model.placement": "post", "optim.lr": 8e-3, "optim.warmup_steps": 0}),
    ("ViT", {"optim.lr": 1e-8}),
    ("ViT", {"optim.name": "lion", "optim.lr": 0.3}),
    ("ViT", {"model.norm": "none", "model.gate": "layerscale", "model.gate_init": 10}),
    ("CaiT", {"optim.weight_decay": 100}),
    ("CaiT", {"optim.eps": 10}),
    ("CaiT", {"model.norm": "dyt", "optim.lr": 0.3}),
    ("CaiT", {"model.norm": "affine", "model.gate": "none", "optim.lr": 0.1}),
    ("ConvNeXt", {"optim.name": "sgd", "optim.betas": "auto", "optim.lr": 10}),
    ("ConvNeXt", {"model.norm": "none", "model.gate": "none", "model.init_std": 0.5}),
    ("ConvNeXt", {"preset": "fixup", "optim.lr": 0.1}),
    ("ConvNeXt", {"optim.name": "sgd", "optim.betas": "auto", "optim.lr": 0.3, "optim.momentum": 0.999}),
    ("DiT", {"optim.lr": 0.3}),
    ("DiT", {"model.norm": "none", "model.zero_init": False, "optim.lr": 0.02}),
    ("DiT", {"model.placement": "post", "model.conditioning": "in-context", "optim.lr": 0.02}),
    ("DiT", {"optim.name": "sgd", "optim.betas": "auto", "optim.lr": 1e-5}),
]


def learned(run: normzoo.Run) -> bool:
    return run.summary["status"] == "completed" and run.summary["beats_prior"]


def try_cause(family: str, cause: dict[str, Any], folder: Path) -> dict[str, Any]:
    recipe, sizes = FAMILIES[family]
    healthy = normzoo.train(recipe, SHORT | sizes | {"seed": 1}, out=folder.parent / family, resume=True)
    run = normzoo.train(recipe, SHORT | sizes | cause, out=folder / "failed", resume=True)
    row = {"family": family, "cause": spelt(cause), "status": run.summary["status"], "learned": learned(run)}
    if learned(run):
        return row
    remedies = normzoo.diagnose(run).remedies
    first = remedies.iloc[0]
    again = normzoo.train(run.config, first.overrides | {"seed": 1}, out=folder / "mended", resume=True)
    row |= {"tries": len(remedies), "remedy": spelt(first.overrides) if first.worked else None}
    row |= {"trains_again": bool(first.worked) and learned(again)}
    return row | {"loss": round(again.summary["objective"], 4), "healthy_loss": round(healthy.summary["objective"], 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = [try_cause(family, cause, folder / str(number)) for number, (family, cause) in enumerate(CAUSES)]
    pd.DataFrame(rows).convert_dtypes().to_csv(MEASURED / "failures.csv", index=False)


if __name__ == "__main__":
    main()
