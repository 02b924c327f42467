"""A model in training, without a folder: it can advance, evaluate, save and fork."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from ..config.schedule import Schedule
from ..data.dataset import Data
from ..runs.records import Checkpoint, Metrics
from ..stability.outcome import Failure, FailureDetector
from ..tasks.base import Examples
from .distributed.launcher import create_accelerator
from .setup.model import create_trainable_model
from .setup.resolve import Plan
from .state import TrainState
from .step import Update, update
from .updating.feed import Feed
from .updating.guards import StopFlag
from .validation import Validator

MAX_QUEUED_STEPS = 24  # the log, the progress line and a signal to several ranks wait for them


@dataclass(frozen=True)
class GivenLearningRates:
    lrs: Sequence[float]
    warmup_steps: int = 0

    @property
    def steps(self) -> int:
        return len(self.lrs)

    def lr(self, step: int) -> float:
        return self.lrs[step - 1]


class StepStats(NamedTuple):
    step: int  # from 1
    lr: float
    loss: float
    prior_loss: float  # on the same batch
    grad_norm: float  # before clipping
    is_finite: bool  # if not, the state is as it was before the step
    counts: Metrics  # of spikes, and of clipped and skipped steps, up to this one


class Trial:
    """Every rank must make each call. Use it in a `with` block, which ends its loader's workers."""

    def __init__(
        self, plan: Plan, data: Data, schedule: Schedule | GivenLearningRates, model: nn.Module | None = None
    ) -> None:
        config, accelerator = plan.config, create_accelerator(plan.config.train)
        if model is None:
            model = create_trainable_model(config, plan.source, plan.inputs, data.classes, data)
        plain_model, self.data, self.schedule = copy.deepcopy(model), data, schedule
        self.state = TrainState(plan, data, model, accelerator)
        self.validator = Validator(self.state, plain_model, data.val)
        patience = config.monitor.stop_collapsed_after
        self.detector = FailureDetector(self.state.prior, schedule.steps, schedule.warmup_steps, patience)
        self.feed = Feed(self.state, schedule.steps)
        self.failure: Failure | None = None
        self.scores: Metrics = {}  # of the last evaluation
        self._must_wait = True  # for the next step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.feed.close()

    @property
    def has_ended(self) -> bool:
        return self.failure is not None or self.state.step >= self.schedule.steps

    def advance(self, steps: int) -> list[StepStats]:
        """Trains for that many steps, or until it ends. It evaluates where a verdict needs that, as at its end."""
        until, taken = self.state.step + steps, list[StepStats]()
        while self.state.step < until and not self.has_ended:
            taken += self.take_stretch(lambda step: step <= until)
            if taken[-1].is_finite:
                self.failure = self.detector.verdict(self.evaluate() if self.detector.needs_scores else {})
        return taken

    def evaluate(self) -> Metrics:
        self.scores = self.validator.scores()
        return self.scores

    def save(self) -> Checkpoint:
        """Returns its state, unsharded. The tensors may be the live ones."""
        return Checkpoint(**self.state.checkpoint_fields(), watch=self.detector.state())

    def load(self, checkpoint: Checkpoint) -> None:
        self.state.load(checkpoint)
        self.detector.load(checkpoint.watch)
        self.detector.history.total_steps, self._must_wait = self.schedule.steps, True

    def fork(self, schedule: Schedule | GivenLearningRates) -> "Trial":
        """Returns a trial that goes on from this step by another schedule, and shares nothing with this one."""
        fork = Trial(self.state.plan, self.data, schedule, self.state.plan.meta_model("cpu", len(self.data.classes)))
        fork.load(copy.deepcopy(self.save()))
        return fork

    def take_stretch(self, may_queue: Callable[[int], bool], stops_at_jump: bool = False) -> list[StepStats]:
        """Takes one or more steps, with one read for all. The model and its gradients are the last step's.

        A step that `may_queue` refuses is taken alone, and so is one that sets the stop flag in a queue.
        """
        state, queued = self.state, list[Update]()
        if state.can_queue_steps and not self._must_wait:
            stop = StopFlag(state.device, state.spike_guard, self.detector.history if stops_at_jump else None)
            count = min(MAX_QUEUED_STEPS, self.detector.steps_without_verdict)
            while len(queued) < count and not state.is_compilation_due and may_queue(state.step + 1):
                queued.append(update(state, self.feed.next_or_nan(), self.schedule.lr(state.step + 1), stop))
        applied = self._read(queued, is_alone=False)
        self._must_wait = bool(applied) and len(applied) < len(queued)
        return applied or [self.take_step(state.ranks.all_do(self.feed.next))]

    def take_step(self, examples: Examples) -> StepStats:
        """Takes one step, and waits for it. If it is not finite, the trial has failed."""
        state = self.state
        stop = StopFlag(state.device, state.spike_guard, scaler=state.accelerator.scaler)
        (stats,) = self._read([update(state, examples, self.schedule.lr(state.step + 1), stop)], is_alone=True)
        return stats

    def _read(self, updates: list[Update], is_alone: bool) -> list[StepStats]:
        """Returns the steps that count, and takes the state back to the last of them."""
        state, steps = self.state, list[StepStats]()
        rows = torch.stack([each.results for each in updates]).tolist() if updates else []
        state.step -= len(updates)
        for each, (loss, prior_loss, grad_norm, is_finite, was_stopped) in zip(updates, rows, strict=True):
            if was_stopped:
                each.rewind()
                if not is_alone:
                    break
            step, counts = state.step + 1, Metrics()
            if is_finite:
                state.step = step
                was_clipped = not was_stopped and state.max_grad_norm < grad_norm < math.inf
                self.detector.add(loss, prior_loss, grad_norm, was_clipped)
                counts = self.detector.history.metrics()
            else:
                self.failure = Failure.not_finite(loss)
            if state.spike_guard is not None:
                if is_finite:
                    state.spike_guard.add(loss, grad_norm, bool(was_stopped))
                counts["train/skipped_spikes"] = state.spike_guard.skipped
            steps.append(StepStats(step, each.lr, loss, prior_loss, grad_norm, bool(is_finite), counts))
        return steps
