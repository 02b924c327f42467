"""The answer of a sweep, from run folders written by hand."""

import csv
import html.parser
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import normzoo
from normzoo.reports.analysis import Analysis
from normzoo.reports.sweep_figures import all_figures
from normzoo.runs.comparison import Comparison
from normzoo.runs.folder import RunFolder
from normzoo.runs.results import read_results
from normzoo.runs.trials import TrialRecord

INITIAL, PRIOR = 2.5, 2.3


def write_trials(arms, training_losses=None, out="sweep", fixed=()):
    """{norm: {(warmup, rate): [each seed's loss, or status]}}"""
    cells = [(norm, *point, seeds) for norm, points in arms.items() for point, seeds in points.items()]
    for position, (norm, warmup, lr, seeds) in enumerate(cells):
        for seed, loss in enumerate(seeds):
            folder = RunFolder(Path(out, f"{position}-{seed}"))
            config = {"model.norm": norm, "optim.warmup_steps": warmup, "optim.lr": lr, "seed": seed, **dict(fixed)}
            TrialRecord("by hand", position, {"model.norm": norm}, config, warmup).write(folder)
            status, loss = loss if isinstance(loss, tuple) else (loss, None) if isinstance(loss, str) else ("", loss)
            summary = {"status": status or "completed", "val/loss": loss, "val/loss_init": INITIAL}
            summary["val/loss_prior"] = PRIOR
            summary |= {"val/top1": loss and 1 - loss / 10, "train/spike_score": seed}
            summary |= {"train/loss": training_losses[norm][seed]} if training_losses else {}
            summary["beats_prior"] = loss is not None and loss < PRIOR
            folder.summary.write_text(json.dumps(summary))


def read(name):
    def typed(text):
        try:
            return float(text)
        except ValueError:
            return text or None

    with Path(f"sweep/report-{name}.csv").open(newline="") as file:
        return [{key: typed(text) for key, text in row.items()} for row in csv.DictReader(file)]


def picked(row, expected):
    return {key: row[key] for key in expected} == pytest.approx(expected)


def test_each_statistic_matches_the_hand_worked_value(cli):
    write_trials(
        {
            "first": {
                (0, 0.1): [1.4, 1.5, 1.6],
                (0, 0.2): [1.0, 1.1, 1.2],
                (0, 0.4): [1.3, "diverged", ("collapsed", 4.0)],
            },
            "second": {(0, 0.1): [1.2, 1.2, 1.2], (0, 0.2): [0.9, 1.3, 1.1], (0, 0.4): [0.8, 0.91, 0.99]},
        }
    )
    output = cli("report", "sweep")
    first, second = read("arms")
    # t(0.975, 2) = 4.3027, and the standard deviation is 0.1.
    assert picked(first, {"best_loss": 1.1, "best_loss_ci95": 4.302653 * 0.1 / math.sqrt(3), "best_lr": 0.2})
    # Capped at 2.5, the means are 1.5, 1.1 and 2.1, and the ends have half a step each.
    assert picked(first, {"lr_sensitivity": (1.5 / 2 + 1.1 + 2.1 / 2) / 2 - 1.1, "largest_stable_lr": 0.2})
    assert picked(first, {"failure_rate": 2 / 9, "spike_score": 1, "top1": 0.89, "best_lr_at_edge": None})
    paired = stats.ttest_rel([0.8, 0.91, 0.99], [1.0, 1.1, 1.2]).confidence_interval()
    assert picked(second, {"difference": -0.2, "difference_ci95": (paired.high - paired.low) / 2})
    assert second["verdict"] == "better"
    assert picked(second, {"largest_stable_lr": 0.4, "fails_above_it": "False", "best_lr_at_edge": "highest"})
    assert "highest tried, so a better one may lie beyond: second" in output and "≥ 0.4" in output

    cells = read("cells")
    assert picked(cells[2], {"loss": (1.3 + INITIAL + 4.0) / 3, "failed": 2, "seeds": 3, "top1": None})
    assert picked(cells[4], {"difference": 0.0, "verdict": "undecided"})


def test_the_shortest_warmup_is_within_two_per_cent_of_the_best(cli):
    losses = {0: (1.5, "diverged"), 10: (1.021, 1.4), 30: (1.3, 1.019), 100: (1.2, 1.0)}
    write_trials({"one": {(w, lr): [pair[i]] for w, pair in losses.items() for i, lr in enumerate((0.1, 0.2))}})
    assert "One seed only" in cli("report", "sweep")
    (arm,) = read("arms")
    assert picked(arm, {"shortest_warmup_steps": 30, "best_warmup_steps": 100, "best_loss_ci95": None})


def test_a_note_names_the_arms_whose_training_loss_is_clearly_far_lower(cli):
    training = {"far": [1.0, 1.1, 0.9], "near": [1.85, 1.85, 1.85], "noisy": [0.2, 1.9, 0.9], "once": [0.1]}
    write_trials({norm: {(0, 0.1): [2.0] * len(seeds)} for norm, seeds in training.items()}, training)
    assert "may win by overfitting less: far.\n" in cli("report", "sweep")


def test_a_crashed_trial_is_missing_and_pairs_go_by_seed(cli):
    write_trials({"a": {(0, 0.1): ["crashed", 1.0, 2.0]}, "b": {(0, 0.1): [9.0, 1.1, 2.1]}})
    assert "1 of 6 trials have no result (1 crashed)" in cli("report", "sweep")
    a, b = read("arms")
    assert picked(a, {"best_loss": 1.5, "missing": 1, "failure_rate": 0, "largest_stable_lr": None})
    assert picked(b, {"difference": 0.1, "verdict": "undecided"})
    cli("report", "sweep", "--baseline=b")
    assert picked(read("arms")[0], {"difference": -0.1, "baseline": "b"})
    assert "a; b" in cli("report", "sweep", "--baseline=c", code=2)


def test_runs_that_differ_in_a_key_that_was_not_swept_are_not_averaged(cli):
    write_trials({"a": {(0, 0.1): [1.0, 2.0]}})
    record = json.loads(Path("sweep/0-1/trial.json").read_text())
    record["config"]["optim.weight_decay"] = 0.3
    Path("sweep/0-1/trial.json").write_text(json.dumps(record))
    cli("report", "sweep")
    assert [(arm["optim.weight_decay"], arm["best_loss"]) for arm in read("arms")][1] == (0.3, 2.0)


def test_the_last_probes_are_reported_by_block(cli):
    write_trials({"a": {(0, 0.1): [1.0, 1.1, 1.2], (0, 0.2): [2.0]}})
    for seed, size in enumerate([1.0, 7.0, 2.0]):
        lines = [{"step": 1, "blocks/stream_rms/00": 99.0}]
        lines += [
            {"step": 2, "blocks/stream_rms/input": 0.5, "blocks/stream_rms/00": size, "blocks/stream_rms/01": 9.0}
        ]
        lines[-1] |= {"blocks/gate/01": 0.25}
        RunFolder(Path(f"sweep/0-{seed}")).write_metrics([*lines, {"step": 3}])
    cli("report", "sweep")
    rows = [(row["seed"], row["step"], row["block"], row["stream_rms"], row["gate"]) for row in read("blocks")]
    assert len(rows) == 6 and rows[2:4] == [(1, 2, 0, 7.0, None), (1, 2, 1, 9.0, 0.25)]
    stream, _gate = all_figures(Analysis(read_results([Path("sweep")])).settings)["by_depth"].axes
    assert list(stream.lines[0].get_ydata()) == [2.0, 9.0]


def test_names_stay_text(cli):
    names = ["<b>", "=1+1", "$\\x$|*a*", '"><script>alert(1)</script>']
    write_trials({name: {(0, 0.1): [1.0], (0, 0.2): ["diverged"]} for name in names})
    assert "<b>" in cli("report", "sweep")
    assert [arm["arm"] for arm in read("arms")] == ["<b>", "'=1+1", *names[2:]]

    tags, texts = set(), set()
    page = html.parser.HTMLParser()
    page.handle_starttag, page.handle_data = (lambda tag, attributes: tags.add(tag)), texts.add
    page.feed(Path("sweep/report.html").read_text())
    assert texts >= set(names) and not tags & {"b", "script"} and "img" in tags
    assert "| \\<b\\> |" in Path("sweep/report.md").read_text()


@pytest.mark.draws
def test_the_files_for_a_paper(cli):
    write_trials({name: {(0, 0.1): [1.0, 1.1], (0, 0.2): [1.5, 1.7]} for name in "ab"})
    cli("report", "sweep", r"--name=a=[x] 5% & $y_1^{#}\input{z}", "--name=b=α--β")
    table = Path("sweep/report.tex").read_text()
    assert r"{[x] 5\% \& \$y\_1{\textasciicircum}\{\#\}{\textbackslash}input\{z\}} &" in table and table.isascii()
    assert "$^{1}$ &" in table and "$^{1}${its best lr is the lowest tried" in table
    assert all(Path(f"sweep/report-{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("loss_by_rate", "map"))


def test_the_usable_range_keeps_four_fifths_of_the_best_gain():
    losses = {0.001: 1.55, 0.002: 1.45, 0.004: 1.3, 0.008: 1.49, 0.016: 2.291, 0.032: 1.4}  # 1.5 is the limit
    write_trials({"a": {(0, lr): [loss] for lr, loss in losses.items()}})
    (arm,) = normzoo.load_sweep("sweep").arms.to_dict("records")
    assert (arm["usable_lr_min"], arm["usable_lr_max"], arm["largest_stable_lr"]) == (0.002, 0.008, 0.032)


def test_a_usable_range_of_one_learning_rate_is_one_number(cli):
    write_trials({"a": {(0, 0.001): [2.2], (0, 0.002): [1.0], (0, 0.004): [2.2]}})
    cli("report", "sweep")
    assert "| 90.0% | 0.002 | 0.002 |" in Path("sweep/report.md").read_text()


def test_lr_sensitivity_does_not_depend_on_where_the_grid_is_dense():
    grids = {"even": [-2, 0, 2], "dense near the best": [-2, -0.5, -0.25, 0, 0.1, 0.2, 1, 2]}
    write_trials({name: {(0, 2.0**x): [1 + abs(x) / 2] for x in grid} for name, grid in grids.items()})
    assert list(normzoo.load_sweep("sweep").arms.lr_sensitivity) == pytest.approx([0.5, 0.5])


def test_a_verdict_has_a_caveat_when_the_baselines_best_is_at_an_edge():
    losses = {"old": (1.5, 1.4, 1.3), "new": (1.2, 1.0, 1.2)}
    write_trials({name: {(0, 2.0**i): [x, x + 0.01, x] for i, x in enumerate(own)} for name, own in losses.items()})
    new = normzoo.load_sweep("sweep").arms.iloc[1]
    assert (new.verdict, new.caveat) == ("better", "baseline's best lr is the highest tried")


def test_a_sweep_scores_each_seed_in_the_cell_that_the_other_seeds_chose():
    lucky = {(0, 0.1): [0.1, 1.2, 1.2], (0, 0.2): [1.0, 1.0, 1.0]}
    write_trials(
        {"plain": {(0, 0.1): [1.0, 1.0, 1.0]}, "lucky": lucky, "apart": {(0, 0.1): [0.5], (0, 0.2): ["crashed"]}}
    )
    arms = normzoo.load_sweep("sweep").arms
    assert arms.best_loss[1] == pytest.approx((1.0 + 1.2 + 1.2) / 3) and arms.verdict[1] == "undecided"
    assert pd.isna(arms.verdict[2]) and "no verdict: chosen on the seeds that score it" in arms.caveat[2]


def test_nothing_that_was_chosen_on_the_test_set_gets_a_verdict():
    write_trials(
        {name: {(0, lr): [x + lr, x + lr + 0.01, x + lr] for lr in (0.1, 0.2)} for name, x in (("a", 1), ("b", 0.5))}
    )
    assert normzoo.load_sweep("sweep").arms.verdict[1] == "better"
    for folder in Path("sweep").iterdir():
        (folder / "data.json").write_text('{"val_split": "test"}')
    arm = normzoo.load_sweep("sweep").arms.iloc[1]
    assert pd.isna(arm.verdict) and arm.difference == pytest.approx(-0.5) and "chosen on the test set" in arm.caveat


def test_a_sweep_over_scale_compares_the_designs_at_each_scale(cli):
    for proxy, losses in {4: (1.5, 1.4), 1: (1.0, 1.2)}.items():
        arms = {name: {(0, 0.1): [x, x + 0.01, x]} for name, x in zip(("layernorm", "dyt"), losses, strict=True)}
        write_trials(arms, out=f"sweep/{-proxy}", fixed={"proxy": float(proxy)})
    for baseline in (None, "layernorm", "model.norm=layernorm", "norm=layernorm proxy=4"):
        arms = normzoo.load_sweep("sweep", baseline).arms.dropna(subset="verdict").set_index(["proxy", "arm"])
        assert arms.verdict.to_dict() == {(4, "dyt"): "better", (1, "dyt"): "worse"}
    arms = normzoo.load_sweep("sweep", "proxy=4").arms.dropna(subset="verdict")
    assert arms.set_index("model.norm").difference.to_dict() == pytest.approx({"layernorm": -0.5, "dyt": -0.2})


def write_comparison(out, losses, order):
    Comparison(0, ["model.norm"], order=[{"model.norm": name} for name in order], id=out).write(Path(out))
    write_trials({name: {(0, 0.1): losses[name], (0, 0.2): [2.0]} for name in order}, out=f"{out}/trials")


seeds = st.lists(st.one_of(st.floats(1, 1.1), st.floats(1, 1.1), st.just("diverged")), min_size=5, max_size=5)


@settings(max_examples=8)
@given(st.fixed_dictionaries(dict.fromkeys("abcd", seeds)), st.permutations("bcd"), st.floats(0, 0.3))
def test_a_verdict_depends_on_neither_the_folder_nor_the_order_nor_the_runs_beside_it(losses, order, shift):
    def verdicts(path):
        arms = normzoo.load_sweep(path).arms
        arms = arms[arms.study == "one"] if "study" in arms else arms
        return (
            arms.set_index("arm").sort_index()[["verdict", "difference", "difference_ci95", "best_loss"]].astype(object)
        )

    shutil.rmtree("runs", ignore_errors=True)
    losses = {
        name: [1.05, *(x if x == "diverged" else x + shift * (name == "b") for x in own)]
        for name, own in losses.items()
    }
    write_comparison("runs/one", losses, "abcd")
    expected = verdicts("runs/one")
    write_comparison("runs/other", losses, ["a", *order])
    write_trials({name: {(0, 0.1): [0.5] * 6} for name in "ba"}, out="runs/sweep/trials")
    shutil.copytree("runs/one/trials", "runs/.elsewhere")
    for path in ("runs", "runs/one/trials", "runs/other", "runs/.elsewhere"):
        pd.testing.assert_frame_equal(verdicts(path), expected, check_dtype=False)


def test_two_sweeps_are_judged_apart_unless_both_are_named():
    for out, name in (("first", "b"), ("second", "c")):
        write_trials({each: {(0, 0.1): [1.0, 1.1, 1.2]} for each in ("a", name)}, out=f"runs/{out}/trials")
    assert list(normzoo.load_sweep("runs").arms.study) == ["first", "first", "second", "second"]
    assert list(normzoo.report("runs/first", "runs/second").table.arm) == ["a", "b", "c"]


def test_a_rate_that_ends_behind_the_prior_is_unstable_only_if_a_lower_one_beat_it():
    write_trials(
        {
            "recovering": {(0, 0.1): [1.0, 1.0], (0, 0.2): [1.5, 4.0]},
            "slow": {(0, 0.1): [2.45, 2.45], (0, 0.2): [2.4, 2.4]},
        }
    )
    curves = [arm.whole for arm in Analysis(read_results([Path("sweep")])).arms]
    assert [(curve.largest_stable_lr, curve.is_stable_throughout) for curve in curves] == [(0.1, False), (0.2, True)]


@pytest.mark.parametrize("middle, is_noted", [(1.5, False), (4.0, True), ("diverged", True)])
def test_the_report_notes_an_unstable_rate_below_the_largest_stable_one(cli, middle, is_noted):
    write_trials({"uneven": {(0, 0.1): [1.0, 1.0], (0, 0.2): [1.5, middle], (0, 0.4): [2.0, 2.0]}})
    cli("report", "sweep")
    assert ("A learning rate below the largest stable one failed" in Path("sweep/report.md").read_text()) == is_noted


def test_the_depth_figure_compares_arms_at_one_learning_rate_and_names_it():
    write_trials({"a": {(0, 0.1): [1.0], (0, 0.2): [1.5]}, "b": {(0, 0.1): [1.2], (0, 0.2): [1.1]}})
    for position in range(4):
        RunFolder(Path(f"sweep/{position}-0")).write_metrics([{"step": 1, "blocks/stream_rms/00": position}])
    figure = all_figures(Analysis(read_results([Path("sweep")])).settings)["by_depth"]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[0], [2]]
    assert all("lr 0.1" in text.get_text() for text in figure.legends[0].get_texts())


def test_a_setting_at_which_every_seed_fails_is_never_the_best(cli):
    write_trials({"a": {(0, 0.1): [2.6], (0, 1e30): ["diverged"]}})
    cli("report", "sweep")
    assert read("arms")[0]["best_lr"] == 0.1


@pytest.mark.parametrize("name", ["results.md", "results-arms.csv", "results.html"])
def test_a_report_never_overwrites_a_users_file(name, cli):
    write_trials({"a": {(0, 0.1): [1.0]}})
    own = Path("paper", name)
    own.parent.mkdir()
    own.write_text("# Results\n\n## Each arm at its best\n")
    assert name in cli("report", "sweep", "--out=paper/results.html", code=2)
    assert list(own.parent.iterdir()) == [own] and own.read_text().startswith("# Results")


def test_a_report_replaces_an_earlier_one_unless_that_was_edited(cli):
    for loss in (1.0, 2.0):
        write_trials({"a": {(0, 0.1): [loss]}})
        cli("report", "sweep")
    assert read("arms")[0]["best_loss"] == 2
    with Path("sweep/report.md").open("a") as file:
        file.write("My conclusion.")
    assert "report.md" in cli("report", "sweep", code=2)


@pytest.mark.draws
def test_a_report_leaves_no_figure_of_the_earlier_one_but_an_edited_or_renamed_one(cli):
    for depth in (2, 3):
        write_trials({name: {(0, 0.1): [1.0]} for name in "ab"}, out=f"sweep/{depth}", fixed={"model.depth": depth})
    cli("report", "sweep/2", "sweep/3", "--out=paper/report.html")
    shutil.copy("paper/report-loss_by_rate_2.pdf", "paper/report-kept.pdf")
    Path("paper/report-map_2.pdf").write_text("edited")
    cli("report", "sweep/2", "--out=paper/report.html")
    left = {path.stem.removeprefix("report-") for path in Path("paper").glob("*.pdf")}
    assert left == {"loss_by_rate", "map", "kept", "map_2"}


def test_losses_are_drawn_against_a_setting_that_is_a_number():
    for place, (data, depth) in enumerate([("cifar10", 12), ("cifar10", 3), ("cifar100", 12), ("cifar100", 3)]):
        arms = {
            norm: {(0, 0.1): [loss + place / 10 + noise for noise in (-0.01, 0, 0.01)]}
            for norm, loss in (("a", 1.0), ("b", 1.5))
        }
        write_trials(arms, out=f"sweep/{place}", fixed={"data.name": data, "model.depth": depth})
    settings = Analysis(read_results([Path("sweep")]), as_one=True).settings
    panels = all_figures(settings)["across"].axes
    assert [(axes.get_title()[-7:], axes.get_xlabel()) for axes in panels] == [
        ("cifar10", "model.depth"),
        ("ifar100", "model.depth"),
    ]
    drawn = [[list(bars[0].get_ydata()) for bars in axes.containers] for axes in panels]
    assert np.allclose(drawn, [[[1.1, 1.0], [1.6, 1.5]], [[1.3, 1.2], [1.8, 1.7]]])
    assert list(panels[0].get_xticks()) == [3, 12] and "across" not in all_figures(settings[:1])
