"""`compare` from its command to its report, with losses from a formula. The tutorial's test trains one for real."""

import itertools
import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import QUICK, write_class_folders
from matplotlib.colors import to_hex

import normzoo
from normzoo.experiments import runner
from normzoo.experiments.workers import Ending
from normzoo.reports.analysis import read_analysis
from normzoo.reports.sweep_figures import all_figures
from normzoo.reports.sweep_report import SweepReport

BEST = {"layernorm": 1e-3, "dyt": 16e-3}
NORMS = "--vary=model.norm=layernorm,dyt"
COMMAND = ["compare", "--config=quickstart", "--out=out", "--model.depth=1", "--optim.lr=2e-3", "--log.wandb=off"]
COMMAND += [word for word in QUICK if "val_size" not in word and "batch" not in word] + ["--train.steps=40"]
ACROSS = [word for word in COMMAND if "depth" not in word] + ["--search=near", "--model.depth=2"]


def end(trial, change=lambda config, loss: loss):
    """DyT is worse by 0.1, but on the tuning's seed it is lucky by 0.3. One block is worse by 0.5 than two."""
    config = trial.plan.config
    is_dyt, best = config.model.norm == "dyt", BEST[config.model.norm] * config.train.batch_size / 64
    loss = 1 + 0.1 * math.log2(config.optim.lr / best) ** 2 + 0.01 * config.seed
    loss += is_dyt * (0.001 * config.seed + (0.1 if config.seed else -0.2))
    loss -= 0.05 * (config.optim.warmup_steps == (2 if is_dyt else 4))
    loss = change(config, loss + 0.5 * ("model.depth" in trial.record.parameters and config.flat()["model.depth"] == 1))
    summary = {"status": "completed" if loss else "diverged", "val/loss": loss, "steps": trial.steps}
    summary |= {"val/loss_init": 9.0, "val/loss_prior": 9.0, "beats_prior": bool(loss) and loss < 8.9}
    for share in config.train.cooldowns if loss else ():
        scores = {"failed": 0, "loss": loss - 0.1 * math.log2(share) * (1 + is_dyt), "gain": 9 - loss}
        summary |= {f"cooldown/{round(share * trial.steps)}/{name}": value for name, value in scores.items()}
    trial.folder.config.touch()
    trial.folder.summary.write_text(json.dumps(summary))
    return Ending(summary["status"], trial.folder.read_summary())


@pytest.fixture
def workers(monkeypatch):
    """Pretended ones. A trial that `is_slow` ends only when no other can start."""
    workers = SimpleNamespace(ended=[], end=end, is_slow=lambda config: False)

    def run_jobs(jobs, *others):
        slow, indices = [], itertools.count()
        while (trial := next(jobs)) or slow:
            index, trial = (next(indices), trial) if trial else slow.pop(0)
            if workers.is_slow(trial.plan.config) and not trial.output.exists():
                trial.output.touch()
                slow.append((index, trial))
            else:
                workers.ended.append(trial.plan.config)
                yield index, workers.end(trial)

    monkeypatch.setattr(runner, "run_jobs", run_jobs)
    monkeypatch.setattr(SweepReport, "figures", {})
    return workers


@pytest.fixture
def trained(workers):
    return workers.ended


def test_it_tunes_each_arm_and_judges_on_fresh_seeds_alone(cli, trained):
    output = cli(*COMMAND, NORMS, "--name=dyt=Dynamic Tanh")
    assert output.startswith("Comparing 2 arms in at most 28 trials") and "Dynamic Tanh" in output
    result = normzoo.load_sweep("out")
    baseline, dyt = result.arms.to_dict("records")
    assert (baseline["best_lr"], dyt["best_lr"]) == (1e-3, 16e-3) and result.arms.caveat.isna().all()
    assert (dyt["verdict"], dyt["difference"], dyt["seeds"]) == ("worse", pytest.approx(0.103), 5)
    assert (dyt["trend"], dyt["speedup"]) == ("closes", pytest.approx(2**-1.03))
    assert list(result.scale.difference.dropna()) == pytest.approx([0.303, 0.203, 0.103])
    assert dyt["margin"] == pytest.approx(0.01 * 1.03)
    counts = result.trials.groupby(["phase", "arm"]).size()
    assert counts["tuning"].nunique() == 1 and list(counts["scoring"]) == [5, 5] and len(trained) <= 28
    assert {config.data.holdout for config in trained} == {0.1}

    trained.clear()
    cli(*COMMAND, NORMS, "--seeds=6", "--margin=0.2")
    assert [config.seed for config in trained] == [6, 6] and normzoo.load_sweep("out").arms.verdict[1] == "worse"
    assert "needs a one-block control" in normzoo.load_sweep("out").arms.caveat[1]
    for change, words in [
        ("--seed=1", "seed: 0 then, 1 now"),
        ("--tune=optim.clip_grad=1,2", "--tune: none then, optim.clip_grad now"),
    ]:
        assert words in cli(*COMMAND, NORMS, change, "--dry-run", code=2)
    assert "optim.weight_decay" in cli(*COMMAND, NORMS, "--optim.weight_decay=0.3", code=2)


def test_a_quick_arm_does_not_wait_for_a_slow_one(cli, workers):
    workers.is_slow = lambda config: config.model.norm == "layernorm"
    output = cli(*COMMAND, NORMS, "--search=near")
    assert [config.model.norm for config in workers.ended] == ["dyt"] * 11 + ["layernorm"] * 8
    assert "[1/≤28] norm=dyt" in output and "[19/19] norm=layernorm" in output
    arms = normzoo.load_sweep("out").arms
    assert list(arms.best_lr) == [1e-3, 16e-3] and arms.difference[1] == pytest.approx(0.103)


@pytest.mark.parametrize(("seed", "trials"), [(0, 2), (1, 19)])
def test_a_crash_ends_the_comparison_while_it_tunes_and_not_on_a_fresh_seed(seed, trials, cli, workers):
    def end_or_crash(trial):
        config = trial.plan.config
        return Ending("crashed", "no memory") if (config.model.norm, config.seed) == ("dyt", seed) else end(trial)

    workers.end = end_or_crash
    output = cli(*COMMAND, NORMS, "--search=near", code=1)
    assert "crashed: no memory" in output and "carries on from here" in output and "report.html" not in output
    assert len(workers.ended) == trials and list(normzoo.load_sweep("out").trials.status).count("crashed") == 1
    workers.end = end
    assert "report.html" in cli(*COMMAND, NORMS, "--search=near") and len(workers.ended) == 20


def test_in_python_a_crash_raises_once_the_others_have_ended(workers):
    workers.end = lambda trial: Ending("crashed", "no memory") if trial.plan.config.seed == 2 else end(trial)
    with pytest.raises(normzoo.TrialCrashedError, match=r"2 trial\(s\) in .*out crashed"):
        normzoo.compare("quickstart", {"model.norm": list(BEST)}, COMMAND[3:], search="near", out="out")
    assert list(normzoo.load_sweep("out").arms.seeds) == [4, 4]


def test_a_config_that_is_edited_meanwhile_changes_no_trial(cli, workers):
    def edit_and_end(trial):
        Path("c.yaml").write_text("extends: quickstart\noptim: {weight_decay: 0.3}")
        return end(trial)

    Path("c.yaml").write_text("extends: quickstart")
    workers.end = edit_and_end
    cli(*COMMAND, NORMS, "--config=c.yaml")
    assert {config.optim.weight_decay for config in workers.ended} == {0.05}
    assert "optim.weight_decay" in cli(*COMMAND, NORMS, "--config=c.yaml", code=2)


def test_each_setting_is_compared_within_itself_and_starts_at_the_last_ones_best(cli, trained):
    output = cli(*ACROSS, NORMS, "--across=train.batch_size=64,128")
    assert output.startswith("Comparing 2 arms in 2 settings, with a one-block control, in at most 84 trials")
    arms = normzoo.load_sweep("out").arms
    assert arms[["train.batch_size", "arm", "best_lr"]].to_numpy().tolist() == [
        [size, name, lr * size / 64] for size in (64, 128) for name, lr in (BEST | {"one block": 1e-3}).items()
    ]
    assert list(arms.difference.dropna()) == pytest.approx([0.103, 0.5] * 2) and list(arms.control) == [0, 0, 1] * 2
    later = [config for config in trained if config.train.batch_size == 128 and config.model.norm == "dyt"]
    assert later[0].optim.lr == BEST["dyt"]

    trained.clear()
    cli(*ACROSS, NORMS, "--across=train.batch_size=128,64,32")
    assert {config.train.batch_size for config in trained} == {32}
    assert "--across: train.batch_size then, none now" in cli(*ACROSS, NORMS, code=2)


def test_depths_share_their_control_and_a_depth_of_one_needs_none(cli, trained):
    command = [*ACROSS[:-1], NORMS]
    cli(*command, "--across=model.depth=2,3")
    assert list(normzoo.load_sweep("out").arms.arm) == ["layernorm", "dyt", "one block"] * 2
    trained.clear()
    cli(*command, "--across=model.depth=2,3,1")
    assert {config.model.norm for config in trained} == {"dyt"}
    arms = normzoo.load_sweep("out").arms
    assert list(zip(arms["model.depth"], arms.arm, strict=True))[-3:] == [
        (3, "one block"),
        (1, "layernorm"),
        (1, "dyt"),
    ]


def test_varied_lengths_are_never_compared_with_each_other(cli, trained):
    command = [word for word in COMMAND if "steps" not in word]
    cli(*command, NORMS, "--vary=train.steps=20,80", "--search=near")
    arms = normzoo.load_sweep("out").arms
    assert arms[["train.steps", "arm"]].to_numpy().tolist() == [[n, name] for n in (20, 80) for name in BEST]
    assert list(arms.difference.dropna()) == pytest.approx([0.103] * 2)


@pytest.mark.parametrize(
    ("change", "word", "caveat"),
    [
        (lambda config, loss: loss, "equivalent", None),
        (
            lambda config, loss: loss - 0.5 * (config.flat()["model.depth"] == 1),
            "undecided",
            "does not tell the baseline from",
        ),
        (lambda config, loss: 9 + loss / 1000, "undecided", "too little was learned"),
        (
            lambda config, loss: 0 if (config.seed, config.model.norm) == (3, "rmsnorm") else loss,
            "undecided",
            "1 of its",
        ),
    ],
)
def test_equivalent_needs_arms_that_learned_in_a_recipe_that_tells_designs_apart(change, word, caveat, cli, workers):
    workers.end = lambda trial: end(trial, change)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BEST, "rmsnorm", BEST["layernorm"])
        cli(*ACROSS, "--vary=model.norm=layernorm,rmsnorm")
    arms = normzoo.load_sweep("out").arms
    assert arms.verdict[1] == word and (caveat in arms.caveat[1] if caveat else arms.caveat.isna().all())


def test_another_baseline_does_not_borrow_the_first_ones_control(cli, workers, monkeypatch):
    monkeypatch.setitem(BEST, "rmsnorm", BEST["layernorm"])
    cli(*ACROSS, "--vary=model.norm=dyt,layernorm,rmsnorm")
    arms = normzoo.load_sweep("out", baseline="layernorm").arms.set_index("arm")
    assert arms.verdict["rmsnorm"] == "undecided" and not arms.control.any()


def test_configs_that_differ_in_their_warmup_alone_are_two_settings(cli, trained):
    for name, optim in {"a": "warmup_steps: 2", "b": "warmup_steps: 4", "c": "warmup_steps: 2, lr: 1"}.items():
        Path(f"{name}.yaml").write_text(f"extends: quickstart\noptim: {{{optim}}}")
    command = [word for word in COMMAND if "optim.lr" not in word] + [NORMS, "--search=near"]
    assert "the same config" in cli(*command, "--across=config=a,c", code=2)
    cli(*command, "--across=config=a,b")
    assert list(normzoo.load_sweep("out").arms.difference.dropna()) == pytest.approx([0.053, 0.153], abs=1e-6)


def test_rounds_keep_two_configs_images_apart(cli, trained):
    for name, size in (("a", 8), ("b", 9)):
        write_class_folders(Path(name), size=(size, size))
        Path(f"{name}.yaml").write_text(f"extends: quickstart\ndata: {{name: folder, root: {Path(name).absolute()}}}")
    command = [*COMMAND, NORMS, "--search=near", "--budget=8", "--across=config=a.yaml,b.yaml", "--plan-only"]
    command += ["--model.img_size=8", "--train.batch_size=4", "--data.holdout=3", "--optim.lr=0.00031622776601683794"]
    while files := re.findall(r"normzoo sweep (\S+)", cli(*command)):
        for file in files:
            cli("sweep", file)
    assert len(trained) == 32 and list(normzoo.load_sweep("out").arms.seeds) == [5] * 4


def test_lengths_stay_apart_and_seeds_share_their_forks(cli, trained):
    command = [*COMMAND, NORMS, "--search=near"]
    cli(*command, "--train.steps=60")
    shutil.copytree("out/trials", "copies/long")
    cli(*command, "--plan-only")
    assert not normzoo.load_sweep("out").arms.seeds.any()
    cli(*command)
    shutil.copytree("out/trials", "copies/short")
    assert list(normzoo.load_sweep("copies").arms.difference.dropna()) == pytest.approx([0.103] * 2)
    cli(*command, "--train.steps=60", "--seeds=6")
    assert trained[-1].train.cooldowns == [0.25, 0.5]


def test_named_arms_keep_their_names_in_each_setting(cli, trained):
    arms = ["--arm", "LN", "--arm", "DyT", "model.norm=dyt", "--baseline=DyT"]
    cli(*ACROSS[:-1], *arms, "--vary=model.depth=2,3")
    arms = normzoo.load_sweep("out").arms
    assert list(arms.name) == ["LN", "DyT", "one block"] * 2 and arms.difference[3] == pytest.approx(-0.103)


def test_test_scores_of_some_seeds_only_are_withheld(cli, trained):
    cli(*COMMAND, NORMS, "--search=near")
    for path in Path("out/trials").glob("*seed-[1-5]*"):
        if "dyt" not in path.name or "seed-5" not in path.name:
            (path / "test.json").write_text('{"val_split": "val", "val/loss": 1.0, "val/top1": 0.5}')
    output = cli("report", "out")
    assert "add --test: dyt." in output and "the split called val" in output
    assert list(normzoo.load_sweep("out").arms.test_top1.notna()) == [True, False]
    assert "Test" not in Path("out/report.tex").read_text()


@pytest.mark.parametrize("is_weak", [False, True])
def test_the_papers_table_says_what_was_trained_and_if_one_block_keeps_up(is_weak, cli, workers):
    workers.end = lambda trial: end(trial, lambda c, loss: loss - is_weak * 0.6 * (c.flat()["model.depth"] == 1))
    cli(*ACROSS, NORMS)
    printed = re.sub(r"(?m)^%.*", "", Path("out/report.tex").read_text())
    assert "trains on digits for 40 steps of 64 images" in printed and r"\label{tab:out}" in printed
    assert ("says little about the blocks" in printed) == is_weak
    assert re.search(r"\| dyt \| dyt \| 40 \| 1\.133 ± \S+ \| \+0\.103 ± ", Path("out/report.md").read_text())


def test_an_arm_has_one_colour_in_every_figure(cli, trained):
    cli(*ACROSS[:-1], NORMS, "--across=model.depth=2,3")
    colours = {}
    for figure in all_figures(read_analysis([Path("out")]).settings).values():
        for legend in figure.legends:
            for text, line in zip(legend.get_texts(), legend.legend_handles, strict=True):
                colours.setdefault(text.get_text(), []).append(to_hex(line.get_color()))
    assert len(colours[" dyt"]) == 4 and [len(set(own)) for own in colours.values()] == [1, 1, 1]
    assert len({own[0] for own in colours.values()}) == 3


def test_arms_of_one_model_need_no_control(cli, trained):
    cli(*ACROSS, "--vary=optim.clip_grad=1,2")
    assert list(normzoo.load_sweep("out").arms.verdict.fillna("")) == ["", "equivalent"]


def test_a_baseline_that_is_dropped_is_replaced_with_a_word(cli, trained):
    cli(*COMMAND, "--search=near", "--vary=optim.clip_grad=1,2")
    output = cli(*COMMAND, "--search=near", "--vary=optim.clip_grad=2,3")
    assert "The earlier baseline, clip_grad=1, is not among these arms" in output and "Baseline: clip_grad=2" in output
    assert set(normzoo.load_sweep("out").arms.baseline) == {"clip_grad=2"}


def test_a_budget_that_ends_at_an_edge_puts_a_caveat_beside_the_verdict(cli, trained):
    assert "The budget ended the tuning" in cli(*COMMAND, NORMS, "--budget=8", "--optim.lr=2.5e-4")
    assert len(trained) == 16 and "its best lr is the highest tried" in normzoo.load_sweep("out").arms.caveat[1]


def test_a_higher_budget_tunes_on_and_a_lower_one_uses_what_is_there(cli, trained):
    command = [*COMMAND, NORMS, "--optim.lr=2.5e-4", "--search=near"]
    cli(*command, "--budget=8")
    cli(*command)
    trained.clear()
    cli(*command, "--budget=9", "--optim.lr=3e-3")
    assert not trained and list(normzoo.load_sweep("out").arms.best_lr) == [1e-3, 16e-3]


def test_the_cost_is_stated_for_data_of_unknown_size(cli):
    command = ["compare", "--config=ablation_vit", NORMS, "--dry-run", "--data.name=tiny-imagenet", "--data.classes=10"]
    command += ["--model.depth=1"]
    in_steps = cli(*command)
    assert "of up to 600 updates, " in in_steps and in_steps.splitlines()[1] in cli(*command, "--data.train_size=640")
    assert "of up to 3 epochs, whose FLOPs depend on" in cli(*command, "--train.epochs=3")


def test_the_proxys_share_of_flops_is_the_first_arms(cli):
    command = ["compare", "--config=ablation_vit", "--dry-run"]
    notes = [cli(*command, f"--vary=model.depth={depths}").splitlines()[0] for depths in ("3,2", "3,1", "1,2")]
    assert notes[0] == notes[1] != notes[2]


def test_another_key_is_tuned_for_each_arm(cli, trained):
    cli(*COMMAND, NORMS, "--tune=optim.warmup_steps=2,4")
    arms = normzoo.load_sweep("out").arms
    assert list(zip(arms.best_warmup_steps, arms.best_lr, strict=True)) == [(4, 1e-3), (2, 16e-3)]
    assert arms.difference[1] == pytest.approx(0.103)


def test_a_key_is_tuned_for_the_arms_that_take_it(cli, trained):
    tuned = ["--tune=model.norm_args.alpha_init=0.5,1", "--tune=optim.warmup_steps=2,4"]
    output = cli(*COMMAND, NORMS, *tuned, "--search=near")
    assert list(normzoo.load_sweep("out").arms.best_warmup_steps) == [4, 2]
    alphas = {(c.model.norm, c.flat().get("model.norm_args.alpha_init")) for c in trained}
    assert alphas == {("layernorm", None), ("dyt", 0.5), ("dyt", 1)} and "Left out" not in output
    assert normzoo.load_sweep("out").arms.difference[1] == pytest.approx(0.103)


def test_named_arms_set_keys_together_and_start_their_own_ladders(cli, trained):
    plain, dyt = ["--arm", "Plain"], ["--arm", "DyT, quick", "model.norm=dyt", "optim.warmup_steps=2"]
    command = [*COMMAND, "--optim.warmup_steps=3", "--search=near", *plain]
    cli(*command, *dyt, "optim.lr=16e-3")
    arms = normzoo.load_sweep("out").arms
    assert list(arms.name) == ["Plain", "DyT, quick"] and arms.difference[1] == pytest.approx(0.103 - 0.05)
    assert {(c.model.norm, c.optim.warmup_steps) for c in trained} == {("layernorm", 3), ("dyt", 2)}
    assert sorted(c.optim.lr for c in trained if c.model.norm == "dyt" and not c.seed) == [8e-3, 16e-3, 32e-3]

    assert "the arm DyT, quick: " in cli(*command, *dyt, "optim.clip_grad=3", code=2)
    trained.clear()
    cli(*command, "--arm", "Slow", "optim.warmup_steps=4", "optim.clip_grad=2", "--baseline=Slow")
    assert {config.optim.warmup_steps for config in trained} == {4}
    arms = normzoo.load_sweep("out").arms.set_index("name")
    assert arms.difference.dropna().to_dict() == pytest.approx({"Plain": 0.05, "DyT, quick": 0.103})


def test_named_arms_are_combined_with_the_varied_values(trained):
    arms, warmups = {"LN": {}, "DyT": {"model": {"norm": "dyt"}}}, {"optim.warmup_steps": [3, 4]}
    result = normzoo.compare("quickstart", warmups, COMMAND[3:], arms=arms, search="near", out="out")
    losses = {"LN, warmup_steps=3": 1.03, "LN, warmup_steps=4": 0.98}
    losses |= {"DyT, warmup_steps=3": 1.133, "DyT, warmup_steps=4": 1.133}
    assert result.arms.set_index("name").best_loss.to_dict() == pytest.approx(losses)


def test_its_rounds_run_as_ordinary_sweeps(cli, trained):
    for number in range(1, 5):
        assert f"Round {number} has" in cli(*COMMAND, NORMS, "--budget=8", "--plan-only")
        file = Path(f"out/round-0{number}.yaml")
        assert len(yaml.safe_load(file.read_text())["parameters"]["arm"]["values"]) == (10 if number == 4 else 2)
        cli("sweep", file, "--shard=1/1")
    assert "report.html" in cli(*COMMAND, NORMS, "--budget=8", "--plan-only") and len(trained) == 16
    assert list(normzoo.load_sweep("out").arms.seeds) == [5, 5]


def test_a_round_holds_no_trial_that_has_ended(cli, trained):
    command = [*COMMAND, "--search=near", "--arm", "LN", "--arm", "DyT", "model.norm=dyt"]
    cli(*command)
    assert "Round 1 has 1 trials" in cli(*command, "--arm", "Clipped", "optim.clip_grad=2", "--plan-only")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--vary=model.norm=dyt"], "two arms or more"),
        (["--vary=model.norm=dyt,dyt"], "a value twice"),
        (["--vary=model.norm=layernorm,dty"], "dyt"),
        (["--vary=optim.lr=1,2"], "chooses that itself"),
        (["--vary=optim.eps=auto,1e-8"], "the same config"),
        ([], "--vary KEY=A,B or --arm"),
        (["--arm", "model.norm=dyt", "--arm", "LN"], "a name and then its settings"),
        (["--arm", "a", "--arm", "a", "model.norm=dyt"], "the same name"),
        (["--arm", "a", "--arm", "b", "optim.lr=1e-3"], "the same config"),
        (["--arm", "a", "--arm", "b", "model.norm=layernorm", "optim.lr=1e-3"], "the same config"),
        (["--arm", "a", "--arm", "b", "seed=1"], "chooses that itself"),
        (["--arm", "a", "--arm", "b", "data.holdout=50"], "scored on different images"),
        ([NORMS, "--arm", "a", "model.norm=derf"], "both --vary and --arm a"),
        ([NORMS, "--tune=model.norm_args.g_init=1,2"], "g_init"),
        ([NORMS, "--seeds=100000000"], "the limit is 10,000"),
        ([NORMS, "--across=model.norm=derf"], "both varied and in --across"),
        ([NORMS, "--across=seed=1,2"], "chooses that itself"),
        ([NORMS, "--across=optim.eps=auto,1e-8"], "the same config"),
        ([NORMS, "--across=model.depth=1,2"], "cannot also set it"),
        ([NORMS, "--across=config=quickstart,nowhere"], "nowhere"),
        (["--vary=config=quickstart,dit_digits"], "Use --across"),
        (["--config=dit_digits", "--vary=diffusion.objective=ddpm,flow"], "losses of different things"),
        (["--model.gate=rezero", "--vary=model.init=fixup,xavier,default"], "The baseline, init=fixup, is refused"),
        ([NORMS, "--data.val_split=val", "--test"], "no labelled split"),
        ([NORMS, "--seeds=4"], "at least 5 fresh seeds"),
        ([NORMS, "--budget=7"], "at least 8"),
        ([NORMS, "--margin=-1"], "0 or more"),
        ([NORMS, "--data.val_split=test"], "never tunes on the test set"),
        ([NORMS, "--tune=model.norm=dyt,derf"], "both varied and tuned"),
        (["--vary=data.holdout=50,400"], "scored on different images"),
        (["--vary=data.name=digits,cifar10"], "scored on different images"),
        ([NORMS, "--baseline=derf"], "neither an arm"),
        ([NORMS, "--baseline=derf", "--dry-run"], "neither an arm"),
        ([NORMS, "--name=derf=Derf"], "no arm is called"),
    ],
)
def test_a_bad_question_is_refused_before_any_trial(options, words, cli, trained):
    assert words in cli(*COMMAND, *options, code=2)
    assert not trained and not Path("out").exists()
