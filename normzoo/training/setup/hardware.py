"""Chooses threads, precision and compilation for this machine."""

import contextlib
import ctypes
import importlib.metadata
import math
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ...config.schema import TrainConfig
from ...errors import SettingError
from ...internals import cpu_has_fast_bf16
from ...version import __version__

# Forward-pass FLOPs of a whole run above which compiling repays its minute or so.
COMPILE_ABOVE_FLOPS = {"cpu": 1.5e13, "cuda": 3e15}
GRAPH_DEVICES = ("cuda",)
_CPU_FP32_FACTOR = 4  # there the matrix products are most of a step, and compiling saves only a twentieth
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # glibc's mallopt parameters


def device_type() -> str:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return "cpu"
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def gpu_count() -> int:
    return torch.cuda.device_count() if device_type() == "cuda" else 0


def gpu_names() -> list[str]:
    """Returns the GPUs as CUDA_VISIBLE_DEVICES spells them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else list(map(str, range(gpu_count()))))[: gpu_count()]


def least_gpu_memory() -> int:
    """Returns the bytes of the smallest GPU."""
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count()))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def cores_per_process() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" where it has none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def choose_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # If the user has not set it, the launchers set it to 1, or with --cpu to the whole machine's cores.
    is_launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if asked.isdigit() and int(asked) > (1 if is_launched else 0):
        return min(int(asked), cores_per_process()) if is_launched else int(asked)
    return cores_per_process()


def choose_precision(asked: str) -> str:
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # also "no" when the user chose nothing
    if launcher != "no":
        if launcher not in ("bf16", "fp16") or asked not in ("auto", launcher):
            raise SettingError("train.precision", f"it is {asked}, but the launcher asks for {launcher}")
        asked = launcher
    device = device_type()
    if asked == "fp16" and device == "cpu":
        raise SettingError("train.precision", "fp16 needs a GPU: on a CPU, Accelerate would run fp32. Use bf16")
    if asked != "auto":
        return asked
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device == "cpu" and has_fast_bf16() else "fp32"


def has_fast_bf16() -> bool:
    return cpu_has_fast_bf16()


def can_compile() -> bool:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return device_type() in COMPILE_ABOVE_FLOPS and any(map(shutil.which, compilers))


def compiling_pays(forward_flops: float, precision: str) -> bool:
    factor = _CPU_FP32_FACTOR if (device_type(), precision) == ("cpu", "fp32") else 1
    return can_compile() and forward_flops > factor * COMPILE_ABOVE_FLOPS[device_type()]


def obstacle_to_graphs(config: TrainConfig) -> str | None:
    """Returns why a run with a resolved precision cannot use a CUDA graph, if it cannot."""
    if device_type() not in GRAPH_DEVICES:
        return "a CUDA graph needs a CUDA device"
    if world_size() > 1:
        return "a CUDA graph is for one process, and this run has several"
    if config.precision == "fp16":
        return "fp16's loss scaler cannot run in a CUDA graph. Use bf16 or fp32"
    if config.grad_checkpointing:
        return "train.grad_checkpointing resets the generator from the host, which a CUDA graph would not repeat"
    return None


def use_machine(threads: int) -> torch.device:
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    keep_freed_memory(True)
    return torch.device(device_type())


def keep_freed_memory(keep: bool) -> None:
    """Stops glibc from unmapping each large tensor when it is freed: every step would fault the pages back in."""
    if device_type() == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Its settings cannot be read. The second values are where its own tuning ends once it has seen large blocks.
        mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 64 << 20)


@contextlib.contextmanager
def tensor_float32(device: torch.device) -> Iterator[None]:
    """Lets CUDA's fp32 matrix products round their inputs to 10 bits, as its convolutions do by default."""
    matmul = torch.backends.cuda.matmul
    # torch 2.9 adds a second switch, and the first cannot be read once a user has set that.
    switch, on = ("fp32_precision", "tf32") if torch.__version__ >= "2.9" else ("allow_tf32", True)
    previous = getattr(matmul, switch)
    if device.type != "cuda" or previous == on:
        yield
        return
    matmul.allow_tf32 = True  # sets both switches, and the compiler reads both
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        setattr(matmul, switch, previous)


def environment(accelerator: Accelerator) -> dict[str, Any]:
    """Versions and hardware, for the summary."""
    name = platform.processor() or platform.machine()
    if accelerator.device.type == "cuda":
        name = torch.cuda.get_device_name(accelerator.device)
    else:
        with contextlib.suppress(OSError, IndexError):
            name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "timm", "accelerate", "numpy")}
    return {
        "versions": {"normzoo": __version__, "python": platform.python_version(), **libraries},
        "hardware": {
            "device": accelerator.device.type,
            "name": name,
            "processes": accelerator.num_processes,
            "threads": torch.get_num_threads(),
        },
    }
