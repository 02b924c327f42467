"""The compute for a tuned comparison of two norms in ViT-S on CIFAR-10: `normzoo compare`, and a grid with timm.

NORMZOO_DATA=... python scripts/benchmark_answer.py --timm PATH/TO/pytorch-image-models --out DIR

normzoo is charged for every core, for the whole time of its command. The grid is charged for its steady steps alone, on
one thread, at timm's best flags: some stretches of a trial are timed, and multiplied by its steps and the trials.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import BATCH, choose_flags, measure, peer_command

import normzoo
from normzoo.config.loading import load_config
from normzoo.training.setup import hardware

NORMS, LEARNING_RATES, SEEDS = ("layernorm", "dyt"), 7, 3
RECIPE = load_config("ablation.yaml", [])[0]
# As ablation.yaml at full width. timm has neither DyT nor the convolutional stem, each of which would cost it more.
TIMM_OPTIONS = (
    "--model vit_small_patch16_224 --model-kwargs img_size=32 patch_size=8 class_token=False --gp max "
    f"--dataset torch/cifar10 --num-classes 10 --img-size 32 --batch-size {RECIPE.train.batch_size} --opt adamw "
    "--lr 5e-4 --scale 1 1 --ratio 1 1 --color-jitter 0 --workers 1 --log-interval 1 --device cpu"
)


def peer_step_seconds(checkout: Path, flags: list[str], seconds: float) -> float:
    command = peer_command(checkout, TIMM_OPTIONS, ["OMP_NUM_THREADS=1", *flags])
    step = BATCH / measure(command, "output.txt", 2, seconds).images_per_second
    print(f"  timm {' '.join(flags)}: {step:.2f} s a step", flush=True)
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for the comparison")
    args = parser.parse_args()
    if args.out.exists() or not (args.timm / "train.py").is_file() or "NORMZOO_DATA" not in os.environ:
        parser.error("--out must be new, --timm must hold train.py, and NORMZOO_DATA must hold CIFAR-10")
    os.environ.update(ACCELERATE_USE_CPU="true", NORMZOO_DATA=str(Path(os.environ["NORMZOO_DATA"]).absolute()))

    started, question = time.monotonic(), ["--config=ablation.yaml", f"--vary=model.norm={','.join(NORMS)}"]
    subprocess.run([sys.executable, "-m", "normzoo", "compare", *question, f"--out={args.out}"], check=True)
    ours, trials = (time.monotonic() - started) * hardware.cores_per_process(), len(normzoo.load_sweep(args.out).trials)

    flags = ["--amp --amp-dtype bfloat16"] * hardware.has_fast_bf16()
    flags += ["--opt-kwargs fused=True", "TIMM_FUSED_ATTN=0", "--torchcompile inductor"]
    best = choose_flags(flags, lambda chosen: 1 / peer_step_seconds(args.timm, chosen, 5))
    step = statistics.median(peer_step_seconds(args.timm, best, 30) for _ in range(3))
    grid = len(NORMS) * LEARNING_RATES * SEEDS
    theirs = grid * (RECIPE.train.steps or 0) * step
    print(f"normzoo: {trials} trials in {ours:,.0f} core-seconds.")
    print(f"timm {' '.join(best)}: {grid} trials in {theirs:,.0f}, which is {theirs / ours:.1f} times that.")


if __name__ == "__main__":
    main()
