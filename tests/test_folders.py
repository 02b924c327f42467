"""Class folders as they really are, Tiny ImageNet's layout, class lists and subsets."""

import io
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_summary, train_arguments, write_class_folders
from PIL import Image
from timm.data import ImageNetInfo

from normzoo.config.schema import DataConfig
from normzoo.data.class_lists import choose_classes, read_class_list
from normzoo.data.dataset import load_data
from normzoo.data.images import decode
from normzoo.errors import UserError


def load(root=".", name="folder", **options):
    return load_data(DataConfig(name=name, root=str(root), download=False, **options))


def encoded(image, kind="png", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


RED = Image.new("RGB", (4, 2), (200, 30, 30))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (4, 2), 90), "jpeg"), (90, 90, 90)),
        (encoded(RED.convert("CMYK"), "jpeg", quality=100), (200, 30, 30)),
        (encoded(RED.convert("RGBA")), (200, 30, 30)),
        (encoded(Image.new("RGBA", (4, 2), (9, 9, 9, 0))), (255, 255, 255)),
        (encoded(RED.quantize()), (200, 30, 30)),
        (encoded(Image.new("I;16", (4, 2), 100 * 257)), (100, 100, 100)),
        (encoded(Image.new("1", (4, 2), 1)), (255, 255, 255)),
        (encoded(RED, "jpeg", quality=100, exif=b"Exif\0\0broken"), (200, 30, 30)),
    ],
    ids=["grey", "cmyk", "rgba", "transparent", "palette", "16-bit", "1-bit", "broken-exif"],
)
def test_image_modes(content, colour):
    image = decode(content)
    assert image.shape == (2, 4, 3)
    assert (image.int() - torch.tensor(colour)).abs().max() <= 2


def test_exif_rotation():
    pixels, exif = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(encoded(Image.fromarray(pixels), exif=exif)), np.rot90(pixels, -1))


@pytest.mark.parametrize("val_name", ["val", "valid", "Validation", "test"])
def test_litter_and_spellings_change_nothing(val_name, tmp_path):
    classes = ("café au lait", "dog", "eel")
    clean = load(write_class_folders(tmp_path / "clean", classes))
    root = write_class_folders(tmp_path / "messy [1]", classes)
    (root / "val" / classes[0]).rename(root / "val" / unicodedata.normalize("NFD", classes[0]))
    (root / "val").rename(root / val_name)
    (root / "train/dog/dog-3.png").rename(root / "train/dog/dog-3.JPEG")
    for litter in (
        ".DS_Store",
        "dog/._dog-1.png",
        ".ipynb_checkpoints/a.png",
        "dog/.ipynb_checkpoints/a.png",
        "dog/x.txt",
    ):
        (root / "train" / litter).parent.mkdir(exist_ok=True)
        (root / "train" / litter).write_bytes(b"litter")
    messy = load(root)
    assert (messy.classes, messy.fingerprint) == (list(classes), clean.fingerprint)


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    shutil.rmtree(write_class_folders(tmp_path) / "val" / "cat")
    assert load().val.labels.tolist() == [1, 1, 1, 2, 2, 2]
    (tmp_path / "val" / "dog").rename(tmp_path / "val" / "wolf")
    with pytest.raises(UserError, match="'wolf'"):
        load()


@pytest.mark.parametrize("cache", [True, False])
def test_an_unreadable_file_is_named_or_skipped_and_counted(cache, tmp_path, cli):
    bad = write_class_folders(tmp_path / "set") / "train/dog/dog-2.png"
    bad.write_bytes(bad.read_bytes()[:200])
    options = [
        "--data.name=folder",
        "--data.root=set",
        "--data.val_size=none",
        "--train.batch_size=8",
        f"--data.cache={cache}",
    ]
    assert str(bad) in cli(*train_arguments("stopped", *options), code=2)
    assert cache or read_summary("stopped")["status"] == "crashed"
    assert "Skipped 1 unreadable" in cli(*train_arguments("run", *options, "--data.on_error=skip"))
    assert str(bad) in Path("run/data.json").read_text()


def test_tiny_imagenets_layout_equals_class_folders(tmp_path):
    wnids = ("n01443537", "n01629819")
    plain = write_class_folders(tmp_path / "plain", wnids)
    tiny = tmp_path / "tiny-imagenet-200"
    lines = []
    for wnid in reversed(wnids):
        shutil.copytree(plain / "train" / wnid, tiny / "train" / wnid / "images")
        shutil.copytree(plain / "val" / wnid, tiny / "val" / "images", dirs_exist_ok=True)
        (tiny / "train" / wnid / f"{wnid}_boxes.txt").write_text("boxes")
        lines += [f"{path.name}\t{wnid}\t0\t0\t63\t63\r\n" for path in (plain / "val" / wnid).iterdir()]
    (tiny / "val" / "val_annotations.txt").write_text("".join(lines))
    expected = load(plain)
    for data in (load(tmp_path, "tiny-imagenet"), load(tiny, "tiny-imagenet"), load(plain, "imagenet")):
        assert data.fingerprint == expected.fingerprint
        assert torch.equal(data.val.images.read(4), expected.val.images.read(4))
    plain.rename(tmp_path / "imagenette2-160")
    assert load(tmp_path, "imagenette-160").fingerprint == expected.fingerprint


def test_class_lists():
    classes = ["n01", "n02", "n03", "tiger", "tiger cat"]
    Path("list.txt").write_bytes(
        "# mine\r\n\r\nn03 tench, Tinca\r\nn01,goldfish # why\r\ntiger cat\r\n".encode("utf-8-sig")
    )
    assert choose_classes(classes, "list.txt", None) == [0, 2, 4]
    assert choose_classes(classes, 2, None) == [0, 1]
    assert len({tuple(choose_classes(classes, 2, seed)) for seed in range(8)}) > 2
    for choice, message in (
        (["tiger shark"], "no class"),
        (["n01", "n01"], "twice"),
        (6, "has 5"),
        ("x.txt", "no file"),
    ):
        with pytest.raises(UserError, match=message):
            choose_classes(classes, choice, None)


def test_imagenet100_names_a_hundred_imagenet_classes():
    assert len(set(read_class_list("imagenet100-cmc")) & set(ImageNetInfo("imagenet-1k").label_names())) == 100


def test_subsets_are_balanced_nested_and_independent_of_other_classes():
    small, large = load(name="digits", train_size=105, val_size=50), load(name="digits", train_size=300)
    assert sorted(np.bincount(small.train.labels)) == [10] * 5 + [11] * 5
    assert np.bincount(small.val.labels).tolist() == [5] * 10
    assert set(small.train.rows) < set(large.train.rows)
    two = load(name="digits", classes=["7", "3"], per_class=30)
    assert two.classes == ["3", "7"] and np.bincount(two.train.labels).tolist() == [30, 30]
    assert set(two.train.rows[two.train.labels == 1]) == set(large.train.rows[large.train.labels == 7])
    assert load(name="digits", train_size=300, subset_seed=1).fingerprint != large.fingerprint
    with pytest.raises(UserError, match="only 1437"):
        load(name="digits", train_size=2000)


def test_holdout_is_disjoint_stratified_and_the_default_without_validation(tmp_path):
    whole, data = load(name="digits"), load(name="digits", holdout=0.2)
    assert sorted([*data.train.rows, *data.val.rows]) == sorted(whole.train.rows)
    assert np.abs(np.bincount(data.val.labels) - 0.2 * np.bincount(whole.train.labels)).max() < 1
    assert load(name="digits", holdout=0.2, train_size=100).val.rows.tolist() == data.val.rows.tolist()
    alone = load(write_class_folders(tmp_path, counts=[("train", 10)]))
    assert (alone.val_name, alone.val.labels.tolist()) == ("holdout", [0, 1, 2])


def test_eval_never_scores_a_holdout_that_the_run_may_have_trained_on(tmp_path, cli):
    root = write_class_folders(tmp_path / "set", counts=[("train", 10)])
    other = write_class_folders(tmp_path / "other", counts=[("fresh", 4)], size=(15, 15)) / "fresh"
    cli(*train_arguments("run", "--data.name=folder", "--data.root=set", "--data.val_size=none"))
    assert json.loads(cli("eval", "run", "--data.train_size=6"))["val_images"] == 3
    assert json.loads(cli("eval", "run", f"--data.val_split={other}"))["val_images"] == 12
    assert "val_split" in cli("eval", "run", "--data.holdout=none", code=2)
    assert "trained on" in cli("eval", "run", f"--data.root={other}", code=2)
    for name in ("cat", "dog", "eel"):
        shutil.copy(other / name / f"{name}-3.png", root / "train" / name / "0.png")
    assert "trained on" in cli("eval", "run", code=2)


def test_layouts_that_would_be_misread(tmp_path, cli):
    with pytest.raises(UserError, match="none is called train"):
        load(write_class_folders(tmp_path / "intel", counts=[("seg_train", 4), ("seg_test", 2)]))
    root = write_class_folders(tmp_path / "set", counts=[("train", 8), ("eval", 2)])
    with pytest.raises(UserError, match=r"'eval' is not understood.*data\.val_split"):
        load(root)
    assert len(load(root, val_split="eval").val) == 6
    with pytest.raises(UserError, match="no labelled split"):
        load(name="digits", val_split="eval")
    write_class_folders(tmp_path / "too-high", counts=[("PetImages", 8)])
    options = ["--data.name=folder", "--data.root=too-high", "--data.val_size=none"]
    assert "only 'PetImages'" in cli(*train_arguments("run", *options), code=2)
