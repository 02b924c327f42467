"""The benchmark's choice of a peer, on a made-up machine, and its rows."""

import importlib
import itertools
import shlex
from types import SimpleNamespace

import pandas as pd
import pytest
import timm
from helpers import ROOT

from normzoo.config.loading import load_config
from normzoo.training.setup.resolve import resolve


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmark")


@pytest.mark.parametrize("drift", [0.97, 1.03])
def test_neither_drift_nor_one_noisy_moment_changes_the_quickest_peer(drift, benchmark):
    costs = {"plain": 1.0, "fused": 0.8, "compiled": 0.9}
    for noisy_run in range(15):
        slowness = (drift**run * (3 if run == noisy_run else 1) for run in itertools.count())
        peers = {
            name: SimpleNamespace(step_seconds=lambda seconds, cost=cost, slowness=slowness: cost * next(slowness))
            for name, cost in costs.items()
        }
        assert benchmark.quickest(list(costs), benchmark.time_in_turns(peers, 5)) == "fused"


@pytest.mark.parametrize("model", ["vit/medium", "cait/small", "convnext/small", "comparison"])
def test_the_peer_is_a_model_of_the_same_size(model, benchmark):
    recipe, *overrides = shlex.split(benchmark.MODELS[model])
    plan = resolve(*load_config(recipe, overrides))
    name, arguments = benchmark.twin(plan)
    theirs = timm.create_model(name, num_classes=10, device="meta", **arguments)
    assert sum(each.numel() for each in theirs.parameters()) == sum(
        each.numel() for each in plan.meta_model().parameters()
    )


def test_the_measured_rows_are_the_scripts(benchmark):
    measured = pd.read_csv(ROOT / "docs/measured/speed.csv")
    assert list(measured) == benchmark.COLUMNS and set(measured.row) == set(benchmark.rows())
