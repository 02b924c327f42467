import io
import json
import tarfile

import numpy as np
import pytest
from image_sets import contents, fill, load, outline

from normzoo.errors import UserError

CLASSES = [f"class {letter}" for letter in "abcdefghijkl"]  # twelve, so that label 10 must follow label 9


def write_shard(path, files, label=lambda name: ("cls", str(CLASSES.index(name)))):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for file in files:
            key, (kind, text) = f"{file.parent.name}/{file.stem}", label(file.parent.name)
            for name, content in ((f"{key}.{kind}", text.encode()), (f"{key}.png", file.read_bytes())):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


@pytest.fixture
def files(tmp_path):
    root = fill(tmp_path / "plain", *(f"{split}/{name}" for split in ("train", "val") for name in CLASSES), count=3)
    rng = np.random.default_rng(0)
    return {split: list(rng.permutation(sorted((root / split).glob("*/*")))) for split in ("train", "val")}


@pytest.mark.parametrize(
    "label",
    [
        lambda name: ("cls", f"{CLASSES.index(name)}\n"),
        lambda name: ("cls", name),
        lambda name: ("json", json.dumps({"label": CLASSES.index(name), "width": 8})),
    ],
)
def test_shards_equal_the_same_images_in_folders(label, files, tmp_path):
    write_shard(tmp_path / "wds/pets-train-0000.tar", files["train"][:20], label)
    write_shard(tmp_path / "wds/pets-train-0001.tar", files["train"][20:], label)
    write_shard(tmp_path / "wds/validation/0.tar", files["val"], label)
    assert contents(load("wds", "webdataset", cache=False))[1] == contents(load("plain"))[1]
    (tmp_path / "wds/classnames.txt").write_text("\n".join(CLASSES))
    shards, folders = load("wds", "webdataset", per_class=2), load("plain", per_class=2)
    assert contents(shards) == contents(folders) and shards.fingerprint == folders.fingerprint


@pytest.mark.parametrize("size", [0, 2048, 2048 + 100, 2048 + 1600])
def test_a_cut_shard_is_refused(size, files, tmp_path):
    write_shard(tmp_path / "wds/train.tar", files["train"])
    with (tmp_path / "wds/train.tar").open("r+b") as file:
        file.truncate(size)
    with pytest.raises(UserError, match=r"Cannot read .*train\.tar"):
        load("wds", "webdataset")


def test_splits_by_name_link_and_label(files, tmp_path):
    write_shard(tmp_path / "loose/training.tar", files["train"])
    write_shard(tmp_path / "loose/testing.tar", files["val"])
    assert outline(load("loose", "webdataset"))[1:] == (36, 36, "testing")

    write_shard(tmp_path / "wds/train/0.tar", files["train"])
    write_shard(tmp_path / "wds/test/0.tar", files["val"], lambda name: ("txt", "no label"))
    assert load("wds", "webdataset").val_name == "holdout"
    (tmp_path / "wds/val").symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match="val is a link"):
        load("wds", "webdataset")
    assert load("wds", "webdataset", holdout=3).val_name == "holdout"
    write_shard(tmp_path / "disk/0.tar", files["val"])
    assert load("wds", "webdataset").val_name == "val"
    (tmp_path / "wds/train/0.tar").rename(tmp_path / "wds/train/0.tar.gz")
    with pytest.raises(UserError, match="compressed"):
        load("wds", "webdataset")
