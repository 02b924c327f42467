"""Starts `compare` 100 times too low and too high, and checks where it ends against a dense grid.

It writes docs/compare/grid.csv and docs/compare/starts.csv, and carries on where it was stopped.
"""

import argparse
from pathlib import Path

import pandas as pd
from records import GRID, STARTS

import normzoo

BASE = {"model.depth": 4, "train.steps": 120, "data.holdout": 1000, "monitor.every": "off", "log.wandb": "disabled"}
ARMS = ["pre-ln", "post-ln", "dyt"]
LEARNING_RATES = [float(f"{2 ** (half / 2):.3g}") for half in (-30, -26, -24, *range(-23, -13), -12, -10, -6, -2)]
SEEDS = [10, 11, 12, 13]  # none of compare's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    values = {"preset": ARMS, "optim.lr": LEARNING_RATES, "seed": SEEDS}
    file = {"method": "grid", "parameters": {key: {"values": each} for key, each in values.items()}}
    grid = normzoo.sweep(file, BASE | {"config": "ablation.yaml"}, out=folder / "grid")
    trials = grid.trials.assign(arm=grid.trials.preset)
    trials[["arm", "lr", "seed", "status", "loss"]].round({"loss": 5}).to_csv(GRID, index=False)

    rows = []
    best = dict(zip(ARMS, grid.arms.best_lr, strict=True))
    for name, start in (("low", min(best.values()) / 100), ("high", max(best.values()) * 100)):
        result = normzoo.compare("ablation.yaml", {"preset": ARMS}, BASE | {"optim.lr": start}, out=folder / name)
        counts = result.trials.groupby("arm").size()
        rows += [
            {"start": start, "arm": arm.preset, "grid_lr": best[arm.preset], "lr": arm.best_lr}
            | {"trials": counts[arm.arm], "verdict": arm.verdict}
            for arm in result.arms.itertuples()
        ]
    pd.DataFrame(rows).to_csv(STARTS, index=False)


if __name__ == "__main__":
    main()
