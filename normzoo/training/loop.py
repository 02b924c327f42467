"""The training loop: update, validate, log, checkpoint."""

import contextlib
import copy
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..data.batches import EvalBatches, TrainBatches
from ..data.dataset import Data
from ..tasks import create_task
from ..terminal import say
from . import hardware
from .checkpoints import save_checkpoint
from .evaluation import evaluate
from .learner import Learner
from .progress import TrainingProgress
from .resolve import Plan
from .run_folder import RunFolder
from .schedule import create_schedule
from .tracking import Tracker

_VALIDATIONS_PER_RUN = 5


class Loop:
    def __init__(self, plan: Plan, data: Data, model: nn.Module, accelerator: Accelerator, folder: RunFolder) -> None:
        self.config = config = plan.config
        self.accelerator = accelerator
        self.folder = folder
        self.schedule = create_schedule(config, len(data.train))
        self.task = create_task(config, plan.inputs, model)
        # A plain copy, without autocast, compilation or DDP, is what is validated and exported.
        self.plain_model = copy.deepcopy(model).to(accelerator.device).eval()
        self.learner = Learner(model, self.task, config, accelerator)

        share, rank = config.train.batch_size // accelerator.num_processes, accelerator.process_index
        rows = slice(rank * share, (rank + 1) * share)
        self.batches = TrainBatches(data.train, plan.inputs, config.augment, config.seed, config.train.batch_size, rows)
        self.val_batches = EvalBatches(data.val, plan.inputs, share // config.train.accumulation)
        self.workers = hardware.choose_workers(config.data.workers, data.is_streamed)
        self.eval_every = config.train.eval_every or max(
            self.schedule.steps_per_epoch, math.ceil(self.schedule.steps / _VALIDATIONS_PER_RUN)
        )
        self.progress = TrainingProgress(
            self.schedule.steps,
            config.train.batch_size,
            accelerator.device.type == "cpu",
            accelerator.is_main_process,
        )
        self.step = 0
        self.results: dict[str, float] = {}  # the latest of each metric
        self._checkpoint_time = time.monotonic()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.learner.load(checkpoint)
        self.step, self.results = checkpoint["step"], checkpoint["results"]

    def run(self, tracker: Tracker | None) -> str:
        """Trains to the end, or until it cannot go on. Returns the run's status."""
        config, total = self.config, self.schedule.steps
        steps = range(self.step + 1, total + 1)
        batches = self.batches.load(steps, self.workers, self.accelerator.device)
        with self.progress, _stop_requests() as stop:
            for step in steps:
                is_typical = step > steps.start and not self.learner.compiles_at(step)
                if self.learner.compiles_at(step):
                    say("Compiling the model, which can take a minute. --train.compile=false skips this.")
                started = time.perf_counter()
                lr = self.schedule.lr(step)
                update = self.learner.update(step, self.task.examples(next(batches), self.batches.draws(step)), lr)
                self.step = step
                self.progress.advance(step, update.loss, time.perf_counter() - started if is_typical else None)

                metrics = {"train/loss": update.loss, "train/grad_norm": update.grad_norm, "lr": lr}
                validates = update.is_finite and (step % self.eval_every == 0 or step == total)
                if validates:
                    metrics |= self._validate()
                diverged = not (update.is_finite and math.isfinite(metrics.get("val/loss", 0.0)))
                if step == 1 or step % config.log.every == 0 or validates or diverged:
                    self._log(metrics, tracker, with_samples=validates and not diverged)
                if diverged:
                    self._validate_initial_weights()
                    self.results = {key: value for key, value in self.results.items() if not _is_score(key)}
                    return "diverged"

                stopping = step < total and bool(self._sum_over_ranks(torch.tensor(float(stop.is_set()))))
                is_overdue = time.monotonic() - self._checkpoint_time > 60 * config.train.checkpoint_minutes
                if step % config.train.checkpoint_every == 0 or step == total or stopping or is_overdue:
                    self._checkpoint()
                if stopping:
                    return "interrupted"
        return "completed"

    def final_model(self) -> nn.Module:
        """The weights that `val/*` describes: the moving average if there is one."""
        ema = self.learner.ema
        self.plain_model.load_state_dict(self.learner.model.state_dict() if ema is None else ema.state)
        return self.plain_model

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self.accelerator.num_processes == 1:
            return values
        return self.accelerator.reduce(values.to(self.accelerator.device), "sum").cpu()

    def _scores(self, model: nn.Module, prefix: str) -> dict[str, float]:
        share = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        scores = evaluate(model, self.task, self.val_batches, self.workers, share, self._sum_over_ranks)
        return {f"{prefix}/{name}": value for name, value in scores.items()}

    def _validate_initial_weights(self) -> None:
        # Put off until the first validation, so that a slow run shows its speed at once.
        # Until then `plain_model` holds the initial weights, on resume too.
        if "val/loss_init" not in self.results:
            self.results["val/loss_init"] = self._scores(self.plain_model, "val")["val/loss"]

    def _validate(self) -> dict[str, float]:
        self.progress.activity(f"step {self.step}/{self.schedule.steps}  validating")
        self._validate_initial_weights()
        scores: dict[str, float] = {}
        if self.learner.ema is not None:
            self.plain_model.load_state_dict(self.learner.model.state_dict())
            scores = self._scores(self.plain_model, "val_raw")
        scores = self._scores(self.final_model(), "val") | scores
        shown = "  ".join(f"{key} {value:.4f}" for key, value in scores.items() if not key.endswith("top5"))
        say(f"step {self.step}/{self.schedule.steps}  {shown}")
        return scores

    def _log(self, metrics: dict[str, float], tracker: Tracker | None, with_samples: bool) -> None:
        self.results |= metrics
        if tracker is None:  # not the first rank
            return
        picture = None
        if with_samples:
            picture = self.task.draw_samples(self.plain_model, self.folder.samples / f"step-{self.step:08}.png")
        line = {"step": self.step, "epoch": self.step / self.schedule.steps_per_epoch, **metrics}
        self.folder.log(line)
        tracker.log(line, picture)

    def _checkpoint(self) -> None:
        if self.accelerator.is_main_process:
            state = {"step": self.step, "results": self.results, **self.learner.state()}
            save_checkpoint(self.folder.checkpoints, state, self.config.train.keep_checkpoints)
        self._checkpoint_time = time.monotonic()


def _is_score(key: str) -> bool:
    return key.startswith("val") and key != "val/loss_init"


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C ask for a stop after this update. A second Ctrl-C stops at once."""
    requested = threading.Event()
    interrupts = 0

    def request(number: int, frame: Any) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT  # under the launcher, one Ctrl-C also arrives as SIGTERM
        if interrupts > 1:
            raise KeyboardInterrupt
        requested.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
