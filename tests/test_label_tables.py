"""Flat folders with a CSV file of labels must equal the same images in class folders."""

import shutil

import pytest
from image_sets import contents, fill, load, outline

from normzoo.errors import UserError

CLASSES = ("café", "dog")


@pytest.fixture
def plain(tmp_path):
    return fill(tmp_path / "plain", *(f"{split}/{name}" for split in ("train", "val") for name in CLASSES))


def flatten(split, folder):
    """Copies a split's images into one folder. Returns their names without extension and classes, out of order."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, file in enumerate(sorted(split.glob("*/*"))):
        rows.append((f"{split.name[0]}{number}", file.parent.name))
        shutil.copy(file, folder / f"{rows[-1][0]}.png")
    return rows[::-1]


def write(path, header, line, rows, encoding="utf-8"):
    path.write_text(header + "".join(line.format(*row, n=n) + "\n" for n, row in enumerate(rows)), encoding)


@pytest.mark.parametrize(
    ("header", "line", "encoding"),
    [
        ("filename,label\n", "{}.png,{}", "utf-8"),
        ("id,breed\n", "{},{}", "utf-8-sig"),
        ("", "{}.png\t{}", "utf-16"),
        ("My pets\r\n\r\nClass;File name;;\r\n", '"{1}"; {0}.png ;;\r', "cp1252"),
        (",path,width,label\n", "{n},C:\\pets\\{0}.png,8,{1}", "utf-8"),
    ],
)
@pytest.mark.parametrize("folder", [".", "images", "photos", "train"])
def test_one_folder_and_one_table(folder, header, line, encoding, plain, tmp_path):
    write(tmp_path / "table.csv", header, line, flatten(plain / "train", tmp_path / "flat" / folder), encoding)
    (tmp_path / "table.csv").rename(tmp_path / "flat/table.csv")
    assert contents(load("flat")) == contents(load(plain / "train"))


@pytest.mark.parametrize("folders", [("train", "val"), ("train_images", "val_images"), ("images", "images")])
@pytest.mark.parametrize("tables", ["two", "split column"])
def test_splits_by_table_or_column(folders, tables, plain, tmp_path):
    root = tmp_path / "flat"
    train, val = flatten(plain / "train", root / folders[0]), flatten(plain / "val", root / folders[1])
    if tables == "two":
        write(root / "train.csv", "image,label\n", "{}.png,{}", train)
        write(root / "valid.csv", "image,label\n", "{}.png,{}", val)
    else:
        rows = [(*row, "train") for row in train] + [(*row, "validation") for row in val]
        write(root / "labels.csv", "image,label,split\n", "{}.png,{},{}", rows)
    assert contents(load(root)) == contents(load(plain))
    assert outline(load(root, holdout=2))[1:] == (8, 2, "holdout")


def test_one_table_for_two_folders(plain, tmp_path):
    rows = flatten(plain / "train", tmp_path / "flat/train") + flatten(plain / "val", tmp_path / "flat/val")
    write(tmp_path / "flat/labels.csv", "id,label\n", "{},{}", rows)
    assert contents(load("flat")) == contents(load(plain))


def test_unlabelled_test_images_get_neither_training_labels_nor_a_sample_submissions(tmp_path):
    fill(tmp_path, "train", "test", count=12)
    write(tmp_path / "labels.csv", "id,label\n", "{},{}", [(n, 11 - n) for n in range(12)])
    write(tmp_path / "sample_submission.csv", "id,label\n", "{},0", [(n,) for n in range(12)])
    write(tmp_path / "test.csv", "id\n", "{}", [(n,) for n in range(12)])
    with pytest.raises(UserError, match="too few"):  # twelve classes of one image, so it tried a holdout
        load()
    data = load(val_split="train", max_overlap=1)
    assert data.classes == [str(number) for number in range(12)]
    train = load(val_split="train", max_overlap=1, cache=False).train
    assert train.images.where(train.rows[0]).endswith("11.png")


@pytest.mark.parametrize(
    ("header", "extra", "message"),
    [
        ("file,label", "9.png,cat", "line 7: '9.png' is no image"),
        ("file,label", "0.png,dog", "line 7: '0.png' has another label"),
        ("file,label", "5.png,", "line 7: '5.png' has no label"),
        ("file,label", "5.png,Cat", "both 'Cat' and 'cat'"),
        ("file,label", "5.png,cat.", "both 'cat' and 'cat.'"),
        ("file,label", "5.png,ｃａｔ", "both 'cat' and 'ｃａｔ'"),
        ("file,label", "5.png,cat,dog", "line 7: it has more than 2 cells"),
        ("file,kind,age", "5.png,cat,3", "data.label_column"),
    ],
)
def test_faults_are_named(header, extra, message, tmp_path):
    write(
        fill(tmp_path, ".", count=6) / "t.csv", header + "\n", "{}", [(f"{n}.png,cat",) for n in range(5)] + [(extra,)]
    )
    with pytest.raises(UserError, match=message):
        load()


def test_choosing_the_table_and_column_and_skipping_missing_images(tmp_path):
    rows = [(n, "ab"[n % 2], "xyz"[n % 3]) for n in range(10)]
    fill(tmp_path, "images", count=9)
    for name in ("one.csv", "two.csv"):
        write(tmp_path / name, "file,label,kind\n", "{}.png,{},{}", rows)
    with pytest.raises(UserError, match="Several tables"):
        load()
    data = load(tmp_path, labels="two.csv", label_column="kind", on_error="skip", holdout=3)
    assert data.classes == ["x", "y", "z"] and data.skipped == [str(tmp_path / "images/9.png")]
    with pytest.raises(UserError, match="Cannot read"):
        load(labels="three.csv")
    with pytest.raises(UserError, match="label_column has no effect"):
        load(fill(tmp_path / "pets", "cat", "dog"), label_column="kind")


def test_a_table_beside_several_flat_folders(tmp_path):
    rows = [(n, "ab"[n % 2]) for n in range(5)]
    write(fill(tmp_path / "a", "train", "extra") / "train.csv", "file,label,dataset\n", "{}.png,{},clinic", rows)
    assert outline(load("a")) == (["a", "b"], 4, 1, "holdout")
    rows = [(part, *row) for part in (1, 2) for row in rows]
    write(fill(tmp_path / "b", "part1", "part2") / "meta.csv", "file,label\n", "part{}/{}.png,{}", rows)
    with pytest.raises(UserError, match=r"meta\.csv may give"):
        load("b")
    assert load("b", labels=False).classes == ["part1", "part2"]
    assert outline(load("b", labels="meta.csv")) == (["a", "b"], 9, 1, "holdout")


def test_spellings_of_one_label(tmp_path):
    for labels, name in ((["great dane", "great\xa0dane", " great  dane"], "great dane"), (["3", "3.0", "3"], "3")):
        write(fill(tmp_path, ".", count=3) / "t.csv", "file,label\n", "{n}.png,{}", [(label,) for label in labels])
        assert load().classes == [name]


def test_an_image_in_both_splits_is_refused(tmp_path):
    rows = [(n, n % 2) for n in range(5)]
    write(fill(tmp_path, "images") / "train.csv", "file,label\n", "{}.png,{}", rows)
    write(tmp_path / "val.csv", "file,label\n", "{}.png,{}", rows[3:])
    with pytest.raises(UserError, match="both training and val"):
        load()


def test_imagenet_as_kaggle_ships_it(tmp_path):
    wnids = ("n01440764", "n01443537")
    plain = fill(tmp_path / "plain", *(f"{split}/{wnid}" for split in ("train", "val") for wnid in wnids))
    inner = fill(tmp_path / "kaggle/ILSVRC/Data/CLS-LOC", "test")
    shutil.copytree(plain / "train", inner / "train")
    rows = flatten(plain / "val", inner / "val")
    for name, line in (("val_solution", "{0},{1} 1 2 3 4 {1} 5 6 7 8 "), ("sample_submission", "{},n01440764 1 2 3 4")):
        write(tmp_path / f"kaggle/LOC_{name}.csv", "ImageId,PredictionString\n", line, rows)
    for root, name in (("kaggle", "imagenet"), ("kaggle", "folder"), ("kaggle/ILSVRC", "imagenet"), (inner, "folder")):
        assert contents(load(root, name)) == contents(load(plain))
