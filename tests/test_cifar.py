"""CIFAR's formats, and downloads from a loopback server."""

import dataclasses
import hashlib
import io
import os
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QuietHandler, serving, train_arguments

from normzoo.config.schema import DataConfig
from normzoo.data.dataset import load_data
from normzoo.data.sources.cifar import CIFAR10
from normzoo.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 100, 3072), dtype=np.uint8)


def write_cifar(root, classes=10, binary=False, protocol=2):
    names, labels = [f"class{i}" for i in range(classes)], np.arange(100) % classes
    if classes == 10:
        folder = root / ("cifar-10-batches-bin" if binary else "cifar-10-batches-py")
        files, prefix = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], ""
        meta = "batches.meta.txt" if binary else "batches.meta"
    else:
        folder = root / ("cifar-100-binary" if binary else "cifar-100-python")
        files, prefix, meta = ["train", "test"], "fine_", "fine_label_names.txt" if binary else "meta"
    folder.mkdir(parents=True)
    (folder / meta).write_bytes(
        ("\n".join(names) + "\n\n").encode() if binary else pickle.dumps({f"{prefix}label_names": names}, protocol)
    )
    for name, pixels in zip(files, PIXELS, strict=False):
        if binary:
            columns = [labels // 5] * (classes == 100) + [labels, pixels]
            np.column_stack(columns).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            batch = {b"data": pixels, f"{prefix}labels".encode(): labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return folder


def load(root, name="cifar10"):
    return load_data(DataConfig(name=name, root=str(root), download=False))


@pytest.mark.parametrize("classes", [10, 100])
def test_all_formats_give_the_same_images(classes, tmp_path):
    fingerprints = set()
    for index, form in enumerate([{"protocol": 2}, {"protocol": 4}, {"protocol": 5}, {"binary": True}]):
        folder = write_cifar(tmp_path / str(index), classes, **form)
        data = load(folder if index % 2 else folder.parent, f"cifar{classes}")
        assert torch.equal(data.train.images.read(7), torch.from_numpy(PIXELS[0, 7]).view(3, 32, 32).permute(1, 2, 0))
        assert (data.classes[data.train.labels[7]], len(data.val)) == ("class7", 100)
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 1


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(pickle.dumps({b"data": MakesAFolder()}), "nothing was run"), (b"\x80\x02}q", "truncated"), (None, "No such")],
)
def test_a_bad_file_is_named_and_never_executed(content, reason, tmp_path):
    file = write_cifar(tmp_path) / "data_batch_3"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(UserError, match=f"data_batch_3.*{reason}"):
        load(tmp_path)
    assert not Path("made-by-the-pickle").exists()


@pytest.fixture
def mirror(tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(write_cifar(tmp_path / "source"), "cifar-10-batches-py")
    requests = []

    class Handler(QuietHandler):
        def do_GET(self):
            requests.append(self.path)
            self.reply(archive.getvalue(), 200 if self.path == "/cifar-10-python.tar.gz" else 404)

    with serving(Handler) as url:
        yield url, hashlib.md5(archive.getvalue()).hexdigest(), requests


def test_downloads_once_with_progress(mirror, tmp_path, capsys):
    url, md5, requests = mirror
    cifar = dataclasses.replace(CIFAR10, python=dataclasses.replace(CIFAR10.python, md5=md5))
    for _ in range(2):
        assert len(cifar.load(tmp_path / "new", DataConfig(name="cifar10", mirror=url)).splits["train"]().split) == 500
    assert len(requests) == 1
    assert "100%" in capsys.readouterr().out


@pytest.mark.parametrize(("path", "reason"), [("", "md5 checksum"), ("/elsewhere", "404")])
def test_a_failed_download_says_what_to_put_where(path, reason, mirror, cli, tmp_path):
    error = cli(*train_arguments("run", "--data.name=cifar10", f"--data.mirror={mirror[0]}{path}"), code=2)
    assert reason in error and "data_batch_1" in error and str(tmp_path / "data" / "cifar-10-batches-py") in error
    assert list((tmp_path / "data").glob("cifar*")) == [] and not Path("run").exists()
