"""End-to-end speed on a CPU and CIFAR-10, against timm's train.py and, for DiT, diffusers' model in a plain loop.

NORMZOO_DATA=... python scripts/benchmark.py --timm PATH/TO/pytorch-image-models
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import (
    BATCH,
    FAMILIES,
    TIMM_AUGMENTATION,
    Measurement,
    choose_flags,
    matrix_product_rate,
    measure,
    peer_command,
)

from normzoo.config.loading import load_config
from normzoo.models.description import text_table
from normzoo.training.setup import hardware
from normzoo.training.setup.resolve import resolve

LOG_EVERY, WARM_STEPS = 1, 5
TIMM_MODELS = {
    "ViT": "vit_tiny_patch16_224 --model-kwargs img_size=32 patch_size=4 depth=6",
    "CaiT": "cait_xxs24_224 --model-kwargs img_size=32 patch_size=4 depth=6",
    "ConvNeXt": "convnext_atto --model-kwargs patch_size=2",
}
TIMM_RECIPE = (
    f"--dataset torch/cifar10 --num-classes 10 --img-size 32 --batch-size {BATCH} --opt adamw --lr 1e-3 "
    f"--weight-decay 0.05 --clip-grad 1 --scale 1 1 --ratio 1 1 {TIMM_AUGMENTATION} --val-interval 1000 --device cpu"
)


def peer_flags(family: str) -> list[str]:
    bf16 = hardware.has_fast_bf16()
    if family == "DiT":
        return [*["--bf16"] * bf16, "--fused-adam", "--explicit-attention", "--compile"]
    return [
        *["--amp --amp-dtype bfloat16"] * bf16,
        "--workers 1",
        "--opt-kwargs fused=True",
        "--channels-last" if family == "ConvNeXt" else "TIMM_FUSED_ATTN=0",
        "--torchcompile inductor",
    ]


def run_peer(family: str, flags: list[str], args: argparse.Namespace) -> Measurement:
    checkout, options = None, f"--log-interval {LOG_EVERY}"
    if family != "DiT":
        checkout, options = args.timm, f"--model {TIMM_MODELS[family]} {TIMM_RECIPE} {options}"
    result = measure(peer_command(checkout, options, flags), "output.txt", WARM_STEPS, args.seconds)
    print(f"  {family}, peer {' '.join(flags)}: {result.images_per_second:.0f} images/s", flush=True)
    return result


def run_normzoo(family: str, args: argparse.Namespace) -> Measurement:
    options = [f"--train.batch_size={BATCH}", f"--log.every={LOG_EVERY}", "--log.wandb=offline", "--out=run"]
    command = [sys.executable, "-m", "normzoo", "train", "--config", *FAMILIES[family], *options]
    result = measure(command, "run/metrics.jsonl", WARM_STEPS, args.seconds)
    print(f"  {family}, normzoo: {result.images_per_second:.0f} images/s", flush=True)
    return result


def compare(family: str, args: argparse.Namespace, rate: float) -> list[list[str]]:
    defaults = run_peer(family, [], args)
    best = choose_flags(peer_flags(family), lambda flags: run_peer(family, flags, args).images_per_second)
    # Measured afresh and in turn, because the search's winner is partly luck and the machine drifts.
    ours, theirs = zip(
        *((run_normzoo(family, args), run_peer(family, best, args)) for _ in range(args.repeats)), strict=True
    )
    config, *overrides = FAMILIES[family]
    flops = 3 * resolve(*load_config(config, overrides)).flops_per_image
    our_speed = statistics.median(result.images_per_second for result in ours)
    rows = []
    for name, results in (("normzoo", ours), (f"peer {' '.join(best)}", theirs), ("peer at its defaults", [defaults])):
        speeds = [result.images_per_second for result in results]
        median = Measurement(*map(statistics.median, zip(*results, strict=True)))
        speed = median.images_per_second
        rows.append([
            *(family, name, f"{speed:.0f} ({min(speeds):.0f} to {max(speeds):.0f})", f"{our_speed / speed:.2f}"),
            *(f"{flops * speed / rate:.0%}", f"{median.megabytes:.0f}"),
            f"{median.start_seconds:.0f}", f"{results[0].compile_seconds:.0f}, then {results[-1].compile_seconds:.0f}",
        ])  # fmt: skip
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timm", type=Path, help="a checkout of timm; not needed for DiT")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seconds", type=float, default=15, help="of steady training in each measurement")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.families != ["DiT"] and not (args.timm and (args.timm / "train.py").is_file()):
        parser.error("--timm must name a checkout of timm, with its train.py")
    if not Path(os.environ.get("NORMZOO_DATA", "."), "cifar-10-batches-py").absolute().is_dir():
        parser.error("NORMZOO_DATA must name the folder that holds cifar-10-batches-py")
    os.environ["NORMZOO_DATA"] = str(Path(os.environ.get("NORMZOO_DATA", ".")).absolute())
    if hardware.device_type() != "cpu":
        parser.error("this is for a CPU: use benchmark_gpu.py, or set CUDA_VISIBLE_DEVICES to nothing")
    hardware.use_machine(hardware.choose_threads())
    rate = matrix_product_rate(hardware.choose_precision("auto"))
    print(f"Matrix products: {rate / 1e9:,.0f} GFLOP/s in {hardware.choose_precision('auto')}", flush=True)
    header = ["model", "trainer", "images/s", "normzoo's ratio", "of the products' rate", "peak MB"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for family in args.families:
            print(text_table([*header, "first step, s", "compiling, s"], compare(family, args, rate)), flush=True)


if __name__ == "__main__":
    main()
