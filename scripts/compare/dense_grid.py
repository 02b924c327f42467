"""Starts `compare` 100 times too low and too high, and checks where it ends against a dense grid.

It trains only what docs/compare/grid.csv and starts.csv lack. Delete them to start afresh.
"""

import argparse
import itertools
from pathlib import Path

import pandas as pd
from records import GRID, STARTS, append, best_lrs, has

import normzoo

BASE = {"model.depth": 4, "train.steps": 120, "train.precision": "fp32", "data.holdout": 1000}
BASE |= {"monitor.every": "off", "log.wandb": "disabled"}
ARMS = ["pre-ln", "post-ln", "dyt"]
LEARNING_RATES = [float(f"{2 ** (half / 2):.3g}") for half in (-44, -36, -30, -26, *range(-23, -11), -10, -6)]
SEEDS = [10, 11, 12]  # none of compare's


def train_grid(folder: Path, workers: int | None) -> None:
    for seed, arm in itertools.product(SEEDS, ARMS):
        if lrs := [lr for lr in LEARNING_RATES if not has(GRID, arm=arm, seed=seed, lr=lr)]:
            file = {"method": "grid", "parameters": {"optim.lr": {"values": lrs}}}
            fixed = BASE | {"config": "ablation.yaml", "preset": arm, "seed": seed}
            trials = normzoo.sweep(file, fixed, out=folder / f"{arm}-{seed}", workers=workers).trials
            append(
                GRID,
                trials[trials.lr.isin(lrs)].assign(arm=arm)[["arm", "lr", "seed", "status", "loss"]].round({"loss": 5}),
            )


def compare_from_afar(folder: Path, workers: int | None) -> None:
    best = best_lrs()
    for name, start in (("low", best.min() / 100), ("high", best.max() * 100)):
        if not has(STARTS, start=name):
            fixed = BASE | {"optim.lr": float(f"{start:.3g}")}
            result = normzoo.compare("ablation.yaml", {"preset": ARMS}, fixed, out=folder / name, workers=workers)
            counts = result.trials.groupby("arm").size()
            rows = [
                {"start": name, "first_lr": fixed["optim.lr"], "arm": arm.preset, "lr": arm.best_lr}
                | {"trials": counts[arm.arm], "loss": round(arm.best_loss, 5), "verdict": arm.verdict}
                for arm in result.arms.itertuples()
            ]
            append(STARTS, pd.DataFrame(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    train_grid(args.folder, args.workers)
    compare_from_afar(args.folder, args.workers)


if __name__ == "__main__":
    main()
