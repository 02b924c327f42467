"""The pages on proxies, `compare` and `diagnose` cannot drift from their trials."""

import importlib

import pandas as pd
import pytest
from helpers import ROOT


@pytest.fixture
def script(monkeypatch):
    for folder in ("compare", "proxies"):
        monkeypatch.syspath_prepend(ROOT / "scripts" / folder)
    return importlib.import_module


@pytest.mark.parametrize(("name", "heading"), [("compare.md", "| Arm |"), ("diagnose.md", "| Model")])
def test_the_measured_tables_are_those_of_the_csv_files(name, heading, script):
    page = (ROOT / "docs" / name).read_text()
    assert heading in page
    assert script("redraw").with_current_tables(page.replace(heading, "| Stale"), simulate=False) == page


@pytest.mark.parametrize("start", [0.01, 100])
def test_equal_arms_with_real_noise_seldom_get_a_verdict(start, script):
    simulate = script("simulate")
    assert simulate.false_share(simulate.simulate_many(300, start)) <= 0.05


def test_an_arm_that_is_really_better_is_found(script):
    comparisons = script("simulate").simulate_many(100, shift=-0.2)
    assert sum(each.verdicts[0] == "better" for each in comparisons) >= 90


def test_the_proxy_table_is_that_of_its_trials(script):
    page = (ROOT / "docs/proxies.md").read_text()
    assert "| Design" in page
    assert script("table").with_current_table(page.replace("| Design", "| Stale")) == page


def test_every_ladder_of_the_proxy_study_is_finished(script):
    designs, ladders = script("designs"), script("ladders")
    for name, design in designs.DESIGNS.items():
        for kind in designs.KINDS:
            assert ladders.next_trial(ladders.read_trials(name, kind), design.first_lr) is None, (name, kind)
    assert not pd.read_csv(designs.TRIALS).duplicated(["design", "kind", "lr", "seed"]).any()
