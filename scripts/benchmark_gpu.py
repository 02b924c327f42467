"""Milliseconds a step on a GPU, end to end on CIFAR-10: normzoo in each mode, and timm's train.py.

NORMZOO_DATA=... python scripts/benchmark_gpu.py --timm PATH/TO/pytorch-image-models

Each trainer is a process of its own. They start and compile side by side, are paused, and are then timed in turn.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from measuring import TIMM_AUGMENTATION, last_step, peer_command, running

from normzoo.models.description import text_table

LOG_EVERY, WARM_STEPS = 10, 50
SETTLING_SECONDS = 0.7  # for the batches that a loader made before its pause
MODES = {
    "eager": ["--train.compile=false", "--train.graph=false"],
    "compiled": ["--train.compile=true", "--train.graph=false"],
    "graph": ["--train.compile=false", "--train.graph=true"],
    "compiled, graph": ["--train.compile=true", "--train.graph=true"],
}
_FULL = f"{TIMM_AUGMENTATION} --clip-grad 1 --drop-path 0.1"
# timm has no convolutional stem for the last, which spares it some work.
TIMM_RECIPES = {
    "cait_s24": f"--model cait_s24_224 --batch-size 128 {_FULL} --model-kwargs img_size=32 patch_size=4",
    "vit_cifar10": f"--model vit_tiny_patch16_224 --batch-size 256 {_FULL} --model-kwargs img_size=32 patch_size=4",
    "ablation_vit": "--model vit_small_patch16_224 --batch-size 64 --smoothing 0 --color-jitter 0 --gp max "
    "--model-kwargs img_size=32 patch_size=8 embed_dim=64 num_heads=1 class_token=False",
}
TIMM_OPTIONS = (
    "--dataset torch/cifar10 --num-classes 10 --img-size 32 --scale 1 1 --ratio 1 1 --opt adamw --lr 5e-4 "
    "--weight-decay 0.05 --amp --amp-dtype bfloat16 --opt-kwargs fused=True --pin-mem --use-multi-epochs-loader "
    f"--epochs 1000 --val-interval 1000 --log-interval {LOG_EVERY}"
)
TIMM_MODES = {"timm": [], "timm, reduce-overhead": ["--torchcompile inductor --torchcompile-mode reduce-overhead"]}


class Trainer:
    def __init__(self, command: Sequence[str], log: str, stack: contextlib.ExitStack) -> None:
        self.process, self.folder = stack.enter_context(running(command))
        self.log = self.folder / log
        self.times: list[float] = []

    @property
    def step(self) -> int:
        if self.process.poll() is not None:
            raise ChildProcessError((self.folder / "output.txt").read_text()[-2000:])
        return last_step(self.log) or 0

    def _next_line(self) -> tuple[int, float]:
        seen = self.step
        while (step := self.step) == seen:
            time.sleep(0.002)
        return step, time.monotonic()

    def pause(self) -> None:
        os.killpg(self.process.pid, signal.SIGSTOP)

    def time_a_turn(self, seconds: float) -> None:
        os.killpg(self.process.pid, signal.SIGCONT)
        time.sleep(SETTLING_SECONDS)
        first, started = self._next_line()
        time.sleep(seconds)
        last, ended = self._next_line()
        self.pause()
        self.times.append(1e3 * (ended - started) / (last - first))


def start(recipe: str, args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[tuple[str, str], Trainer]:
    command = [sys.executable, "-m", "normzoo", "train", f"--config={recipe}", "--train.steps=100000", "--out=run"]
    command += [f"--log.every={LOG_EVERY}", "--log.wandb=disabled"]
    trainers = {(recipe, mode): Trainer(command + MODES[mode], "run/metrics.jsonl", stack) for mode in args.modes}
    for mode, flags in TIMM_MODES.items() if args.timm and recipe in TIMM_RECIPES else ():
        options = f"{TIMM_OPTIONS} --workers {args.workers} {TIMM_RECIPES[recipe]}"
        trainers[recipe, mode] = Trainer(peer_command(args.timm, options, flags), "output.txt", stack)
    return trainers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timm", type=Path, help="a checkout of timm, with its train.py")
    parser.add_argument("--recipes", nargs="+", default=list(TIMM_RECIPES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--workers", type=int, default=max(1, len(os.sched_getaffinity(0)) - 2), help="of timm's loader"
    )
    parser.add_argument("--seconds", type=float, default=2, help="of each turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    os.environ["NORMZOO_DATA"] = str(Path(os.environ.get("NORMZOO_DATA", ".")).absolute())
    with contextlib.ExitStack() as stack:
        started = time.monotonic()
        starting = {key: trainer for recipe in args.recipes for key, trainer in start(recipe, args, stack).items()}
        trainers = dict(starting)
        while starting:
            time.sleep(0.2)
            for key, trainer in list(starting.items()):
                try:
                    if trainer.step >= WARM_STEPS:
                        starting.pop(key).pause()
                        print(f"{', '.join(key)}: ready after {time.monotonic() - started:.0f} s", flush=True)
                except ChildProcessError as error:
                    print(f"{', '.join(key)}: failed\n{error}", flush=True)
                    del starting[key], trainers[key]
        for _ in range(args.turns):
            for trainer in trainers.values():
                trainer.time_a_turn(args.seconds)
            rows = [
                [*key, *(f"{summary(trainer.times):.1f}" for summary in (statistics.median, min, max))]
                for key, trainer in trainers.items()
            ]
            print(text_table(["recipe", "trainer", "ms a step, median", "least", "most"], rows), flush=True)


if __name__ == "__main__":
    main()
