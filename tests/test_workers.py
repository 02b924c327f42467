"""Loader workers under `spawn`, and how many trials share a GPU."""

import multiprocessing
import resource
from pathlib import Path

import psutil
import pytest
from helpers import read_metrics, train_arguments, write_class_folders, write_sweep

from normzoo.training.setup import hardware


@pytest.mark.cpu
def test_spawned_workers_train_on_more_images_than_files_may_be_open(cli, tmp_path):
    write_class_folders(tmp_path / "images", counts=(("train", 60), ("val", 17)))
    options = ["--data.name=folder", "--data.root=images", "--model.img_size=8", "--augment.crop=resized"]
    options += ["--train.eval_every=99", "--monitor.every=off"]
    cli(*train_arguments("alone", *options))
    method, limits = multiprocessing.get_start_method(allow_none=True), resource.getrlimit(resource.RLIMIT_NOFILE)
    multiprocessing.set_start_method("spawn", force=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        cli(*train_arguments("spawned", *options, "--data.workers=1"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        multiprocessing.set_start_method(method, force=True)
    assert read_metrics("spawned") == read_metrics("alone")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("cores", "gigabytes", "batch_sizes", "at_a_time"),
    [(16, 80, [16], 8), (4, 80, [16], 4), (16, 16, [16], 4), (16, 4, [16], 2), (16, 80, [16, 1024], 2)],
)
def test_small_trials_share_two_gpus(cores, gigabytes, batch_sizes, at_a_time, cli, monkeypatch):
    for name, value in (("gpu_count", 2), ("cores_per_process", cores), ("least_gpu_memory", gigabytes << 30)):
        monkeypatch.setattr(hardware, name, lambda value=value: value)
    path = Path(
        write_sweep(
            f"seed: {{values: {list(range(9))}}}",
            f"train.batch_size: {{values: {batch_sizes}}}",
            fixed=["--model.img_size=64"],
        )
    )
    path.write_text(path.read_text().replace('"--train.batch_size=16", ', ""))
    assert f"{at_a_time} at a time" in cli("sweep", path, "--dry-run")
