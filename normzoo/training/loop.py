"""The training loop: update, validate, log, checkpoint."""

import contextlib
import copy
import math
import threading
import time
from typing import Any

from accelerate import Accelerator
from torch import nn

from ..data.batches import EvalBatches, TrainBatches
from ..data.dataset import Data
from ..files import flush_to_disk
from ..stability.outcome import Failure, objective
from ..tasks import create_task
from ..tasks.base import Examples
from ..terminal import say
from . import hardware
from .calibration import calibrate_norms
from .checkpoints import checkpoint_name, save_checkpoint
from .evaluation import gain_over_prior, mean_scores, score_images
from .learner import Learner, Update
from .progress import TrainingProgress
from .ranks import Ranks
from .resolve import Plan
from .run_folder import RunFolder
from .schedule import create_schedule
from .tracking import Tracker
from .watch import Watch

_VALIDATIONS_PER_RUN = 5
_SHOWN = ("/loss", "/top1", "/mse")


class Loop:
    def __init__(self, plan: Plan, data: Data, model: nn.Module, accelerator: Accelerator, folder: RunFolder) -> None:
        self.config = config = plan.config
        self.accelerator = accelerator
        self.folder = folder
        self.schedule = create_schedule(config, len(data.train))
        self.task = create_task(config, plan.inputs, model)
        # A plain copy, without autocast, compilation or DDP, is what is validated and exported.
        self.plain_model = copy.deepcopy(model).to(accelerator.device).eval()
        self.ranks = Ranks(accelerator)
        share, rank = config.train.batch_size // self.ranks.count, self.ranks.index
        rows = slice(rank * share, (rank + 1) * share)
        self.batches = TrainBatches(data.train, plan.inputs, config.augment, config.seed, config.train.batch_size, rows)
        self.val_batches = EvalBatches(data.val, plan.inputs, share // config.train.accumulation)
        self.prior = self.task.prior(data)
        self.learner = Learner(model, self.task, self.prior, config, accelerator, self.batches)
        self.watch = Watch(self.learner, config.monitor, self.schedule)
        self.workers = hardware.choose_workers(config.data.workers, data.is_streamed)
        self.eval_every = config.train.eval_every or max(
            self.schedule.steps_per_epoch, math.ceil(self.schedule.steps / _VALIDATIONS_PER_RUN)
        )
        self.progress = TrainingProgress(self.schedule.steps, config.train.batch_size, accelerator.device.type == "cpu")
        self.step = 0
        self.results: dict[str, float] = {}  # the latest of each metric
        self.post_mortem: dict[str, Any] | None = None
        self._last_good_step: int | None = None  # of a checkpoint
        self._logged_lines = 0
        self._start_time = self._checkpoint_time = time.monotonic()

    @property
    def seconds(self) -> float:
        """With the time before a resume, up to its checkpoint."""
        return time.monotonic() - self._start_time

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self._start_time = time.monotonic() - checkpoint["seconds"]
        self.learner.load(checkpoint)
        self.step, self.results = checkpoint["step"], checkpoint["results"]
        self.watch.load(checkpoint["watch"])
        self._last_good_step = checkpoint["last_good_step"]

    def start_metrics(self, lines: list[dict[str, Any]]) -> None:
        self.folder.write_metrics(lines)
        self._logged_lines = len(lines)

    def run(self, tracker: Tracker | None, stop: threading.Event) -> str:
        """Trains to the end, or until it cannot go on. Returns the run's status."""
        config, total = self.config, self.schedule.steps
        if self.step == total or self.watch.suspects_collapse:  # it was killed between its verdict and its summary
            self.results |= self._validate()
            if failure := self.watch.verdict(self.results, self.step == total):
                return self._fail(failure)
        steps = range(self.step + 1, total + 1)
        batches = self.batches.load(steps, self.workers, self.accelerator.device)
        with self.progress.line, contextlib.closing(batches):
            for step in steps:
                is_typical = step > steps.start and not self.learner.compiles_at(step)
                if self.learner.compiles_at(step):
                    say("Compiling the model, which can take a minute. --train.compile=false skips this.")
                started = time.perf_counter()
                examples = self.task.examples(self.ranks.all_do(batches.__next__), self.batches.draws(step))
                update = self.learner.update(step, examples, self.schedule.lr(step))
                self.progress.advance(step, update.loss, time.perf_counter() - started if is_typical else None)
                if failure := self._review(step, update, examples, tracker):
                    return self._fail(failure)

                is_overdue = time.monotonic() - self._checkpoint_time > 60 * config.train.checkpoint_minutes
                stopping, is_overdue = self.ranks.any(stop.is_set() and step < total, is_overdue)
                if step % config.train.checkpoint_every == 0 or step == total or stopping or is_overdue:
                    self._checkpoint()
                if stopping:
                    return "interrupted"
        return "completed"

    def _review(self, step: int, update: Update, examples: Examples, tracker: Tracker | None) -> Failure | None:
        """Probes, validates and logs after an update, as each is due."""
        metrics = {"train/loss": update.loss, "train/grad_norm": update.grad_norm, "lr": self.schedule.lr(step)}
        if not update.is_finite:
            self._checkpoint(before_failure=True)  # the update was not applied, so this is the state before it
            self.step = step
            self._log(metrics | self._objective("diverged", {}), tracker, with_samples=False)
            return Failure("diverged", f"the {'gradient' if math.isfinite(update.loss) else 'loss'} is not finite")

        self.step, is_last = step, step == self.schedule.steps
        probes = self.watch.observe(step, update, examples)
        validates = step % self.eval_every == 0 or is_last or self.watch.suspects_collapse
        scores = self._validate() if validates else {}
        failure = self.watch.verdict(scores, is_last)
        if not math.isfinite(scores.get("val/loss", 0.0)):
            failure = Failure("diverged", "the validation loss is not finite")
        if scores or failure:
            metrics |= self._objective(failure.status if failure else "completed", scores)
        if step == 1 or step % self.config.log.every == 0 or probes or scores or failure:
            metrics |= self.watch.history.metrics() | scores | probes
            self._log(metrics, tracker, with_samples=validates and not failure)
        return failure

    def _objective(self, status: str, scores: dict[str, float]) -> dict[str, float]:
        """Returns what a sweep would score if the run ended now. wandb's early termination reads it in the history."""
        self._validate_initial_weights()
        known = {"status": status, f"val/{self.prior.score}_prior": self.prior.val_loss, **self.results, **scores}
        return {"objective": objective(known) or 0.0}

    def _fail(self, failure: Failure) -> str:
        if failure.status == "collapsed":  # so that its model can be exported again
            self._checkpoint(may_be_good=False)
        if failure.status == "diverged":  # an earlier validation's scores must not pass for the result
            self.results = {key: value for key, value in self.results.items() if not _is_score(key)}
        good = self._last_good_step
        checkpoint = None if good is None else f"{self.folder.checkpoints.name}/{checkpoint_name(good)}"
        self.post_mortem = self.watch.post_mortem(self.step, failure, self.results["train/loss"], checkpoint)
        return failure.status

    def final_model(self) -> nn.Module:
        """The weights that `val/*` describes: the moving average if there is one."""
        self.plain_model.load_state_dict(self.learner.weights(averaged=True))
        return self.plain_model

    def _scores(self, model: nn.Module, prefix: str) -> dict[str, float]:
        share = slice(self.ranks.index, None, self.ranks.count)
        part = self.ranks.all_do(lambda: score_images(model, self.task, self.val_batches, self.workers, share))
        table = self.ranks.sum(part)
        scores = mean_scores(table, self.task) | gain_over_prior(table, self.task, self.prior)
        return {f"{prefix}/{name}": value for name, value in scores.items()}

    def _validate_initial_weights(self) -> None:
        # Put off until the first validation, so that a slow run shows its speed at once.
        # Until then `plain_model` holds the initial weights, on resume too.
        if "val/loss_init" not in self.results:
            (batch,) = self.batches.load([1], 0, self.accelerator.device)
            examples = self.task.examples(batch, self.batches.draws(1))
            calibrate_norms(self.plain_model, lambda: self.task.loss(self.plain_model, examples))
            self.results["val/loss_init"] = self._scores(self.plain_model, "val")["val/loss"]

    def _validate(self) -> dict[str, float]:
        self.progress.line.describe(f"step {self.step}/{self.schedule.steps}  validating")
        self._validate_initial_weights()
        scores: dict[str, float] = {}
        if self.learner.ema is not None:
            self.plain_model.load_state_dict(self.learner.weights())
            scores = self._scores(self.plain_model, "val_raw")
        scores = self._scores(self.final_model(), "val") | scores
        shown = "  ".join(f"{key} {value:.4f}" for key, value in scores.items() if key.endswith(_SHOWN))
        say(f"step {self.step}/{self.schedule.steps}  {shown}")
        return scores

    def _log(self, metrics: dict[str, float], tracker: Tracker | None, with_samples: bool) -> None:
        self.results |= {key: value for key, value in metrics.items() if not key.startswith("blocks/")}
        if tracker is None:  # not the first rank
            return
        picture = None
        if with_samples:
            picture = self.task.draw_samples(self.plain_model, self.folder.samples / f"step-{self.step:08}.png")
        line = {"step": self.step, "epoch": self.step / self.schedule.steps_per_epoch, **metrics}
        self.folder.log(line)
        self._logged_lines += 1
        tracker.log(line, picture)

    def _checkpoint(self, before_failure: bool = False, may_be_good: bool = True) -> None:
        state, is_good = self.learner.state(), may_be_good and self.watch.history.is_healthy
        if before_failure and is_good:  # its weights may be past saving, so it counts only if there is no better
            names = [name for name, _ in self.plain_model.named_parameters()]
            is_good = self._last_good_step is None and all(state["model"][name].isfinite().all() for name in names)
        if is_good:
            self._last_good_step = self.step
        state |= {"step": self.step, "last_good_step": self._last_good_step, "results": self.results}
        state |= {"watch": self.watch.state(), "seconds": self.seconds, "metric_lines": self._logged_lines}
        state["config"] = self.config.flat()

        def save() -> None:
            flush_to_disk(self.folder.metrics)  # a checkpoint must never be ahead of the metrics
            save_checkpoint(self.folder.checkpoints, state, self.config.train.keep_checkpoints)

        self.ranks.first_does(save)
        self._checkpoint_time = time.monotonic()


def _is_score(key: str) -> bool:
    return key.startswith("val") and key != "val/loss_init"
