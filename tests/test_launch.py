"""The ways in: `accelerate launch`, a built wheel, and a bare import."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, read_metrics, read_summary, train_arguments

from normzoo.training.hardware import cores_per_process


def run(*command, env=None):
    result = subprocess.run([sys.executable, *map(str, command)], env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def launch(options, arguments, env):
    return run("-m", "accelerate.commands.launch", *options, ROOT / "train.py", *arguments[1:], env=env)


def test_the_launcher_gets_every_core():
    launch([], train_arguments("run"), {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"})
    assert read_summary("run")["hardware"]["threads"] == cores_per_process()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_match_one(cli):
    options = ["--data.val_size=51", "--model.embed_norm=actnorm", "--augment.crop=pad", "--optim.name=sgd"]
    cli(*train_arguments("one", *options))
    ranks = ["--multi_gpu", "--num_processes=2", "--main_process_port=0"]
    launch(ranks, train_arguments("two", *options), os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert read_summary("two")["hardware"]["processes"] == 2
    for one, two in zip(read_metrics("one"), read_metrics("two"), strict=True):
        shared = [key for key in one if not key.startswith(("blocks/", "monitor/"))]  # probes see one rank's images
        assert [two[key] for key in shared] == pytest.approx([one[key] for key in shared], rel=1e-4)


def test_the_wheel_holds_the_tree_and_runs_beside_a_users_models_folder(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=unwanted)
    expected = {
        Path(folder, name).relative_to(source).as_posix()
        for folder, _, names in os.walk(source / "normzoo", followlinks=True)
        for name in names
    }
    run("-m", "build", "--no-isolation", "--outdir=dist", source)  # the wheel is built from the sdist
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == expected
        wheel.extractall("site")

    Path("models").mkdir()
    Path("models/__init__.py").write_text("raise RuntimeError('the user\\'s own')")
    program = (
        "import sys, timm\n"
        "loaded = set(sys.modules)\n"
        "import normzoo\n"
        "assert 'site/normzoo' in normzoo.models.__file__\n"
        "assert all(name.startswith(('normzoo', 'torch')) for name in set(sys.modules) - loaded)\n"
        "from normzoo.cli import main\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    run("-c", program, *train_arguments("run"), env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert read_summary("run")["status"] == "completed"
