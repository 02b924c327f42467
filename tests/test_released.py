"""What release 0.1.0 (commit 4e3832d, format 1) wrote still opens, scores, reports and resumes.

`released/format-1/` is that release's own output, from the `base.yaml`, `sweep.yaml` and `mine.py` beside it. Never
write it anew. `whole/` has the metrics and weights of `interrupted/`, had that been left alone.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_metrics, read_summary, train_arguments, weights
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def released(isolated, own_registries):
    shutil.copytree(ROOT / "tests/released/format-1", ".", dirs_exist_ok=True)


def table(name):
    with Path(f"sweep/report-{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_completed_run(cli):
    loss = pytest.approx(read_summary("completed")["val/loss"], rel=1e-5)
    for options in ([], ["--step=6"]):
        scores = json.loads(cli("eval", "completed", *options))
        assert (scores["val/loss"], scores["same_data_as_run"]) == (loss, True)
    assert "already ended" in cli("train", "--config=base.yaml", "--train.ema=0.9", "--out=completed", "--resume")
    assert "Wrote" in cli("report", "completed", "interrupted")
    cli(*train_arguments("tuned", "--model.pretrained=completed", "--model.depth=1"))
    assert read_summary("tuned")["val/loss_init"] == loss


def test_an_interrupted_run_on_image_files_with_a_users_norm(cli):
    pixels = np.random.RandomState(0)
    for name in ("cat", "dog"):
        Path("images", name).mkdir(parents=True)
        for index in range(10):
            Image.fromarray(pixels.randint(0, 256, (8, 8, 3), dtype=np.uint8)).save(f"images/{name}/{index}.bmp")
    cli("train", "--config=interrupted/config.yaml", "--out=interrupted", "--resume", "--data.root=images")
    for line, expected in zip(read_metrics("interrupted"), read_metrics("whole"), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert_close(weights("interrupted"), load_file("whole/model.safetensors"), rtol=1e-4, atol=1e-5)
    assert json.loads(cli("eval", "interrupted"))["same_data_as_run"]


def test_a_sweep_is_reported_and_widened(cli):
    before = table("trials")
    cli("report", "sweep")
    for row, old in zip(table("trials"), before, strict=True):
        assert row["folder"] == old["folder"] and (row["loss"] == old["loss"] or row["status"] == "diverged")
    assert "4 trials, 0 to run" in cli("sweep", "sweep.yaml", "--out=sweep")

    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("[0]", "[0, 1]"))
    output = cli("sweep", "sweep.yaml", "--out=sweep", "--workers=1")
    assert "8 trials, 4 to run" in output and "run these again" in output
    seeds = {arm["arm"]: arm["seeds"] for arm in table("arms")}
    assert seeds == {"init=xavier": "2", "init=fixup": "1", "init=fixup fixup_of=0.1.0": "1"}


class TestWithPresets:
    """`released/format-1-presets/` is commit 8f2a992's output. Its presets removed `base.yaml`'s embedding norm."""

    @pytest.fixture(autouse=True)
    def released(self, isolated):
        shutil.copytree(ROOT / "tests/released/format-1-presets", ".", dirs_exist_ok=True)

    def test_a_run_keeps_its_design(self, cli):
        as_typed = ["--config=base.yaml", "--preset=sigma-reparam", "--augment.erasing=0.5"]
        assert "model.norm: 'layernorm' then" in cli("train", *as_typed, "--out=interrupted", "--resume", code=2)
        cli("train", "--config=interrupted/config.yaml", "--out=interrupted", "--resume")
        assert_close(weights("interrupted"), load_file("whole/model.safetensors"), rtol=1e-4, atol=1e-5)
        loss = json.loads(cli("eval", "interrupted"))["val/loss"]
        assert loss == pytest.approx(read_metrics("whole")[-1]["val/loss"], rel=1e-5)
        assert "Wrote" in cli("report", "interrupted")

    @pytest.mark.parametrize(
        ("folder", "command"),
        [
            ("sweep", "sweep sweep.yaml"),
            ("comparison", "compare --config=base.yaml --vary=preset=pre-ln,post-ln --budget=8"),
        ],
    )
    def test_a_study_is_reported_and_carried_on_with_its_own_design(self, folder, command, cli):
        def losses():
            return pd.read_csv(f"{folder}/report-arms.csv").set_index("arm").best_loss.to_dict()

        before, words = losses(), [*command.split(), f"--out={folder}", "--workers=1"]
        Path(folder, "report-arms.csv").unlink()
        cli("report", folder)
        assert losses() == before
        trials = sorted(Path(folder, "trials").iterdir())
        (trials[-1] / "summary.json").unlink()
        assert "model.embed_norm: None then" in cli(*words, code=2)
        cli(*words, "--model.embed_norm=unset")
        assert losses() == pytest.approx(before, rel=1e-5) and sorted(Path(folder, "trials").iterdir()) == trials
        loss = json.loads(cli("eval", trials[-1]))["val/loss"]
        assert loss == pytest.approx(read_summary(trials[-1])["val/loss"], rel=1e-5)
