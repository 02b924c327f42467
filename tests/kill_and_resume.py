"""Kills real runs with SIGKILL at random moments, and checks that each resumes to the state of a run left alone.

python tests/kill_and_resume.py --kills 50
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from safetensors.torch import load_file

from normzoo.cli import main

STEPS, KILLS_PER_RUN = 60, 5
COMMON = [
    *(f"--train.steps={STEPS}", "--train.checkpoint_every=7", "--train.eval_every=30", "--train.threads=1"),
    *("--train.batch_size=32", "--train.accumulation=2", "--train.ema=0.9", "--model.drop_path_rate=0.2"),
    *("--model.depth=2", "--augment.flip=true", "--data.workers=1", "--data.train_size=500", "--data.val_size=99"),
    *("--log.every=1", "--log.wandb=off", "--log.report=off", "--resume"),
]
TASKS = {
    "classification": [
        "--config=quickstart",
        "--augment.mixup=0.4",
        "--augment.cutmix=1",
        "--model.embed_norm=actnorm",
    ],
    "diffusion": ["--config=dit_digits", "--model.embed_dim=32", "--diffusion.grid_per_class=0"],
}


def train(task: str, out: Path) -> None:
    with out.with_suffix(".txt").open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.exit(main(["train", *TASKS[task], *COMMON, f"--out={out}"]))


def start(task: str, out: Path) -> BaseProcess:
    """Forked, which spares the imports. Nothing has been trained in this process."""
    process = multiprocessing.get_context("fork").Process(target=train, args=(task, out))
    process.start()
    return process


def was_killed(process: BaseProcess, out: Path) -> bool:
    while process.is_alive():  # `join` would wait for its orphans too
        time.sleep(0.005)
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(out.with_suffix(".txt").read_text())
    return process.exitcode != 0


def finish(task: str, out: Path) -> None:
    if was_killed(start(task, out), out):
        raise RuntimeError(f"Something else killed the run in {out}.")


def kill(task: str, out: Path, step: int, in_write: bool, rng: random.Random) -> bool:
    """Kills the run soon after `step`, or as it starts if that is 0. Returns whether it was still running."""
    config, metrics = out / "config.yaml", out / "metrics.jsonl"
    files = {path: path.stat().st_ino if path.exists() else None for path in (config, metrics)}
    process = start(task, out)

    def wait_for(condition: Callable[[], object]) -> None:
        while process.is_alive() and not condition():
            time.sleep(0.0005)

    for path in (config, metrics)[: 2 if step else 1]:  # this attempt has replaced it
        wait_for(lambda path=path: path.exists() and path.stat().st_ino != files[path])  # type: ignore[misc]
    if step:
        wait_for(lambda: metrics.read_bytes().count(b"\n") >= step)
    if in_write:
        abandoned = set(out.glob("checkpoints/.*.partial"))
        wait_for(lambda: set(out.glob("checkpoints/.*.partial")) - abandoned)
    time.sleep(rng.uniform(0, 0.002 if in_write else 0.03))
    process.kill()  # its loader's workers are left behind, as the kernel would leave them
    return was_killed(process, out)


def compare(run: Path, reference: Path) -> None:
    if (run / "metrics.jsonl").read_bytes() != (reference / "metrics.jsonl").read_bytes():
        raise RuntimeError(f"The metrics of {run} differ from those of {reference}.")
    states = []
    for folder in (run, reference):
        last = torch.load(max(folder.glob("checkpoints/step-*.pt")))
        exported = load_file(folder / "model" / "model.safetensors")
        states.append([last["model"], last["model_ema"], last["optimizer"]["state"], exported])
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)


def check(folder: Path, kills: int, seed: int) -> None:
    """Raises if a run differs. Every other kill aims at a checkpoint that is being written."""
    rng, counts = random.Random(seed), Counter[str]()
    for task in TASKS:
        finish(task, folder / task)
    for number, task in enumerate(itertools.cycle(TASKS)):
        if counts["in all"] >= kills:
            break
        out, count = folder / f"killed-{number}", min(KILLS_PER_RUN, -(-kills // 2), kills - counts["in all"])
        for step in sorted(max(0, rng.randint(-STEPS // 10, STEPS)) for _ in range(count)):
            abandoned = set(out.glob("checkpoints/.*.partial"))
            if kill(task, out, step, counts["in all"] % 2 == 1, rng):
                counts["in all"] += 1
                counts["in a write"] += bool(set(out.glob("checkpoints/.*.partial")) - abandoned)
        finish(task, out)
        compare(out, folder / task)
        print(
            f"{task}: identical. {counts['in all']} kills, {counts['in a write']} in a checkpoint's write", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    importlib.import_module("normzoo.cli.train_command")
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), args.kills, args.seed)
