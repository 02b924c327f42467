"""The resident memory of a training run and its child processes, at each tenth of the run.

python scripts/memory_over_time.py --config quickstart.yaml --train.epochs=300
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def megabytes(process: psutil.Process) -> float:
    """Pages that are shared, as with a loader's workers, count once."""
    return sum(part.memory_full_info().pss for part in [process, *process.children(recursive=True)]) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "normzoo", "train", *sys.argv[1:], f"--out={folder}", "--log.report=off"]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        readings: dict[int, float] = {}
        while process.poll() is None:
            with contextlib.suppress(OSError, IndexError, psutil.Error):
                step = json.loads(Path(folder, "metrics.jsonl").read_text().split("\n")[-2])["step"]
                readings.setdefault(step, megabytes(process))
            time.sleep(0.5)
        steps = json.loads(Path(folder, "summary.json").read_text())["steps"]
    for tenth in range(10):
        values = [value for step, value in readings.items() if tenth * steps <= 10 * step < (tenth + 1) * steps]
        print(f"up to step {(tenth + 1) * steps // 10:7,}: {max(values, default=float('nan')):.0f} MB")


if __name__ == "__main__":
    main()
