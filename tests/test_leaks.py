"""No score is of images that the model trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import train_arguments
from image_sets import fill, load
from PIL import Image

from normzoo.data import fingerprints
from normzoo.data.images import FileImages
from normzoo.errors import UserError

SPLITS = [f"{split}/{name}" for split in ("train", "val") for name in "ab"]


@pytest.mark.parametrize(("cache", "suffix"), [(False, "png"), (True, "png"), (True, "bmp")])
def test_many_copies_of_training_images_stop_the_run_and_a_few_do_not(cache, suffix):
    fill(Path(), *SPLITS, count=10)
    for n in range(5):
        Image.open(f"train/a/{n}.png").save(f"val/b/copy{n}.{suffix}")
        if n == 0:
            assert len(load(cache=cache).val) == 21
    with pytest.raises(UserError, match=r"20% of the validation images are also training.*data\.max_overlap"):
        load(cache=cache)
    assert len(load(cache=cache, max_overlap=0.2).val) == 25


def test_a_large_set_is_checked_on_the_files_that_its_fingerprint_reads(monkeypatch):
    fill(Path(), *SPLITS, count=50)
    read, read_bytes = [], FileImages.read_bytes
    monkeypatch.setattr(fingerprints, "HASHED_BYTES", 35 * Path("val/a/0.png").stat().st_size)
    monkeypatch.setattr("normzoo.data.dataset._DEPTH_SAMPLES", 1)
    monkeypatch.setattr(FileImages, "read_bytes", lambda self, row: read.append(row) or read_bytes(self, row))
    load(cache=False)
    assert len(read) == 2 * (34 + 1)
    for name in "ab":
        for n, source in enumerate(np.random.default_rng(0).permutation(50)):
            shutil.copy(f"train/{name}/{source}.png", f"val/{name}/{n}.png")
    with pytest.raises(UserError, match="also training images"):
        load(cache=False)


def test_the_images_that_a_pretrained_run_trained_on(cli):
    cli(*train_arguments("first"))
    held_out = "--data.holdout=0.1"
    for source in ("first", "first/checkpoints/step-00000006.pt"):
        error = cli(*train_arguments("no", f"--model.pretrained={source}", held_out), code=2)
        assert "100% of the validation images" in error and "first trained on" in error and not Path("no").exists()

    # It is not forgotten along a chain of runs.
    cli(*train_arguments("second", "--model.pretrained=first", "--data.train_size=20"))
    assert "second trained on" in cli(*train_arguments("no", "--model.pretrained=second", held_out), code=2)
    assert "second trained on" in cli("eval", "second", "--data.val_split=train", "--data.max_overlap=0.5", code=2)

    Path("first/trained_on.npz").unlink()  # its config then tells
    assert "first trained on" in cli(*train_arguments("no", "--model.pretrained=first", held_out), code=2)


def test_eval_refuses_other_data_that_holds_the_runs_training_images(cli):
    fill(Path("set"), *SPLITS, count=8)
    cli(*train_arguments("run", "--data.name=folder", "--data.root=set", "--data.val_size=none", "--model.img_size=8"))
    Path("other").mkdir()
    for old, new in (("train", "val"), ("val", "train")):
        Path("set", old).rename(Path("other", new))
    assert "run trained on" in cli("eval", "run", "--data.root=other", code=2)
    Path("run/trained_on.npz").unlink()
    assert "may have trained on" in cli("eval", "run", "--data.root=other", code=2)


def test_a_comparison_is_refused_before_its_first_trial(cli):
    cli(*train_arguments("first"))
    question = ["--config=quickstart", "--model.pretrained=first", "--vary", "optim.weight_decay=0,0.1", "--out=out"]
    assert "first trained on" in cli("compare", *question, code=2)
    assert not Path("out/trials").exists()
