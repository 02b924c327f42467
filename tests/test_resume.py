"""Runs that are stopped, killed or out of disk, and continued."""

import errno
import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from forked import Forked
from helpers import ROOT, before_each_step, read_metrics, read_summary, train_arguments, wait_until, weights
from torch.testing import assert_close
from wandb_mock import WandbMock

from normzoo.runs.checkpoints import list_checkpoints
from normzoo.runs.folder import RunFolder
from normzoo.training.setup import hardware

pytestmark = pytest.mark.cpu
RANDOM = ["--model.drop_path_rate=0.2", "--augment.crop=pad", "--train.ema=0.9", "--train.accumulation=2"]


def before_update(number, action):
    return before_each_step(lambda step, *_: action() if step == number else None)


def terminated_at(step):
    return before_update(step, lambda: os.kill(os.getpid(), signal.SIGTERM))


def assert_identical(run, other):
    assert Path(run, "metrics.jsonl").read_text() == Path(other, "metrics.jsonl").read_text()
    assert_close(weights(run), weights(other), rtol=0, atol=0)


def test_an_interrupted_run_resumes_to_identical_weights(cli):
    options = [*RANDOM, "--model.norm=actnorm", "--model.qk_norm=true", "--train.checkpoint_every=2", "--resume"]
    cli(*train_arguments("whole", *options))
    with terminated_at(3):
        cli(*train_arguments("parts", *options), code=130)
    assert (read_summary("parts")["status"], read_summary("parts")["step"]) == ("interrupted", 3)
    assert "optim.lr: 0.003 then, 0.1 now" in cli(*train_arguments("parts", *options, "--optim.lr=0.1"), code=2)
    assert json.loads(cli("eval", "parts", "--step=2"))["step"] == 2

    newest = Path("parts/checkpoints/step-00000003.pt")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = b"\xff" * 4096
    newest.write_bytes(content)
    output = cli(*train_arguments("parts", *options))
    assert "damaged" in output and "after step 2" in output
    assert read_metrics("parts") == read_metrics("whole")
    assert read_summary("parts")["val/loss_init"] == read_summary("whole")["val/loss_init"]
    assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)
    assert "already ended" in cli(*train_arguments("parts", *options))


def test_a_run_is_never_overwritten_or_shared(cli):
    cli(*train_arguments("run"))
    assert "already holds a run" in cli(*train_arguments("run"), code=2)
    busy = RunFolder(Path("busy"))
    busy.claim(resume=False)
    assert "Another run" in cli(*train_arguments("busy"), code=2)
    busy.release()


def test_runs_that_are_killed_resume_to_identical_weights():
    output = Forked(ROOT / "tests/kill_and_resume.py", "--kills=6").output()
    assert "classification: identical" in output and "diffusion: identical" in output and "6 kills" in output


def signal_every_process(number, arguments, environment):
    command = [sys.executable, "-m", "accelerate.commands.launch", ROOT / "train.py", *arguments[1:]]
    with subprocess.Popen(command, env=environment, start_new_session=True, stdout=subprocess.PIPE) as process:
        wait_until(lambda: len(RunFolder(Path("run")).read_metrics()) > 5)
        os.killpg(process.pid, number)
        process.communicate(timeout=120)
    summary = read_summary("run")
    assert (summary["status"], [summary["step"]]) == ("interrupted", list(list_checkpoints(Path("run/checkpoints"))))


def test_ctrl_c_under_the_launcher_saves():
    signal_every_process(signal.SIGINT, train_arguments("run", "--train.steps=9999", "--data.workers=1"), os.environ)


def test_after_sigterm_to_every_process_the_wandb_run_goes_on_without_a_gap():
    arguments = train_arguments("run", "--train.steps=150", "--data.workers=1", "--resume", "--log.wandb=online")
    with WandbMock() as mock:
        signal_every_process(signal.SIGTERM, arguments, os.environ | mock.environment)
        Forked("-m", "normzoo", *arguments, **mock.environment).output()
    (history,) = mock.history.values()
    assert [line["step"] for line in history] == [line["step"] for line in read_metrics("run")] == list(range(1, 151))


def test_a_full_disk_stops_the_run_and_keeps_its_checkpoints(cli):
    options = ["--train.checkpoint_every=2", "--train.keep_checkpoints=1", "--resume"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with before_update(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))):
            error = cli(*train_arguments("run", *options), code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-00000004.pt" in error and "Make room" in error and read_summary("run")["status"] == "crashed"
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002.pt"]
    assert "after step 2" in cli(*train_arguments("run", *options))
    cli(*train_arguments("whole", *options))
    assert_identical("run", "whole")


def test_checkpoints_are_also_written_by_time(cli):
    cli(*train_arguments("run", "--train.checkpoint_minutes=1e-9", "--train.keep_checkpoints=9"))
    assert list(list_checkpoints(Path("run/checkpoints"))) == [1, 2, 3, 4, 5, 6]


def test_a_requeued_run_keeps_its_precision_and_survives_a_torn_log(cli, monkeypatch):
    arguments = ["--train.precision=auto", "--resume"]
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda: True)
    cli(*train_arguments("whole", *arguments))
    with terminated_at(3):
        cli(*train_arguments("run", *arguments), code=130)
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 4, \0\0\0\xff\n{"st')  # as after a power cut
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda: False)
    assert "bf16" in cli(*train_arguments("run", *arguments, "--train.grad_checkpointing=true", "--log.name=again"))
    assert_identical("run", "whole")


def test_the_checkpoint_before_a_divergence_has_clean_statistics(cli):
    cli(*train_arguments("run", "--model.norm=batchnorm", "--optim.name=sgd", "--optim.lr=1e9", "--optim.clip_grad=0"))
    state = torch.load(max(Path("run/checkpoints").iterdir()))
    counts = {value.item() for key, value in state["model"].items() if key.endswith("num_batches_tracked")}
    assert counts == {state["step"]} == {read_summary("run")["step"] - 1}


def test_an_unreadable_or_foreign_checkpoint_is_not_passed_over(cli, monkeypatch):
    with terminated_at(3):
        cli(*train_arguments("run"), code=130)
    cli(*train_arguments("other", "--seed=1"))
    shutil.copytree("other/checkpoints", "run/checkpoints", dirs_exist_ok=True)
    assert "seed: 1 then, 0 now" in cli(*train_arguments("run", "--resume"), code=2)
    monkeypatch.setattr(torch, "load", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
    assert "Stale file handle" in cli(*train_arguments("run", "--resume"), code=2)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_nothing_in_a_checkpoint_is_executed(cli):
    with terminated_at(3):
        cli(*train_arguments("run"), code=130)
    path = Path("run/checkpoints/step-00000003.pt")
    state = torch.load(path)
    torch.save(state | {"format_version": 99}, path)
    assert "newer normzoo" in cli(*train_arguments("run", "--resume"), code=2)

    for file in (path, "weights.pth"):
        torch.save(state | {"extra": Payload()}, file)
    assert "damaged" in cli(*train_arguments("run", "--resume"), code=2)
    assert "damaged" in cli("eval", "run", "--step=3", code=2)
    assert "Cannot build" in cli(*train_arguments("tuned", "--model.pretrained=weights.pth"), code=2)
    assert not Path("executed").exists()


@pytest.mark.parametrize("status", ["completed", "collapsed"])
def test_a_lost_model_comes_back_from_the_last_checkpoint(status, cli):
    options = ["--optim.lr=1e-9", "--train.steps=50"] if status == "collapsed" else ["--train.ema=0.9"]
    cli(*train_arguments("run", *options))
    summary, exported = read_summary("run"), weights("run")
    shutil.rmtree("run/model")
    assert summary["status"] == status and json.loads(cli("eval", "run"))["val/loss"] == summary["val/loss"]
    advice = cli(*train_arguments("tuned", "--model.pretrained=run"), code=2)
    cli(*shlex.split(advice.partition("again: normzoo ")[2]))
    assert_close(weights("run"), exported, rtol=0, atol=0)
    assert read_summary("run") == summary

    Path("run/summary.json").unlink()  # as a kill just after the last checkpoint leaves it
    cli(*train_arguments("run", *options, "--resume"))
    assert read_summary("run")["status"] == status
    for folder in ("run/model", "run/checkpoints"):
        shutil.rmtree(folder)
    assert "lost both" in cli("eval", "run", code=2) and "lost both" in cli(
        *train_arguments("run", *options, "--resume")
    )
