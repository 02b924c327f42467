"""Forecasts each design's largest stable learning rate as `inspect --lr-range` does, and from its proxy.

It runs only what docs/proxies/forecasts.csv lacks.
"""

import itertools
import time

import pandas as pd
import torch
from designs import BASE, DESIGNS, FORECASTS, overrides

from normzoo.config.layers import as_overrides
from normzoo.config.loading import load_config
from normzoo.data.dataset import load_data
from normzoo.experiments.forecast import forecast
from normzoo.training.resolve import resolve

STEPS = {"real": 80, "proxy": 150}  # the default, and the whole run


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    done = set(pd.read_csv(FORECASTS).set_index(["design", "kind"]).index) if FORECASTS.exists() else set()
    for name, kind in itertools.product(DESIGNS, STEPS):
        if (name, kind) not in done:
            plan = resolve(*load_config(BASE, as_overrides(overrides(DESIGNS[name], kind))))
            data, start = load_data(plan.config.data), time.process_time()
            lr = forecast(plan, data, STEPS[kind])["largest_stable_rate"]
            row = {"design": name, "kind": kind, "lr": lr, "seconds": round(time.process_time() - start, 1)}
            pd.DataFrame([row]).to_csv(FORECASTS, index=False, mode="a", header=not FORECASTS.exists())


if __name__ == "__main__":
    main()
