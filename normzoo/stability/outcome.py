"""Tells a completed run from one that diverged or collapsed. docs/stability.md states the rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

from scipy.special import stdtrit
from torch import Tensor

from ..runs import migrations
from .history import History

EXPLODED_FACTOR = 10  # of the starting loss, for EXPLODED_STEPS in a row: the run is stopped
EXPLODED_STEPS = 100
ENDED_EXPLODED_FACTOR = 3  # of the starting loss, at the end of the run
MARGIN = 0.01  # the least share by which a loss must be below the prior's
CONFIDENCE = 0.999  # that such a gain is not noise
MIN_STEPS_TO_COLLAPSE = 50
MAX_FINAL_SKIPS = 5  # of fp16's loss scaler in a row; an ordinary overflow takes one or two


@dataclass(frozen=True)
class Prior:
    """How well a model does that has learned nothing from its input."""

    name: str
    train_loss: float  # as expected over the training set
    batch_loss: Callable[[dict[str, Tensor]], Tensor]  # on one batch of training examples
    score: str  # the validation score that `val_losses` are on the scale of
    val_losses: Tensor  # for each validation image
    chance_top1: float | None = None  # an accuracy that guessing does not reach

    @property
    def val_loss(self) -> float:
        return self.val_losses.mean().item()


class Failure(NamedTuple):
    status: Literal["diverged", "collapsed"]
    reason: str

    @classmethod
    def not_finite(cls, loss: float) -> "Failure":
        return cls("diverged", f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite")


def is_unstable(has_failed: bool, beats_prior: bool, lower_lr_learned: bool) -> bool:
    """Returns whether a learning rate is too high. This is the one meaning of "stable".

    A run that blew up and is still recovering ends as `completed`, as a slow start does. Lower lrs tell which.
    """
    return has_failed or (lower_lr_learned and not beats_prior)


def is_clear_gain(gain: float, standard_error: float, count: int, prior_loss: float) -> bool:
    """Returns whether the mean of `count` gains over the prior is both large enough and beyond their noise."""
    return bool(count > 1 and gain > MARGIN * prior_loss and gain > stdtrit(count - 1, CONFIDENCE) * standard_error)


def are_clear_gains(gains: Sequence[float], prior_loss: float) -> bool:
    """Returns `is_clear_gain` of each batch's gain: the prior's loss on it less the model's."""
    if (count := len(gains)) < 2:
        return False
    mean = fmean(gains)
    return is_clear_gain(mean, math.dist(gains, [mean] * count) / math.sqrt(count * (count - 1)), count, prior_loss)


def _best(scores: Mapping[str, float], name: str, choose: Callable[[list[float]], float]) -> float:
    return choose([scores[key] for key in (f"val/{name}", f"val_raw/{name}") if key in scores] or [math.nan])


class FailureDetector:
    """Decides, from each finite update and the validation scores, whether a run has diverged or collapsed."""

    def __init__(self, prior: Prior, steps: int, warmup_steps: int = 0, patience: int | None = None) -> None:
        """Starts with no history. `patience` is `monitor.stop_collapsed_after`."""
        self.prior = prior
        self.history = History.for_run(steps)
        self.has_jumped = False  # at the last update
        self._warmup_steps = warmup_steps
        self._patience = patience
        self._exploded_steps = 0  # in a row
        self._stalled_steps = 0  # in a row, after the warmup, without a clear gain over the prior

    def add(self, loss: float, prior_loss: float, grad_norm: float, was_clipped: bool) -> None:
        self.has_jumped = self.history.is_jump(loss)
        self.history.add(loss, prior_loss, grad_norm, was_clipped)
        self._exploded_steps = self._exploded_steps + 1 if loss > EXPLODED_FACTOR * self._starting_loss else 0
        is_stalled = self.history.steps > self._warmup_steps and not self._trains_better_than_prior()
        self._stalled_steps = self._stalled_steps + 1 if is_stalled else 0

    @property
    def _starting_loss(self) -> float:
        # A pretrained model may start far below the prior, and falling back to that is a collapse.
        return max(self.history.first_loss, self.prior.train_loss)

    @property
    def _is_at_end(self) -> bool:
        return self.history.steps == self.history.total_steps

    @property
    def needs_scores(self) -> bool:
        """Whether the next verdict could be a collapse: the run is at its end, or has stalled for too long."""
        return self._is_at_end or bool(
            self._patience and self._stalled_steps and self._stalled_steps % self._patience == 0
        )

    @property
    def steps_without_verdict(self) -> int:
        """How many of the next updates can neither fail nor need scores, as long as they are finite."""
        limits = [self.history.total_steps - self.history.steps, EXPLODED_STEPS - self._exploded_steps]
        if self._patience:
            limits.append(self._patience - self._stalled_steps % self._patience)
        return max(0, min(limits) - 1)

    def _trains_better_than_prior(self) -> bool:
        return are_clear_gains(self.history.recent_gains, self.prior.train_loss)

    def beats_prior(self, scores: Mapping[str, float]) -> bool:
        """Returns whether it does on either split: overfitting is no collapse, nor is a moving average that lags."""
        prior = self.prior
        validates_better = (
            is_clear_gain(scores[key], scores[f"{key}_se"], len(prior.val_losses), prior.val_loss)
            for key in ("val/gain", "val_raw/gain")
            if key in scores
        )
        is_accurate = prior.chance_top1 is not None and _best(scores, "top1", max) > prior.chance_top1
        return self._trains_better_than_prior() or any(validates_better) or is_accurate

    def verdict(self, scores: Mapping[str, float]) -> Failure | None:
        """Returns the run's failure as of the last update, given that update's validation scores if it had any."""
        if not math.isfinite(scores.get("val/loss", 0.0)):
            return Failure("diverged", "the validation loss is not finite")
        if self._exploded_steps >= EXPLODED_STEPS:
            times = f"{EXPLODED_FACTOR} times its starting value"
            return Failure("diverged", f"the loss has been over {times} for {self._exploded_steps} steps")
        if not self.needs_scores:
            return None
        if divergence := self._final_divergence(scores):
            return divergence if self._is_at_end else None  # it may yet recover
        return self._collapse(scores)

    def _final_divergence(self, scores: Mapping[str, float]) -> Failure | None:
        history, loss = self.history, self.history.recent_loss
        if min(loss, _best(scores, "loss", min)) > ENDED_EXPLODED_FACTOR * self._starting_loss:
            return Failure("diverged", f"the loss exploded, from {history.first_loss:.3g} to {loss:.3g}")
        if history.skipped_in_a_row >= min(history.steps, MAX_FINAL_SKIPS):
            return Failure("diverged", f"the gradient was not finite in the last {history.skipped_in_a_row} steps")
        return None

    def _collapse(self, scores: Mapping[str, float]) -> Failure | None:
        history, prior = self.history, self.prior
        is_on_its_way = history.is_still_falling and fmean(history.recent_gains) < -0.05 * prior.train_loss
        if history.steps < MIN_STEPS_TO_COLLAPSE or is_on_its_way or self.beats_prior(scores):
            return None
        reached = f"the validation {prior.score}, {_best(scores, prior.score, min):.4g},"
        return Failure("collapsed", f"{reached} is not clearly below {prior.name} ({prior.val_loss:.4g})")

    def state(self) -> dict[str, Any]:
        counts = {"exploded_steps": self._exploded_steps, "stalled_steps": self._stalled_steps}
        return {"history": self.history.state(), **counts}

    def load(self, state: Mapping[str, Any]) -> None:
        self.history = History.from_state(migrations.history(state["history"], self.prior.train_loss))
        self._exploded_steps, self._stalled_steps = state["exploded_steps"], state["stalled_steps"]
