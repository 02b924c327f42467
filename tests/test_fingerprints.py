import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from normzoo.config.schema import DataConfig
from normzoo.data import fingerprints
from normzoo.data.dataset import load_data
from normzoo.data.images import FileImages

BMP_BYTES = 54 + 4 * 4 * 3


def write_bitmaps(root, shade=0):
    """Twenty files of one size."""
    for label, name in enumerate(("cat", "dog")):
        (root / name).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (4, 4), (label, index, shade)).save(root / name / f"{index}.bmp")
    return root


def record(root, name="folder", **options):
    return load_data(DataConfig(name=name, root=str(root), **options)).record()


@pytest.mark.parametrize("name", ["folder", "parquet"])
def test_other_pixels_in_files_of_one_size_give_another_fingerprint(name, tmp_path):
    records = []
    for shade in (0, 200):
        root = write_bitmaps(tmp_path / str(shade), shade)
        files = sorted(root.glob("*/*"))
        columns = {"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]}
        pq.write_table(pa.table(columns), root / "all.parquet")
        records.append(record(root, name))
    for key in ("fingerprint", "holdout_fingerprint"):
        assert records[0][key] != records[1][key]
    for found in records:  # what release 0.1.0 stored
        assert (found["size_fingerprint"], found["holdout_size_fingerprint"]) == (
            "f5dc7d6d199ce903",
            "cc7814b492c5bb26",
        )


def test_one_changed_file_counts_and_the_way_of_reading_does_not(tmp_path):
    first = record(write_bitmaps(tmp_path / "a"), cache=True)
    assert record(shutil.copytree(tmp_path / "a", tmp_path / "b"), cache=False, workers=2) == first
    Image.new("RGB", (4, 4), "red").save(tmp_path / "b/dog/7.bmp")
    assert record(tmp_path / "b")["fingerprint"] != first["fingerprint"]


def test_a_large_split_is_sampled_evenly(tmp_path, monkeypatch):
    split = load_data(DataConfig(name="folder", root=str(write_bitmaps(tmp_path)), cache=False)).train
    read = []
    monkeypatch.setattr(fingerprints, "HASHED_BYTES", 6 * BMP_BYTES)
    monkeypatch.setattr(FileImages, "read_bytes", lambda self, row: read.append(row) or b"")
    fingerprints.hash_split(split)
    assert len(split) == 18 and sorted(read) == split.rows[::3].tolist()


def test_the_digits_keep_the_fingerprints_of_release_0_1_0():
    found = record(".", "digits", holdout=0.2)
    assert found["fingerprint"] == found["size_fingerprint"] == "1053341e99b3b49e"
    assert found["holdout_fingerprint"] == found["holdout_size_fingerprint"] == "bc42d5a10fd3cfbd"
