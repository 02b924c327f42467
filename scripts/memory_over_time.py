"""The resident memory of a training run and its child processes, in each tenth of the run.

python scripts/memory_over_time.py --config quickstart.yaml --train.epochs=300
"""

import contextlib
import json
import sys
import time

import psutil
from measuring import last_step, megabytes, running


def main() -> None:
    readings: dict[int, float] = {}
    command = [sys.executable, "-m", "normzoo", "train", *sys.argv[1:], "--out=run", "--log.report=off"]
    with running(command) as (process, folder):
        while process.poll() is None:
            with contextlib.suppress(OSError, IndexError, psutil.Error):  # it has just ended
                readings.setdefault(last_step(folder / "run/metrics.jsonl") or 0, megabytes(process, "VmRSS"))
            time.sleep(0.5)
        if process.returncode:
            sys.exit((folder / "output.txt").read_text())
        steps = json.loads((folder / "run/summary.json").read_text())["steps"]
    for tenth in range(10):
        values = [value for step, value in readings.items() if tenth * steps <= 10 * step < (tenth + 1) * steps]
        print(f"up to step {(tenth + 1) * steps // 10:7,}: {max(values, default=float('nan')):.0f} MB")


if __name__ == "__main__":
    main()
