"""What marks a split or a label is read, or stops the run and names the key that settles it."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_sets import contents, fill, load, outline
from PIL import Image

from normzoo.errors import UserError

AB = ["a", "b"]


def table(column="split", unmarked="train", marked="val", extra=""):
    """Seven rows for training, and three that are marked."""
    rows = "".join(f"{n}.png,{AB[n % 2]},{marked if n >= 7 else unmarked}\n" for n in range(10))
    (fill(Path(), "images", count=11) / "labels.csv").write_text(f"file,label,{column}\n{rows}{extra}")


@pytest.mark.parametrize(("unmarked", "marked"), [("0.0", "1.0"), ("N", "Y"), ("", "1.0"), ("FALSE", "True")])
def test_spellings_of_a_mark(unmarked, marked):
    table("is_valid", unmarked, marked)
    assert outline(load()) == (AB, 7, 3, "val")


@pytest.mark.parametrize(
    ("column", "unmarked", "marked", "name"),
    [("is_test", 0, 1, "test"), ("phase", "train", "dev", "dev"), ("is_training_image", 1, 0, "test")],
)
def test_a_column_that_may_mark_splits(column, unmarked, marked, name):
    table(column, unmarked, marked)
    with pytest.raises(UserError, match=f"data.split_column={column}"):
        load()
    assert outline(load(split_column=column)) == (AB, 7, 3, name)
    assert outline(load(split_column="false")) == (AB, 9, 1, "holdout")


@pytest.mark.parametrize(
    ("column", "unmarked", "marked", "odd"),
    [("split", "train", "val", "trian"), ("split", "train", "val", ""), ("is_valid", "0", "1", "2")],
)
def test_an_unknown_split_value(column, unmarked, marked, odd):
    table(column, unmarked, marked, f"10.png,a,{odd}\n")
    for options in ({}, {"holdout": 2}):
        with pytest.raises(UserError, match=f"'{odd}' is not understood.*data.val_split"):
            load(**options)
    assert outline(load(val_split="val")) == (AB, 7, 3, "val")


def test_splits_that_are_numbered():
    table("partition", 0, 1)
    with pytest.raises(UserError, match=r"data\.train_split"):
        load()
    assert outline(load(train_split="0", val_split="1")) == (AB, 7, 3, "1")


@pytest.mark.parametrize("label", ["n/a", "None", "?", "<NA>"])
def test_a_label_that_stands_for_none(label):
    table(extra=f"10.png,{label},train\n")
    with pytest.raises(UserError, match=r"10\.png has the label.*data\.classes"):
        load()
    assert outline(load(classes=AB)) == (AB, 7, 3, "val")
    assert len(load(classes=[*AB, label]).train) == 8


@pytest.mark.parametrize(
    ("name", "text"), [("test.txt", "7\n8"), ("test.csv", "id\n7"), ("a.json", '{"7.png": "val"}')]
)
def test_a_file_that_may_divide_a_table(name, text):
    table("size", 8, 8)
    Path(name).write_text(text)
    with pytest.raises(UserError, match=f"{name} may divide.*data.split_column=false"):
        load()
    assert len(load(split_column=False).train) == 9


@pytest.mark.parametrize("text", ["", "id,label\n0.0,a\n1.0,b\n"])
def test_a_table_that_names_no_image(text):
    (fill(Path(), "images") / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=r"names none of the images.*data\.labels=false"):
        load()


def test_a_tables_paths_give_the_splits():
    fill(Path("set"), "x/train/a", "x/train/b", "x/test/a", "x/test/b")
    rows = [f"{path.as_posix()},{path.parent.name}\n" for path in Path("set").rglob("*.png")]
    Path("set/all.csv").write_text("".join(["path,label\n", *rows]))
    assert contents(load("set", labels="all.csv")) == contents(load("set/x"))


@pytest.mark.parametrize(("root", "options"), [(".", {}), (".", {"train_split": "images"}), ("images", {})])
def test_lists_of_the_official_splits(root, options):
    (fill(Path(), "images/a", "images/b") / "meta").mkdir()
    for name, numbers in (("train", range(3)), ("test", range(3, 5))):
        Path(f"meta/{name}.txt").write_text("".join(f"{label}/{n}\n" for label in AB for n in numbers))
    with pytest.raises(UserError, match=r"test\.txt may give.*data\.labels"):
        load(root, **options)
    data = load(root, labels=str(Path("meta/train.txt").absolute()), cache=False, **options)
    assert outline(data) == (AB, 6, 4, "test")
    assert {Path(data.val.images.where(row)).stem for row in data.val.rows} == {"3", "4"}


@pytest.mark.parametrize("splits", [["."], ["train", "val"]])
def test_numbered_folders_beside_a_file_of_labels(splits):
    fill(Path(), *(f"{split}/{bucket}" for split in splits for bucket in ("00000", "00001")))
    Path(splits[0], "dataset.json").write_text(json.dumps({"labels": [["00000/0.png", 3], ["00001/0.png", 4]]}))
    with pytest.raises(UserError, match=r"dataset\.json may give.*data\.labels=false"):
        load()
    assert load(labels=False).classes == ["00000", "00001"]


def test_a_file_of_splits_beside_the_only_folder_and_a_column_of_short_marks():
    fill(Path(), "set/Categories/a", "set/Categories/b")
    Path("set/split_ours.json").write_text("{}")
    with pytest.raises(UserError, match=r"split_ours\.json may give"):
        load("set/Categories")
    shutil.rmtree("set")
    table("group", "tr", "te")
    with pytest.raises(UserError, match="column group may mark"):
        load()


def test_class_lists_and_credits_beside_class_folders_are_harmless():
    fill(Path(), *AB)
    for name, text in (("labels.json", '{"0": "a", "1": "b"}'), ("LICENSE.txt", "a/0.png by Ann"), ("train.py", "")):
        Path(name).write_text(text)
    Path("run").mkdir()
    Path("run/config.yaml").touch()
    Path("run/data.json").write_text('{"skipped": ["a/0.png"]}')
    assert load(classes=AB).classes == AB


def png(seed, dtype=np.uint8, top=256):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, top, (8, 8), dtype=dtype)).save(stream, "png")
    return stream.getvalue()


def shards(kind, sizes, **columns):
    """Writes a file for each name, with that many images."""
    for seed, (name, size) in enumerate(sizes.items()):
        images, labels = [png((seed, n)) for n in range(size)], [n % 2 for n in range(size)]
        if kind == "parquet":
            pq.write_table(pa.table({"image": images, "label": labels, **columns}), f"{name}.parquet")
            continue
        with tarfile.open(f"{name}.tar", "w") as tar:
            for n in range(size):
                fields = {"label": labels[n]} | {key: cells[n] for key, cells in columns.items()}
                for suffix, content in (("png", images[n]), ("json", json.dumps(fields).encode())):
                    member = tarfile.TarInfo(f"{n}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("kind", ["parquet", "webdataset"])
class TestShards:
    def test_the_whole_name_is_the_splits(self, kind):
        shards(kind, {f"{name}-00000-of-00001": n for name, n in (("train", 8), ("val", 2), ("train_val", 10))})
        assert outline(load(".", kind))[1:] == (8, 2, "val")
        assert len(load(".", kind, train_split="train_val", holdout=2).train) == 8

    def test_dev_validates(self, kind):
        shards(kind, {"train": 8, "dev": 2, "test": 4})
        assert outline(load(".", kind))[1:] == (8, 2, "dev")

    @pytest.mark.parametrize(
        ("names", "key"), [(["train", "holdout", "test"], "val_split"), (["fit-0", "check-0"], "train_split")]
    )
    def test_an_unknown_name(self, kind, names, key):
        shards(kind, dict.fromkeys(names, 4))
        with pytest.raises(UserError, match=f"data.{key}"):
            load(".", kind)

    @pytest.mark.parametrize(
        "names", [["train-000", "train-002"], ["train-0-of-3", "train-1-of-3"], ["part-03", "part-04"]]
    )
    def test_a_gap_in_the_numbers(self, kind, names):
        shards(kind, dict.fromkeys(names, 5))
        with pytest.raises(UserError, match=r"lack number [12].*data\.on_error=skip"):
            load(".", kind)
        assert load(".", kind, on_error="skip").skipped

    def test_a_column_divides_one_file(self, kind):
        shards(kind, {"all": 10}, phase=["train"] * 7 + ["test"] * 3)
        with pytest.raises(UserError, match=r"data\.split_column=phase"):
            load(".", kind)
        assert outline(load(".", kind, split_column="phase"))[1:] == (7, 3, "test")


def test_an_image_that_parquet_names_by_path_is_read_anew():
    fill(Path(), "images")
    cells = [{"bytes": None, "path": f"images/{n}.png"} for n in range(5)]
    pq.write_table(pa.table({"image": cells, "label": [0] * 5}), "train.parquet")
    before = load(".", "parquet")
    for n in range(5):
        Image.new("RGB", (8, 8), (n, 1, 2)).save(f"images/{n}.png")
    after = load(".", "parquet")
    assert after.train.images.read(0)[0, 0, 1:].tolist() == [1, 2] and after.fingerprint != before.fingerprint


def test_a_built_in_data_set_validates_on_the_folder_that_is_named(tmp_path):
    with pytest.raises(UserError, match="is no folder"):
        load(name="digits", val_split=str(tmp_path / "other/test"))
    fill(tmp_path, "other/test/3", "other/test/7")
    assert load(name="digits", val_split=str(tmp_path / "other/test")).val.labels.tolist() == [3] * 5 + [7] * 5


@pytest.mark.parametrize("cache", [True, False])
def test_twelve_bits_in_sixteen(cache):
    Path("a").mkdir()
    for n in range(5):
        Path(f"a/{n}.png").write_bytes(png(n, np.uint16, 4096))
    with pytest.raises(UserError, match=r"data\.bit_depth.*as 12"):
        load(cache=cache)
    assert 240 < load(cache=cache, bit_depth=12).train.images.read(0).max() <= 255
    with pytest.raises(UserError, match="allows 0 to 1023"):
        load(bit_depth=10)
    with pytest.raises(UserError, match="no effect"):
        load(fill(Path("plain"), "a"), bit_depth=12)
