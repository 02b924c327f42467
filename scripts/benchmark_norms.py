"""The time of a step with each per-token norm, with and without a gate, against LayerNorm's. Also the input pipeline's.

NORMZOO_DATA=... python scripts/benchmark_norms.py [--families ViT ConvNeXt] [config overrides]

Each variant takes its steps in turn with LayerNorm's, in one process, so that the machine's drift cancels.
"""

import argparse
import statistics
import time

import torch
from measuring import BATCH, FAMILIES

from normzoo.config.loading import load_config
from normzoo.data.dataset import load_data
from normzoo.internals import dynamo_config
from normzoo.training import hardware
from normzoo.training.launcher import create_accelerator
from normzoo.training.model import create_trainable_model
from normzoo.training.resolve import resolve
from normzoo.training.state import TrainState
from normzoo.training.step import train_step

NORMS = ["rmsnorm", "scalenorm", "dyt", "derf", "actnorm", "affine"]
WARM_STEPS, PIPELINE_STEPS = 5, 64


class Trainer:
    def __init__(self, family: str, overrides: list[str]) -> None:
        name, *sizes = FAMILIES[family]
        plan = resolve(*load_config(name, [*sizes, f"--train.batch_size={BATCH}", *overrides]))
        data = load_data(plan.config.data)
        plan = plan.for_data(len(data.train))
        self.config = config = plan.config
        accelerator = create_accelerator(config.train)
        model = create_trainable_model(config, plan.source, plan.inputs, data.classes)
        self.state = TrainState(plan, data, model, accelerator)
        self.task, self.batches = self.state.task, self.state.batches
        self.state.compile_key = "the benchmark"  # or each model would drop the code of the last
        self.pipeline_seconds = self._time_pipeline(accelerator.device)
        for _ in range(WARM_STEPS):
            self.time_update()

    def _time_pipeline(self, device: torch.device) -> float:
        steps, started = range(1, PIPELINE_STEPS + 1), time.perf_counter()
        for step, batch in zip(
            steps, self.batches.load(steps, hardware.choose_workers(None, False), device), strict=True
        ):
            self.examples = self.task.examples(batch, self.batches.draws(step))
        return (time.perf_counter() - started) / PIPELINE_STEPS

    def time_update(self) -> float:
        started = time.perf_counter()
        if not train_step(self.state, self.examples, 1e-5).is_finite:
            raise RuntimeError("The loss is not finite, so the update was skipped.")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=["ViT"])
    parser.add_argument("--norms", nargs="*", default=NORMS)
    parser.add_argument("--gates", nargs="+", default=["none", "layerscale"])
    parser.add_argument("--steps", type=int, default=8)
    args, overrides = parser.parse_known_args()
    dynamo_config().recompile_limit = dynamo_config().accumulated_recompile_limit = 1000
    for family in args.families:
        base = Trainer(family, overrides)
        step = statistics.median(base.time_update() for _ in range(args.steps)) + base.pipeline_seconds
        print(
            f"{family}: a step takes {1e3 * step:.0f} ms, the input pipeline {base.pipeline_seconds / step:.1%} of it"
        )
        for norm in args.norms:
            for gate in args.gates:
                variant = Trainer(family, [*overrides, f"--model.norm={norm}", f"--model.gate={gate}"])
                ratio = statistics.median(variant.time_update() / base.time_update() for _ in range(args.steps))
                print(
                    f"  {norm}, gate {gate}{', compiled' * bool(variant.config.train.compile)}: {ratio:.3f}", flush=True
                )


if __name__ == "__main__":
    main()
