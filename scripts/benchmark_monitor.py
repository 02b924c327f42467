"""What the monitor costs, at its default interval, in a run of 2,000 steps.

    python scripts/benchmark_monitor.py [--config NAME] [--key=value ...]

It times the monitor's own calls inside the run, because two runs of one config differ by more than it costs.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import normzoo
from normzoo.stability.outcome import FailureDetector
from normzoo.stability.prober import Prober
from normzoo.training.recording.probing import RunProbes

# Everything that the monitor adds: the optimiser's two hooks, then the probes and each step's bookkeeping.
TIMED = ((Prober, "_before_update"), (Prober, "_after_update"), (RunProbes, "probe"), (FailureDetector, "add"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="quickstart")
    args, overrides = parser.parse_known_args()
    durations: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            durations.append(time.perf_counter() - started)
            return result

        return call

    for owner, name in TIMED:
        setattr(owner, name, timed(getattr(owner, name)))
    with tempfile.TemporaryDirectory() as folder:
        fixed = ["--train.steps=2000", "--log.wandb=off", "--log.report=off", f"--out={folder}/run"]
        summary = normzoo.train(args.config, [*fixed, *overrides]).summary
    cost, total = sum(durations), summary["seconds"]
    print(f"The monitor took {cost:.2f} s of {total:.1f} s: {cost / (total - cost):.2%} on top of the rest of the run.")


if __name__ == "__main__":
    main()
