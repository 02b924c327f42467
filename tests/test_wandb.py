"""The real wandb client, offline or against a loopback mock."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QuietHandler, read_metrics, read_summary, serving, train_arguments

from normzoo.training import tracking


def train(*overrides, config="quickstart", **environment):
    arguments = train_arguments("run", "--log.wandb=auto", *overrides, config=config)
    result = subprocess.run(
        [sys.executable, "-m", "normzoo", *arguments],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert read_summary("run")["status"] == "completed"
    return result.stdout


def test_without_a_login_the_offline_run_holds_the_metrics_and_the_grid():
    output = train("--diffusion.sample_steps=2", config="dit_digits")
    (offline,) = Path("run/wandb").absolute().glob("offline-run-*")
    assert [line for line in output.splitlines() if f"wandb sync {offline}" in line] != []
    history = subprocess.run(
        [sys.executable, "-m", "wandb", "leet", "history", offline, "--keys", "*"],
        capture_output=True,
        text=True,
        check=True,
    )
    rows = json.loads(history.stdout)["rows"]
    expected = read_metrics("run")
    assert [{key: row[key] for key in line} for row, line in zip(rows, expected, strict=True)] == expected
    assert len(list(offline.glob("files/media/images/samples*.png"))) == 1


def mock_server(received, status):
    class Handler(QuietHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
            received.append(body.decode(errors="replace"))
            project = {"name": "normzoo", "entity": {"name": "me"}}
            data = {
                "viewer": {"id": "1", "entity": "me", "username": "me"},
                "upsertBucket": {"bucket": {"id": "1", "name": "id", "displayName": "run", "project": project}},
                "model": {"bucket": None},
                "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            }
            self.reply(json.dumps({"data": data}).encode(), status, Content_Type="application/json")

    return serving(Handler)


@pytest.mark.parametrize("status", [200, 500])
def test_with_a_login_it_is_online_or_falls_back(status):
    received = []
    with mock_server(received, status) as url:
        timeouts = {"WANDB_INIT_TIMEOUT": "2"} if status == 500 else {}
        output = train(WANDB_BASE_URL=url, WANDB_API_KEY="k" * 40, **timeouts)
    assert ("wandb is offline (could not connect" in output) == (status == 500), output
    streamed = "".join(body for body in received if "wandb-history" in body)
    assert (repr(read_summary("run")["val/loss"]) in streamed) == (status == 200)
    assert status == 500 or any("model.placement" in body for body in received)


def test_a_failure_in_wandb_does_not_end_the_run(cli, monkeypatch):
    class Failing:
        dir = "run/wandb/files"

        def log(self, metrics):
            raise BrokenPipeError("the service died")

    monkeypatch.setattr("wandb.setup", lambda settings: None)
    monkeypatch.setattr(tracking, "_init", lambda *arguments: Failing())
    assert cli(*train_arguments("run", "--log.wandb=offline")).count("the service died") == 1
    assert len(read_metrics("run")) == 6
