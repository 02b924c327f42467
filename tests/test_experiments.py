"""What counts as the same experiment: imported code, images, classes, and spellings of one trial."""

import csv
import json
import subprocess
from pathlib import Path

import pytest
from helpers import read_metrics, read_summary, train_arguments, write_sweep
from PIL import Image
from test_resume import terminated_at

pytestmark = pytest.mark.usefixtures("own_registries")
MINE = ["--imports=[mine.py]", "--model.placement=mine"]


def write_code(skip=1, comment=""):
    """The number stands in a module that the imported file imports, and only once it is called."""
    Path("mine.py").write_text(
        f"import normzoo{comment}\n"
        "@normzoo.register_placement('mine')\n"
        "def mine(site):\n"
        "    from my_parts import numbers\n"
        "    return normzoo.Slots(before=True, skip=numbers.SKIP)\n"
    )
    Path("my_parts").mkdir(exist_ok=True)
    Path("my_parts/numbers.py").write_text(f"SKIP = {skip}\n")


def arms(folder):
    with Path(folder, "report-arms.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.cpu
def test_a_run_keeps_its_code_and_its_commit(cli, monkeypatch, tmp_path):
    write_code()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "mine.py"], ["commit", "-qm", "Add a placement"]):
        subprocess.run([*git, *arguments], check=True)
    cli(*train_arguments("run", *MINE))
    record, loss = json.loads(Path("run/data.json").read_text()), read_summary("run")["val/loss"]
    assert record["git_commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert Path("run/code/my_parts/numbers.py").read_text() == "SKIP = 1\n" and record["git_dirty"] is False

    write_code(skip=9)
    assert json.loads(cli("eval", "run"))["val/loss"] == loss
    assert "numbers.py has changed" in cli(*train_arguments("tuned", *MINE, "--model.pretrained=run"), code=2)
    cli(*train_arguments("tuned", *MINE, "--model.pretrained=run", "--imports=[run/code/mine.py]"))
    assert read_summary("tuned")["val/loss_init"] == pytest.approx(loss)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert json.loads(cli("eval", tmp_path / "run"))["val/loss"] == loss
    cli("train", f"--config={tmp_path}/run/config.yaml", "--out=again")
    assert read_metrics("again") == read_metrics(tmp_path / "run")


def test_changed_code_does_not_resume_but_a_changed_comment_does(cli):
    write_code()
    with terminated_at(3):
        cli(*train_arguments("run", *MINE), code=130)
    write_code(skip=2)
    assert "imported code differs" in cli(*train_arguments("run", *MINE, "--resume"), code=2)
    write_code(comment="  # for the placement\r\n")
    assert "after step 3" in cli(*train_arguments("run", *MINE, "--resume"))


def test_a_sweep_refuses_changed_code(cli):
    write_code()
    sweep = write_sweep("seed: {values: [0]}", fixed=[*MINE, "--log.wandb=off"])
    cli("sweep", sweep, "--out=out")
    write_code(skip=2)
    for seeds in ("[0]", "[0, 1]", "[1, 2]"):
        sweep = write_sweep(f"seed: {{values: {seeds}}}", fixed=[*MINE, "--log.wandb=off"])
        assert "imported code differs" in cli("sweep", sweep, "--out=out", "--dry-run", code=2)


def test_runs_of_different_code_are_not_averaged(cli):
    for seed in (0, 1):
        write_code(skip=1 + seed)
        cli(*train_arguments(f"runs/{seed}", *MINE, f"--seed={seed}"))
    cli("report", "runs")
    assert [(arm["arm"][:5], arm["seeds"]) for arm in arms("runs")] == [("code=", "1")] * 2


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("random.py", "", "name of the library"),
        ("broken.py", "def (", "not valid Python"),
        ("raising.py", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_code_that_cannot_be_imported(name, text, words, cli):
    Path(name).write_text(text)
    assert words in cli(*train_arguments("run", f"--imports=[{name}]"), code=2)
    assert "no module or file 'absent'" in cli(*train_arguments("run", "--imports=[absent.py]"), code=2)


def write_bitmaps(root, shade, classes=2):
    for label in range(classes):
        Path(root, str(label)).mkdir(parents=True)
        for index in range(10):
            Image.new("L", (8, 8), shade + 10 * label + index).save(f"{root}/{label}/{index}.bmp")
    return ["--data.name=folder", f"--data.root={root}", "--data.val_size=none", "--model.img_size=8"]


def test_files_of_one_size_with_other_pixels_are_another_arm(cli):
    for seed in (0, 1):
        cli(*train_arguments(f"runs/{seed}", *write_bitmaps(f"set{seed}", 100 * seed), f"--seed={seed}"))
    assert "not all train and validate on the same images" in cli("report", "runs")
    assert len(arms("runs")) == 2
    assert "images differ" in cli(*train_arguments("runs/0", *write_bitmaps("set2", 50), "--resume"), code=2)


def test_only_losses_on_the_same_validation_images_are_compared(cli):
    cli(*train_arguments("runs/a", *write_bitmaps("two", 0)))
    cli(*train_arguments("runs/b", *write_bitmaps("same", 0), "--data.train_size=16"))
    cli(*train_arguments("runs/c", *write_bitmaps("darker", 100)))
    cli(*train_arguments("runs/d", *write_bitmaps("three", 0, classes=3)))
    assert "Not compared with the baseline" in cli("report", "runs")
    assert [bool(arm["difference"]) for arm in arms("runs")] == [False, True, False, False]


@pytest.mark.parametrize(
    "parameter",
    [
        "model.gate_init: {values: [auto, 0.1]}",
        "model.qk_norm: {values: [true, layernorm]}",
        "model.norm_eps: {values: [auto, 1e-6]}",
        "optim.betas: {values: [auto, [0.9, 0.999]]}",
        "optim.clip_grad: {values: [0, off]}",
        "arm: {values: [{optim.warmup_steps: 3}, {optim.warmup_fraction: 0.5}]}",
        "arm: {values: [{}, {model.num_heads: 4, model.drop_path_rate: 0}]}",
    ],
)
def test_two_spellings_are_one_trial(parameter, cli):
    assert "1 trials, 1 to run" in cli("sweep", write_sweep(parameter, fixed=["--model.gate=layerscale"]), "--dry-run")


@pytest.mark.parametrize(
    ("parameter", "fixed"),
    [
        ("model.norm_groups: {values: [2, 16]}", ["--model.name=cait_micro_patch4_32_nz", "--model.embed_dim=32"]),
        ("model.norm_groups: {values: [2, 3]}", []),
        ("model.num_heads: {values: [2, 3]}", []),
        ("arm: {values: [{}, {model.img_size: 10}]}", []),
        ("optim.name: {values: [adamw, sgd]}", ["--optim.betas=[0.9,0.95]"]),
    ],
)
def test_values_that_do_not_go_together_are_left_out(parameter, fixed, cli):
    sweep = write_sweep(parameter, fixed=[*fixed, "--model.norm=groupnorm", "--model.placement=post"])
    output = cli("sweep", sweep, "--dry-run")
    assert "Left out, because" in output and "1 trials, 1 to run" in output
