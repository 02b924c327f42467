"""What the benchmarks share: their models, and watching a training process from outside. Linux only."""

import contextlib
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

BATCH = 128
PEERS = Path(__file__).absolute().parent / "peers"
_TOKENS = ["--model.patch_size=4", "--model.depth=6", "--model.embed_dim=192"]
FAMILIES = {
    "ViT": ["cifar10.yaml", "--model.name=vit_tiny_patch16_224_nz", *_TOKENS],
    "CaiT": ["cifar10.yaml", "--model.name=cait_xxs24_224_nz", *_TOKENS],
    "ConvNeXt": ["cifar10.yaml", "--model.name=convnext_atto_nz", "--model.patch_size=2"],
    "DiT": ["dit_cifar10.yaml", "--model.num_heads=3", *_TOKENS],
}
# As cifar10.yaml, but for its shift, which timm lacks.
TIMM_AUGMENTATION = "--smoothing 0.1 --aa rand-m9-inc1 --mixup 0.8 --cutmix 1 --reprob 0.25 --remode pixel"
_STEP = re.compile(rb'(?:"step": |^step |Train: (\d+) \[ *)(\d+)(?:/(\d+))?', re.MULTILINE)


class Measurement(NamedTuple):
    images_per_second: float
    megabytes: float
    start_seconds: float  # until the first step has ended
    compile_seconds: float  # what the next steps took beyond their steady time


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[tuple[psutil.Popen, Path]]:
    """In a temporary folder. It, and all that it has started, are killed at the end."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output.txt").open("wb") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=output, start_new_session=True)
        try:
            yield process, Path(folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def peer_command(checkout: Path | None, options: str, flags: Sequence[str]) -> list[str]:
    """Returns that of timm's train.py, or without a checkout that of diffusers' DiT. A flag may be NAME=value."""
    program = [str(PEERS / "diffusers_train.py")]
    if checkout is not None:
        program = [str(PEERS / "timm_train.py"), str(checkout.absolute()), "--data-dir", os.environ["NORMZOO_DATA"]]
    settings = [flag for flag in flags if not flag.startswith("--")]
    words = " ".join([options, *(flag for flag in flags if flag not in settings)]).split()
    return ["env", *settings, sys.executable, *program, *words]


def last_step(log: Path) -> int | None:
    steps = _STEP.findall(log.read_bytes()) if log.exists() else []
    if not steps:
        return None
    epoch, step, steps_per_epoch = (int(number or 0) for number in steps[-1])  # timm counts within an epoch
    return epoch * steps_per_epoch + step


def megabytes(process: psutil.Process, field: str) -> float:
    """The process's `VmRSS`, or its peak `VmHWM`, and what its children hold of their own."""
    total = 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition(f"{field}:")[2].split()[0])
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total / 1e6


def measure(command: Sequence[str], log: str, warm_steps: int, seconds: float) -> Measurement:
    """Times whole steps for `seconds` or more, after `warm_steps`. `log` is the file that gives the step."""
    started = time.monotonic()
    times: dict[int, float] = {}
    with running(command) as (process, folder):
        steady: list[int] = []
        while not steady or times[steady[-1]] - times[steady[0]] < seconds:
            if process.poll() is not None:
                raise subprocess.SubprocessError((folder / "output.txt").read_text()[-2000:])
            if (step := last_step(folder / log)) is not None and step not in times:
                times[step] = time.monotonic()
                steady += [step] * (step >= warm_steps)
            time.sleep(0.05)
        memory = megabytes(process, "VmHWM")
    first, step_seconds = min(times), (times[steady[-1]] - times[steady[0]]) / (steady[-1] - steady[0])
    extra = times[steady[0]] - times[first] - (steady[0] - first) * step_seconds
    return Measurement(BATCH / step_seconds, memory, times[first] - started, max(0.0, extra))


def matrix_product_rate(precision: str) -> float:
    """Returns the best of several large products, in FLOP/s."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    size, device = (8192, "cuda") if torch.cuda.is_available() else (2048, "cpu")
    matrix, best = torch.randn(size, size, dtype=dtype, device=device), 0.0
    for _ in range(20):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def choose_flags(flags: Sequence[str], speed: Callable[[list[str]], float], turns: int = 3) -> list[str]:
    """Returns the flags that help, each tried on top of those before it.

    A flag is timed in pairs of runs with and without it, in alternating order, and the median ratio decides. So neither
    drift nor one noisy moment can drop it. A flag with which the program fails is left out.
    """
    chosen: list[str] = []
    for flag in flags:
        ratios = []
        try:
            for turn in range(turns):
                speeds = {is_on: speed(chosen + [flag] * is_on) for is_on in (turn % 2 == 0, turn % 2 == 1)}
                ratios.append(speeds[True] / speeds[False])
        except subprocess.SubprocessError as error:
            print(f"  {flag}: failed with {str(error).splitlines()[-1:]}", flush=True)
            continue
        if statistics.median(ratios) > 1:
            chosen.append(flag)
    return chosen
