"""Trains each design as the real model, as its proxy and as a plain narrow model, into docs/measured/proxies.csv.

It trains only what that file lacks, so it carries on where it was stopped. Delete the file to start afresh.
"""

import argparse
import tempfile
import time

import pandas as pd
import torch
from proxy_designs import BASE, DESIGNS, KINDS, TRIALS, overrides
from proxy_grids import next_trial, read_trials

import normzoo


def train(name: str, kind: str, lr: float, seed: int) -> None:
    start = time.process_time()
    with tempfile.TemporaryDirectory() as out:
        summary = normzoo.train(BASE, overrides(DESIGNS[name], kind) | {"optim.lr": lr, "seed": seed}, out=out).summary
    row = {"design": name, "kind": kind, "lr": lr, "seed": seed, "status": summary["status"]}
    row |= {"beats_prior": bool(summary.get("beats_prior")), "loss": round(summary["objective"], 5)}
    row |= {"flops_per_image": summary["flops_per_image"], "seconds": round(time.process_time() - start, 1)}
    pd.DataFrame([row]).to_csv(TRIALS, index=False, mode="a", header=not TRIALS.exists())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS, help="train only these")
    torch.set_flush_denormal(True)  # or saturated attention makes a step up to three times as slow
    for name in parser.parse_args().designs:
        for kind in KINDS:
            while trial := next_trial(read_trials(name, kind), DESIGNS[name].first_lr):
                train(name, kind, *trial)


if __name__ == "__main__":
    main()
