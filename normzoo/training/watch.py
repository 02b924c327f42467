"""The trainer's use of the stability instruments: probing, deciding when a run has failed, and saying why."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..config.schema import MonitorConfig
from ..stability import outcome
from ..stability.history import History
from ..stability.monitor import PROBE_IMAGES, Monitor, by_block
from ..stability.outcome import Failure
from ..stability.postmortem import Finding, crossed_limits, loss_jump, trace_non_finite, write_post_mortem
from ..stability.probes import find_blocks
from ..tasks.base import Examples
from .learner import Learner, Update
from .schedule import Schedule

SHARPNESS_IMAGES = 64
JUMP_FACTOR = 3  # a loss this far above the recent mean is probed at once


class Watch:
    def __init__(self, learner: Learner, config: MonitorConfig, schedule: Schedule) -> None:
        self.learner = learner
        self.config = config
        self.prior = learner.prior
        self.warmup_steps = schedule.warmup_steps
        self.history = History.for_run(schedule.steps)
        self.warnings: dict[str, Finding] = {}
        self.stream_sizes: dict[int, float] = {}  # at the last probe
        self.exploded_steps = 0  # in a row
        self.stalled_steps = 0  # in a row, after the warmup, with a loss no better than the prior's
        # Also when it is switched off, for the one probe of a post-mortem.
        self.monitor = Monitor(
            learner.model,
            learner.optimizer,
            config.every or 1,
            total_steps=schedule.steps,
            warmup_steps=schedule.warmup_steps,
            blocks=find_blocks(learner.model) or [""],  # a model without blocks is watched as one
        )
        if not config.every:
            self.monitor.close()

    def observe(self, step: int, update: Update, examples: Examples) -> dict[str, float]:
        """Takes in a finite update. Returns the probes, if they are due."""
        history = self.history
        # Near zero a loss triples for no reason, so a jump must also undo much of the progress.
        has_jumped = history.steps > 0 and update.loss > max(JUMP_FACTOR * history.recent_loss, history.first_loss / 2)
        history.add(update.loss, update.prior_loss, update.grad_norm, update.was_clipped)
        is_exploded = update.loss > outcome.EXPLODED_FACTOR * outcome.starting_loss(history, self.prior)
        self.exploded_steps = self.exploded_steps + 1 if is_exploded else 0
        is_stalled = step > self.warmup_steps and not outcome.trains_better_than(self.prior, history)
        self.stalled_steps = self.stalled_steps + 1 if is_stalled else 0
        if not self.config.every:
            return {}

        force = has_jumped and "train/loss" not in self.warnings
        if not (force or self.monitor.is_due(step)):
            return self.monitor.step()  # which only counts

        inputs = [
            self._first_rows(torch.cat(parts), PROBE_IMAGES) for parts in zip(*self.learner.last_inputs, strict=True)
        ]
        with self.learner.accelerator.autocast():
            metrics = self.monitor.step(*inputs, force=force)
        self._note_warnings(step, metrics)
        if has_jumped:
            jump = loss_jump(step, update.loss, self.stream_sizes, metrics, self.monitor.block_names)
            self.warnings.setdefault("train/loss", jump)
        self.stream_sizes = by_block(metrics, "stream_rms")
        if self.config.sharpness:
            few = {name: self._first_rows(values, SHARPNESS_IMAGES) for name, values in examples.items()}
            metrics |= self.monitor.sharpness(lambda: self.learner.task.loss(self.learner.model, few))
        return metrics

    def _first_rows(self, own_rows: Tensor, count: int) -> Tensor:
        """Of the global batch, so that probes do not depend on how it is split."""
        return self.learner.ranks.gather(own_rows[:count])[:count]

    def _passes_of_all_ranks(self) -> Iterator[tuple[Tensor, ...]]:
        ranks = self.learner.ranks
        for inputs in self.learner.last_inputs:
            yield from zip(*(ranks.gather(values).chunk(ranks.count) for values in inputs), strict=True)

    def _note_warnings(self, step: int, metrics: Mapping[str, float]) -> None:
        crossed = crossed_limits(step, metrics, self.monitor.block_names)
        if self.history.is_healthy:  # what has passed without harm is no cause of a later failure
            self.warnings = {probe: finding for probe, finding in self.warnings.items() if probe in crossed}
        self.warnings |= {probe: finding for probe, finding in crossed.items() if probe not in self.warnings}

    @property
    def suspects_collapse(self) -> bool:
        """Whether to validate now, and stop if the run has collapsed."""
        patience = self.config.stop_collapsed_after
        return bool(patience and self.stalled_steps and self.stalled_steps % patience == 0)

    def verdict(self, scores: Mapping[str, float], is_last_step: bool) -> Failure | None:
        if self.exploded_steps >= outcome.EXPLODED_STEPS:
            times = f"{outcome.EXPLODED_FACTOR} times its starting value"
            return Failure("diverged", f"the loss has been over {times} for {self.exploded_steps} steps")
        if not is_last_step and not self.suspects_collapse:
            return None
        failure = outcome.judge(self.history, self.prior, scores)
        return failure if is_last_step or (failure and failure.status == "collapsed") else None

    def post_mortem(self, step: int, failure: Failure, loss: float, checkpoint: str | None) -> dict[str, Any]:
        origin = None
        for inputs in self._passes_of_all_ranks():
            with self.learner.accelerator.autocast():
                metrics = self.monitor.measure(*inputs) | {"train/loss": loss}
            self._note_warnings(step, metrics)
            origin = origin or trace_non_finite(step, metrics, self.monitor.block_names)
        warnings, config = list(self.warnings.values()), self.learner.config.flat()
        return write_post_mortem(step, failure.reason, origin, warnings, checkpoint, config)

    def state(self) -> dict[str, Any]:
        counts = {"exploded_steps": self.exploded_steps, "stalled_steps": self.stalled_steps}
        return {"history": self.history.state(), "warnings": self.warnings, "stream_sizes": self.stream_sizes, **counts}

    def load(self, state: dict[str, Any]) -> None:
        self.history, self.warnings = History.from_state(state["history"], self.prior.train_loss), state["warnings"]
        self.exploded_steps, self.stalled_steps = state["exploded_steps"], state["stalled_steps"]
        self.stream_sizes = state["stream_sizes"]
        self.monitor.steps_taken = self.history.steps
