import contextlib
import http.server
import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import normzoo  # noqa: F401
from normzoo.training import trial

ROOT = Path(__file__).parent.parent
_TOKENS = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
TINY = {
    "vit": ("vit_tiny_patch16_224_nz", _TOKENS),
    "cait": ("cait_xxs24_224_nz", _TOKENS),
    "convnext": ("convnext_micro_nz", {"depths": (1, 1), "dims": (16, 32)}),
    "dit": ("dit_s_2_nz", _TOKENS),
}
FAMILIES = tuple(TINY)
QUICK = ["--train.steps=6", "--train.batch_size=16", "--data.val_size=50", "--train.precision=fp32", "--log.every=1"]


def tiny(family, **arguments):
    name, sizes = TINY[family]
    return timm.create_model(name, **{**sizes, "in_chans": 3, "num_classes": 5, **arguments})


def images(count=4):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def randomize(model, std=0.2):
    """So that gates, zeroed layers and norm gains all count."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * std)
    return model


def train_arguments(out, *overrides, config="quickstart"):
    return [
        "train",
        "--config",
        config,
        f"--out={out}",
        "--log.wandb=off",
        "--log.report=off",
        "--model.depth=2",
        *QUICK,
        *overrides,
    ]


def write_sweep(*parameters, header="method: grid", fixed=()):
    """Its command is that of the packaged sweeps, on a tiny run."""
    launcher = ["${env}", "accelerate", "launch", "--num_processes=1", "--module", "${program}", "train"]
    command = [*launcher, "--config=quickstart.yaml", "--model.depth=2", *QUICK, *fixed, "${args}"]
    lines = ["program: normzoo", header, "metric: {name: objective}", f"command: {json.dumps(command)}", "parameters:"]
    Path("sweep.yaml").write_text("\n".join([*lines, *(f"  {line}" for line in parameters)]))
    return "sweep.yaml"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextlib.contextmanager
def before_each_step(action):
    """Calls `action(step, state, examples)` before each update."""

    def acting(take_step):
        def act_and_step(state, examples, *others):
            action(state.step + 1, state, examples)
            return take_step(state, examples, *others)

        return act_and_step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "update", acting(trial.update))
        yield


def read_metrics(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def read_summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def weights(run):
    return load_file(f"{run}/model/model.safetensors")


def load_exported(run):
    return timm.create_model(f"local-dir:{run}/model", pretrained=True).eval()


def write_class_folders(root, classes=("cat", "dog", "eel"), counts=(("train", 8), ("val", 3)), size=(20, 14)):
    rng = np.random.default_rng(0)
    for split, count in counts:
        for name in classes:
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 256, (size[0] + index, size[1], 3), dtype=np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{name}-{index}.png")
    return root


class QuietHandler(http.server.BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(handler):
    """Yields the URL of a server on the loopback interface."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
