"""The ways in: `accelerate launch`, a built wheel, and a bare import."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, read_summary, train_arguments

from normzoo.training.distributed import launcher
from normzoo.training.setup.hardware import cores_per_process

pytestmark = pytest.mark.cpu


def run(*command, env=None):
    result = subprocess.run([sys.executable, *map(str, command)], env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def launch(options, arguments, env):
    return run("-m", "accelerate.commands.launch", *options, ROOT / "train.py", *arguments[1:], env=env)


def test_the_launcher_gets_every_core():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    launch(["--gradient_accumulation_steps=1"], train_arguments("run"), environment)
    assert read_summary("run")["hardware"]["threads"] == cores_per_process()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cpu", "--num_processes=2"], "but started one"),
        (["--gradient-accumulation-steps=4"], "train.accumulation"),
    ],
)
def test_what_the_launcher_drops_is_an_error(flags, words):
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, ROOT / "train.py"]
    result = subprocess.run([*command, *train_arguments("run")[1:]], capture_output=True, text=True, timeout=300)
    assert words in result.stderr and not Path("run").exists()


def test_the_launchers_count_of_the_machines_cores_does_not_beat_the_affinity(cli, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0}, raising=False)
    for name, value in {"ACCELERATE_MIXED_PRECISION": "no", "OMP_NUM_THREADS": "64"}.items():  # as --cpu sets them
        monkeypatch.setenv(name, value)
    assert "threads: 1\n" in cli(*train_arguments("run", "--dry-run"))


FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "option", "words"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "--train.precision=auto", "needs a GPU"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "--train.precision=fp32", "the launcher asks for bf16"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "--seed=0", "DeepSpeed"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "--seed=0", "train.compile"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}, "--seed=0", "train.accumulation"),
        ({"WORLD_SIZE": "3"}, "--seed=0", "train.batch_size (in the command line): 16 does not split"),
        (FSDP | {"FSDP_VERSION": "1"}, "--seed=0", "Set it to 2"),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, "--seed=0", "offload"),
        (FSDP, "--monitor.sharpness=true", "monitor.sharpness"),
        (FSDP, "--optim.name=muon", "optim.name"),
        (FSDP, "--seed=0", "needs torch"),
        ({"WORLD_SIZE": "2"}, "--arm={model.norm: batchnorm, monitor.sharpness: true}", "second derivative"),
    ],
)
def test_what_the_launcher_asks_is_applied_or_refused(environment, option, words, cli, monkeypatch):
    monkeypatch.setattr("normzoo.training.distributed.launcher.OLDEST_TORCH_FOR_FSDP", "99")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if "FSDP_VERSION" in environment:
        assert "needs two GPUs" in cli(*train_arguments("run", option), code=2)
        monkeypatch.setattr(launcher, "FSDP_DEVICES", ("cpu",))
    assert words in cli(*train_arguments("run", option), code=2)


def test_the_slurm_script_hands_its_cores_to_srun():
    for name, body in (("srun", 'echo "$1"'), ("scontrol", "echo node")):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    job = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "node", "SLURM_CPUS_PER_TASK": "32"}
    assert subprocess.check_output(["bash", ROOT / "launch/slurm.sh"], env=job, text=True) == "--cpus-per-task=32\n"


def test_the_wheel_holds_the_tree_and_runs_beside_a_users_models_folder(tmp_path):
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        symlinks=True,
        ignore=lambda folder, names: unwanted(folder, names) | ({"runs"} if Path(folder) == ROOT else set()),
    )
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
