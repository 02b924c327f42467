"""Trains each design as the real model, as its proxy and as a plain narrow model, and writes docs/proxies/trials.csv.

Learning rates are powers of 2. It steps by 2 until the best has a neighbour on each side, then up by 4 until a seed
fails, and then tries the step between. It carries on where it was stopped.
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd
from designs import BASE, DESIGNS, KINDS, SEEDS, TRIALS, Design, overrides

import normzoo
from normzoo.reports.curves import Curve, Point
from normzoo.runs.results import Result, read_results

MAX_FACTOR = 2**14  # from the first learning rate, either way


def next_lr(curve: Curve) -> float | None:
    tried, best, stable = [point.lr for point in curve.points], curve.best, curve.largest_stable_lr
    wanted = [best.lr * 2, best.lr / 2] if best else []
    wanted += [stable * (4 if curve.is_stable_throughout else 2)] if stable else []
    return next((lr for lr in wanted if lr not in tried), None)


def train(design: Design, kind: str, lr: float, seed: int, folder: Path) -> Result:
    out = folder / f"lr{lr:.3g}-seed{seed}"
    if not (out / "summary.json").exists() or normzoo.load_run(out).summary["objective"] is None:
        normzoo.train(BASE, overrides(design, kind) | {"optim.lr": lr, "seed": seed}, out=out, resume=True)
    for weights in ("checkpoints", "model"):
        shutil.rmtree(out / weights, ignore_errors=True)
    return read_results([out])[0]


def climb(design: Design, kind: str, folder: Path) -> Curve:
    curve, lr = Curve([]), design.first_lr
    while 1 / MAX_FACTOR <= lr / design.first_lr <= MAX_FACTOR:
        results: list[Result] = []
        for seed in SEEDS:
            if not any(result.has_failed for result in results):  # one failure decides
                results.append(train(design, kind, lr, seed, folder))
        point = Point(BASE["optim"]["warmup_steps"], lr, results)
        curve = Curve(sorted([*curve.points, point], key=lambda point: point.lr))
        lr = next_lr(curve) or 0
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, help="train only these, and write no table")
    args = parser.parse_args()
    rows = [
        {"design": name, "kind": kind, "lr": result.lr, "seed": result.seed, "status": result.status}
        | {"beats_prior": result.summary.beats_prior, "loss": round(result.loss or 0, 5)}
        | {"flops_per_image": result.summary.flops_per_image, "seconds": result.summary.seconds}
        for name in args.designs or DESIGNS
        for kind in KINDS
        for point in climb(DESIGNS[name], kind, args.folder / name / kind).points
        for result in point.results
    ]
    if not args.designs:
        pd.DataFrame(rows).convert_dtypes().to_csv(TRIALS, index=False)


if __name__ == "__main__":
    main()
