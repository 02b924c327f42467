"""Tries each family, precision and preset on the GPU, with compiling, CUDA graphs, resuming and a sweep.

python scripts/gpu_check.py [--out gpu-check.json]

It needs no network or data set, and ends within its minutes. Without a GPU it rehearses on the CPU, with no graphs.
"""

import argparse
import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import timm
import torch
from gpu_trials import CHECKS, ON_GPU
from measuring import running

import normzoo
from normzoo.training.setup import hardware

_BYTES_PER_GROUP = 3 << 30
_OUTPUT_TAIL = 2000


def run_group(group: str, deadline: float, threads: int) -> dict[str, dict[str, Any]]:
    """Runs it in a process of its own, so that a crash or a hang costs no other group."""
    results: dict[str, dict[str, Any]] = {name: {"status": "out of time"} for name in CHECKS[group]}
    if time.monotonic() > deadline:
        return results
    program = [sys.executable, str(Path(__file__).with_name("gpu_trials.py").absolute()), group]
    with running(["env", f"OMP_NUM_THREADS={threads}", "HF_HUB_OFFLINE=1", *program]) as (process, folder):
        with contextlib.suppress(psutil.TimeoutExpired):
            if code := process.wait(max(0.0, deadline - time.monotonic())):
                output = (folder / "output.txt").read_text(errors="replace")[-_OUTPUT_TAIL:]
                results = {
                    name: {"status": "failed", "error": f"exit code {code}", "trace": output} for name in results
                }
        lines = (folder / "results.jsonl").read_text().splitlines() if (folder / "results.jsonl").exists() else []
    return results | dict(map(json.loads, lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.5)
    args = parser.parse_args()
    started, cores = time.monotonic(), hardware.cores_per_process()
    at_a_time = max(1, min(cores, hardware.least_gpu_memory() // _BYTES_PER_GROUP) if ON_GPU else cores)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "cores": cores,
        "versions": {module.__name__: str(module.__version__) for module in (normzoo, torch, timm)},
        "results": {},
    }

    def record(group: str, results: dict[str, dict[str, Any]]) -> None:
        report["results"][group], report["seconds"] = results, round(time.monotonic() - started)
        args.out.write_text(json.dumps(report, indent=2))
        for name, result in results.items():
            print(f"{group}, {name}: {result['status']}  {result.get('error', '')}".rstrip(), flush=True)

    print(f"Checking on {report['device']}, for {args.minutes:g} minutes at most.", flush=True)
    args.out.write_text(json.dumps(report))  # now, so that a path that cannot be written costs no time
    deadline, threads = started + 60 * args.minutes, max(1, cores // at_a_time)
    with ThreadPoolExecutor(at_a_time) as pool:
        for group, results in zip(CHECKS, pool.map(lambda g: run_group(g, deadline, threads), CHECKS), strict=True):
            record(group, results)

    statuses = [result["status"] for results in report["results"].values() for result in results.values()]
    print(f"{statuses.count('passed')} of {len(statuses)} passed in {report['seconds']} s. Wrote {args.out}")
    return int(set(statuses) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
