"""Which folders are splits and which are classes."""

import shutil

import pytest
from image_sets import contents, fill, load, outline

from normzoo.errors import UserError

PETS = ["cat", "dog"]


def folders(text):
    """`a,b/c,d e` stands for a/c, a/d, b/c, b/d and e."""
    for word in text.split():
        outer, _, inner = word.partition("/")
        yield from (f"{a}/{b}" for a in outer.split(",") for b in inner.split(","))


@pytest.mark.parametrize(
    ("layout", "options", "expected"),
    [
        ("trainset,testset/cat,dog", {}, (PETS, 10, 10, "testset")),
        ("train2017,val2017,test2017/cat,dog", {}, (PETS, 10, 10, "val2017")),
        ("train2017,val2017,test2017/cat,dog", {"val_split": "test"}, (PETS, 10, 10, "test")),
        ("Training,Testing/cat,dog", {}, (PETS, 10, 10, "Testing")),
        ("train/train/cat,train/dog test/test/cat,test/dog", {}, (PETS, 10, 10, "test")),
        ("images,masks/cat,dog", {"train_split": "images"}, (PETS, 9, 1, "holdout")),
        ("a,b/cat,dog", {"train_split": "a", "val_split": "b"}, (PETS, 10, 10, "b")),
        ("bus,train", {}, (["bus", "train"], 9, 1, "holdout")),
        ("bus,train,truck/images", {"train_split": "."}, (["bus", "train", "truck"], 13, 2, "holdout")),
        ("bus,train,truck train/old", {}, (["bus", "train", "truck"], 18, 2, "holdout")),
        ("invalid,valid", {"train_split": "."}, (["invalid", "valid"], 9, 1, "holdout")),
        ("cat,dog heldout/cat,dog", {"val_split": "heldout"}, (PETS, 10, 10, "heldout")),
        ("cat,dog heldout/cat", {"val_split": "./heldout/"}, (PETS, 10, 5, "heldout")),
        ("cat,dog heldout/cat,dog", {}, (PETS, 9, 1, "holdout")),
        ("cat,dog val/cat,dog", {}, (PETS, 10, 10, "val")),
        ("bus,train heldout/bus,train", {"val_split": "heldout"}, (["bus", "train"], 10, 10, "heldout")),
        ("train/cat,dog val", {"holdout": 2}, (PETS, 8, 2, "holdout")),
        ("train/cat,dog val/cat,dog,eel", {"classes": PETS}, (PETS, 10, 10, "val")),
        ("train,train_small,test/cat,dog", {}, (PETS, 10, 10, "test")),
        ("train,dev,test/cat,dog", {}, (PETS, 10, 10, "dev")),
        ("train,val,train_val/cat,dog", {}, (PETS, 10, 10, "val")),
        ("train/cat,dog test,unlabelled", {}, (PETS, 9, 1, "holdout")),
        ("train,val/cat,dog", {"val_split": "train", "max_overlap": 1}, (PETS, 10, 10, "train")),
        ("train/faces", {}, (["faces"], 4, 1, "holdout")),
        ("images", {}, (["images"], 4, 1, "holdout")),
        ("cat,dog/images", {}, (PETS, 9, 1, "holdout")),
        ("cat/tabby,persian dog/pug,collie", {}, (PETS, 18, 2, "holdout")),
        ("0,1,2/0,1", {"train_split": "."}, (["0", "1", "2"], 27, 3, "holdout")),
        ("a,b,bullet_train,c,test_tube", {}, (["a", "b", "bullet_train", "c", "test_tube"], 23, 2, "holdout")),
    ],
)
def test_layouts_that_are_read(layout, options, expected, tmp_path):
    assert outline(load(fill(tmp_path, *folders(layout)), **options)) == expected


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("images,masks", "images seems to be no class"),
        ("images,masks/cat,dog", "images seems to be no class"),
        ("learn,check/cat,dog", "seem to be splits"),
        ("train2017,val2017", "in no class folder"),
        ("trainA,trainB,testA,testB", "several training sets"),
        ("train_old,train_new,val/cat,dog", "several training sets"),
        ("trainset,val_easy,val_hard/cat,dog", "'val_easy' is not understood.*data.val_split"),
        ("train,test_ood/cat,dog", "'test_ood' is not understood.*data.val_split"),
        ("train_val,test/cat,dog", "data.train_split"),
        ("cat,dog,eel/train,test", "subfolders test, train.*data.labels"),
        ("train.X1/cat train.X3/dog", "lacks part 2"),
        ("train/steam,diesel bus,car,truck", "could be a split, or a class"),
        ("cat,dog,test", "data.train_split"),
        ("train/cat,dog val", "in no class folder"),
    ],
)
def test_layouts_that_are_refused(layout, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(fill(tmp_path, *folders(layout)))


def test_a_training_set_in_parts_equals_the_whole(tmp_path):
    whole, parts = fill(tmp_path / "whole", *folders("train,val/n01,n02,n03,n04")), tmp_path / "parts"
    for part, name in (("X1", "n03"), ("X1", "n01"), ("X2", "n04"), ("X3", "n02")):
        shutil.copytree(whole / "train" / name, parts / f"train.{part}" / name)
    shutil.copytree(whole / "val", parts / "val.X")
    assert contents(load(parts, per_class=3)) == contents(load(whole, per_class=3))
    (parts / "train.X4").mkdir()
    with pytest.raises(UserError, match=r"train\.X4 is a part"):
        load(parts)


@pytest.mark.parametrize(
    ("layout", "link"),
    [
        ("train/cat,dog", "train/eel"),
        ("train/cat,dog", "train/cat/more"),
        ("train,test/cat,dog", "val"),
        ("train/cat,dog", "test"),
        ("train/cat,dog val/cat", "val/dog"),
        ("val/cat,dog", "train"),
        ("cat,dog", "St. Bernard"),
        ("train.X1/cat,dog", "train.X2"),
    ],
)
def test_a_dangling_link_is_named(layout, link, tmp_path):
    (fill(tmp_path, *folders(layout)) / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=f"{link} is a link to .*unmounted"):
        load(tmp_path)


def test_folders_that_the_config_does_not_use_may_be_empty_or_gone(tmp_path):
    fill(tmp_path, *folders("train/cat,dog"))
    for folder in ("train/ant", "val", "code/a", "logs/a", "runs/a", "weights/a"):
        (tmp_path / folder).mkdir(parents=True)
    for link in ("test", "backup", "train/cat/README.txt"):
        (tmp_path / link).symlink_to(tmp_path / "unmounted")
    assert outline(load(classes=PETS, holdout=2)) == (PETS, 8, 2, "holdout")
    with pytest.raises(UserError, match="ant holds no images"):
        load(holdout=2)
    with pytest.raises(UserError, match="val holds no images"):
        load(classes=PETS)


@pytest.mark.parametrize("key", ["train_split", "labels", "label_column"])
def test_folder_keys_are_refused_for_other_data(key):
    with pytest.raises(UserError, match=f"data.{key} has no effect"):
        load(name="digits", **{key: "x"})
