"""The atlas's page, its CSV files and its commands cannot drift apart."""

import importlib
import re
import shlex

import pandas as pd
import pytest
from helpers import ROOT
from scipy import stats

from normzoo.experiments.agenda import TrialKey
from normzoo.experiments.tuning import Choice, Search, tune
from normzoo.reports.choice import Outcome

PAGE = (ROOT / "docs/atlas.md").read_text()
STUDIES = re.findall(r"<!-- atlas: table (\w+) -->", PAGE)


def fresh_losses(study):
    trials = pd.read_csv(ROOT / f"docs/atlas/{study}.csv").query("seed > 0")
    return trials.pivot(index="seed", columns="arm", values="val/loss")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/atlas")
    return importlib.import_module


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_holds_the_trials_that_its_search_asks_for_and_five_fresh_seeds(name, script):
    study, files = script("studies").STUDIES[name], script("trial_files")
    question, rows = study.question(), files.read_rows(study.csv)
    key, texts = next(iter(study.tune.items()), (None, []))
    for arm, settings in zip(question.arm_names, question.arms, strict=True):
        first_lr, _ = question.learning_rates(settings)
        own = {
            (float(row.get(key) or 0), float(row["optim.lr"]), int(row["seed"])): row
            for row in rows
            if row["arm"] == arm
        }
        values = [float(text) for text in texts] if any(value for value, _, _ in own) else [0]

        def trial(choice, seed, values=values, first_lr=first_lr):
            return values[choice.place], first_lr * 2**choice.rung, seed

        def train(_, choice, own=own):
            return Outcome.of(files.as_result(own.pop(trial(choice, 0))))

        search = Search(len(values), kind=study.search)
        tune([search], question.budget - question.seeds, train)
        assert search.wanted() is None
        assert sorted(own) == [trial(search.chosen, seed) for seed in range(1, 6)]


@pytest.mark.parametrize("name", STUDIES)
def test_only_the_arms_that_see_their_images_many_times_are_said_to_overfit(name, script):
    analysis = script("trial_files").read_study(script("studies").STUDIES[name])
    # In the long runs the other arms' gaps are within the noise of a single training batch.
    expected = {"tiny": [arm.name for arm in analysis.arms], "long": ["Pre-norm + embedding norm"]}
    assert [arm.name for arm in analysis.arms if arm.final.overfits] == expected.get(name, [])


def test_a_printed_command_asks_for_the_recorded_trials(script, cli, monkeypatch):
    study, files, asked = script("studies").CONTROLS, script("trial_files"), []

    def run(self):
        keys = [TrialKey(arm, Choice(0, 0), 0) for arm in range(len(self.arms))]
        asked.extend(files.config_hash(trial.record) for trial in self.plan(keys).trials)

    monkeypatch.setattr("normzoo.experiments.comparison.ComparisonRun.run", run)
    cli(*shlex.split(study.command.replace("\\\n", ""))[1:])
    arms = {row["config_hash"]: row["arm"] for row in files.read_rows(study.csv)}
    assert [arms[key] for key in asked] == list(study.arms)


@pytest.mark.parametrize("path", ["docs/atlas.md", "README.md"])
def test_the_tables_are_those_of_the_csv_files(path, script):
    page = (ROOT / path).read_text()
    stale = re.sub(r"(<!-- atlas: .* -->\n\n(\||```\w+\n))", r"\1stale", page)
    assert stale != page and script("tables").with_current_parts(stale) == page


def test_the_published_intervals_are_students_with_bonferronis_correction():
    losses = fresh_losses("warmup")
    row = next(line for line in PAGE.splitlines() if line.startswith("| KEEL |"))
    arms, pairs = losses.shape[1], sum(f"{arm}, no warmup" in losses for arm in losses)
    for arm, baseline, comparisons in (("KEEL", "Pre-norm", arms - 1), ("KEEL, no warmup", "KEEL", pairs)):
        low, high = stats.ttest_rel(losses[arm], losses[baseline]).confidence_interval(1 - 0.05 / comparisons)
        assert f"{(high + low) / 2:+.3f} ± {(high - low) / 2:.3f}" in row


@pytest.mark.parametrize(
    ("design", "baseline", "study", "words"),
    [("ReZero", "No gate", "deep", "a gain appears"), ("ScaleNorm", "LayerNorm", "scalenorm", "a deficit appears")],
)
def test_the_first_table_says_which_way_a_difference_appears(design, baseline, study, words):
    losses = fresh_losses(study)
    low, high = stats.ttest_rel(losses[design], losses[baseline]).confidence_interval()
    assert high < 0 if "gain" in words else low > 0
    assert words in next(line for line in PAGE.splitlines() if line.startswith(f"| {design} |"))


def test_the_arm_with_an_embedding_norm_had_one_in_spite_of_its_preset():
    trials = pd.read_csv(ROOT / "docs/atlas/warmup.csv").query("seed > 0").set_index("arm")
    after_first_block = trials["stream_rms"].str.split().str[0].astype(float)
    assert after_first_block["Pre-norm + embedding norm"].max() < 2 < 20 < after_first_block["Pre-norm"].min()


def test_each_study_has_its_figure_drawn_from_data(script):
    figures = script("figures").FIGURES
    assert list(figures) == STUDIES == list(script("studies").STUDIES)
    for name, draw in figures.items():
        least = 4 if name in ("dit", "wide", "scalenorm") else 5  # these tried four learning rates; the floor has two
        for axes in draw().axes:
            assert len({x for line in axes.lines for x in line.get_xdata()}) >= least
            if not axes.get_xlabel().startswith("training time"):  # which has one point for each arm
                assert any(len(line.get_xdata()) > 2 for line in axes.lines)
        assert f"](atlas/{name}.png)" in PAGE and (ROOT / f"docs/atlas/{name}.png").is_file()


def test_the_panel_of_training_time_shows_each_arms_mean_loss_at_its_cost(script):
    losses = pd.read_csv(ROOT / "docs/atlas/streams.csv").query("seed > 0").groupby("arm", sort=False)["val/loss"]
    costs = pd.read_csv(ROOT / "docs/atlas/costs.csv", index_col="arm")["step_time"]
    plain = costs["Pre-norm + embedding norm"]
    times = [plain, *costs[["Hyper-connections", "Attention residuals", "SiameseNorm"]], 2 * plain]
    lines = script("figures").streams().axes[1].lines
    assert [line.get_xdata()[0] for line in lines] == pytest.approx(times)
    assert [line.get_ydata()[0] for line in lines] == pytest.approx(list(losses.mean()))


@pytest.mark.parametrize(
    ("rung", "ends_above_zero", "word"),
    [("wide", (True, True), "holds"), ("long", (False, True), "shrinks"), ("tiny", (False, False), "flips")],
)
def test_post_norms_trend_is_that_of_paired_t_intervals(rung, ends_above_zero, word):
    row = next(line for line in PAGE.splitlines() if line.startswith("| Post-norm | +"))
    signs = []
    for name in ("warmup", rung):
        losses = fresh_losses(name)
        low, high = stats.ttest_rel(losses["Post-norm"], losses["Pre-norm + embedding norm"]).confidence_interval()
        interval = f"{(high + low) / 2:+.3f} ± {(high - low) / 2:.3f}"
        assert interval in row
        signs.append((low > 0, high > 0))
    assert signs == [(True, True), ends_above_zero] and f"{interval}, {word}" in row
