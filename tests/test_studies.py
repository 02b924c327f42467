"""The measurements behind the docs, and the rule's error rates on trials with real noise."""

import importlib

import pandas as pd
import pytest
from helpers import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def test_the_docs_tables_are_those_of_the_csv_files(script):
    redraw = script("redraw")
    for path in redraw.PAGES:
        page = path.read_text().replace("<!-- simulated -->", "")  # that takes minutes
        assert redraw.redrawn(page.replace(" -->\n\n", " -->\n\nstale\n")) == page, "run `make docs`"


@pytest.mark.parametrize("noises", [(1, 1, 1, 1, 1), (1, 0.5, 0.7, 1.4, 2)])
def test_equal_arms_with_real_noise_seldom_get_a_verdict_or_a_trend(noises, script):
    simulate = script("simulate")
    case = simulate.Case(noises)
    assert max(simulate.shares_found(simulate.simulate_many(120, case), case)) <= 0.05


def test_a_real_difference_and_its_closing_are_found(script):
    simulate = script("simulate")
    comparisons = simulate.simulate_many(30, simulate.Case(shift=-0.1, short_shift=-0.3))
    assert sum(arms[0] == ("better", "closes") for arms in comparisons) >= 27


def test_every_grid_of_the_proxy_study_is_finished(script):
    designs, grids = script("proxy_designs"), script("proxy_grids")
    for name, design in designs.DESIGNS.items():
        for kind in designs.KINDS:
            assert grids.next_trial(grids.read_trials(name, kind), design.first_lr) is None, (name, kind)
    assert not pd.read_csv(designs.TRIALS).duplicated(["design", "kind", "lr", "seed"]).any()
