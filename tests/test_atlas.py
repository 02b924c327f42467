"""The atlas's page, its CSV files, its sweeps and what `inspect` says of itself cannot drift apart."""

import csv
import importlib
import statistics

import pytest
from helpers import ROOT
from scipy import stats

from normzoo.experiments.forecast import RELIABILITY
from normzoo.experiments.sweeps.sweep_file import read_sweep_file

PAGE = (ROOT / "docs/atlas.md").read_text()
SWEEPS = sorted(path.stem for path in (ROOT / "configs/sweeps").glob("atlas_*.yaml"))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/atlas")
    return importlib.import_module


def rows(name):
    with (ROOT / f"docs/atlas/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_study_has_a_row_for_each_trial_of_its_sweep(sweep, script):
    arm = script("trial_files").arm_overrides
    planned = [(arm(cell), float(cell["optim.lr"]), cell["seed"]) for cell in read_sweep_file(sweep).cells()]
    assert sorted((row["arm"], float(row["lr"]), row["seed"]) for row in rows(sweep)) == sorted(planned)
    assert f"<!-- table: {sweep} -->" in PAGE and f"normzoo sweep {sweep}" in PAGE


def test_the_pages_tables_are_those_of_the_csv_files(script):
    with_current_tables = script("tables").with_current_tables
    assert with_current_tables(PAGE.replace("| Arm", "| Stale")) == PAGE


def test_a_published_interval_is_students():
    losses = [float(r["loss"]) for r in rows("atlas_norms") if (r["arm"], r["lr"]) == ("model.norm=rmsnorm", "0.003")]
    low, high = stats.ttest_1samp(losses, 0).confidence_interval()
    assert f"| RMSNorm | {statistics.fmean(losses):.3f} ± {(high - low) / 2:.2g} |" in PAGE


def test_a_limit_above_a_failure_is_marked(script):
    arm = "preset=pre-ln model.init=xavier"
    failed_at = {float(r["lr"]) for r in rows("atlas_depth_12") if r["arm"] == arm and r["status"] != "completed"}
    assert failed_at == {0.1}
    lines = script("tables").arm_table(script("studies").DEPTH_12).splitlines()
    assert [line.split(" | ")[0] for line in lines if "†" in line] == ["| no gate, Xavier"]


def test_each_figure_is_drawn_from_data_and_is_on_the_page(script):
    for name, draw in script("figures").FIGURES.items():
        assert all(any(len(line.get_xdata()) > 1 for line in axes.lines) for axes in draw().axes)
        assert f"](atlas/{name}.png)" in PAGE and (ROOT / f"docs/atlas/{name}.png").is_file()


def test_inspect_states_the_reliability_that_was_measured(script):
    reliability = script("reliability")
    score = reliability.score(reliability.read_cases("scored"))
    assert f"{score.rank_correlation:.2f}" in RELIABILITY
    assert f"within 2× for {score.within_twofold} of {score.arms}" in RELIABILITY
