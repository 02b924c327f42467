"""Tells a completed run from one that diverged or collapsed. docs/stability.md states the rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from scipy.special import stdtrit
from torch import Tensor

from .history import History

ENDED = ("completed", "diverged", "collapsed")  # the statuses that are results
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
    status: str
    reason: str


def starting_loss(history: History, prior: Prior) -> float:
    # A pretrained model may start far below the prior, and falling back to that is a collapse.
    return max(history.first_loss, prior.train_loss)


def is_clear_gain(gain: float, standard_error: float, count: int, prior_loss: float) -> bool:
    """Returns whether the mean of `count` gains over the prior is both large enough and beyond their noise."""
    return bool(count > 1 and gain > MARGIN * prior_loss and gain > stdtrit(count - 1, CONFIDENCE) * standard_error)


def are_clear_gains(gains: Sequence[float], prior_loss: float) -> bool:
    """As `is_clear_gain`, from each batch's gain: the prior's loss on it less the model's."""
    if (count := len(gains)) < 2:
        return False
    mean = fmean(gains)
    return is_clear_gain(mean, math.dist(gains, [mean] * count) / math.sqrt(count * (count - 1)), count, prior_loss)


def trains_better_than(prior: Prior, history: History) -> bool:
    return are_clear_gains(history.recent_gains, prior.train_loss)


def beats_prior(history: History, prior: Prior, scores: Mapping[str, float]) -> bool:
    """On either split: a run that overfits has not collapsed, nor has one whose moving average lags."""
    validates_better = (
        is_clear_gain(scores[key], scores[f"{key}_se"], len(prior.val_losses), prior.val_loss)
        for key in ("val/gain", "val_raw/gain")
        if key in scores
    )
    is_accurate = prior.chance_top1 is not None and _best(scores, "top1", max) > prior.chance_top1
    return trains_better_than(prior, history) or any(validates_better) or is_accurate


def _best(scores: Mapping[str, float], name: str, choose: Callable[[list[float]], float]) -> float:
    return choose([scores[key] for key in (f"val/{name}", f"val_raw/{name}") if key in scores] or [math.nan])


def judge(history: History, prior: Prior, scores: Mapping[str, float]) -> Failure | None:
    """For a run that has reached its end with finite losses, and its last validation scores."""
    start, loss = starting_loss(history, prior), history.recent_loss
    if min(loss, _best(scores, "loss", min)) > ENDED_EXPLODED_FACTOR * start:
        return Failure("diverged", f"the loss exploded, from {history.first_loss:.3g} to {loss:.3g}")
    if history.skipped_in_a_row >= min(history.steps, MAX_FINAL_SKIPS):
        return Failure("diverged", f"the gradient was not finite in the last {history.skipped_in_a_row} steps")
    is_on_its_way = history.is_still_falling and fmean(history.recent_gains) < -0.05 * prior.train_loss
    if history.steps < MIN_STEPS_TO_COLLAPSE or is_on_its_way or beats_prior(history, prior, scores):
        return None
    reached = _best(scores, prior.score, min)
    return Failure(
        "collapsed",
        f"the validation {prior.score}, {reached:.4g}, is not clearly below {prior.name} ({prior.val_loss:.4g})",
    )


def objective(summary: Mapping[str, Any]) -> float | None:
    """Returns the loss that a sweep scores, or None for a run that has not ended.

    That is the final validation loss, or the initial one if the run diverged. A failed run never beats the prior.
    """
    if summary["status"] not in ENDED:
        return None

    def first_finite(*keys: str) -> list[float]:
        return [loss for key in keys if (loss := summary.get(key)) is not None and math.isfinite(loss)][:1]

    own = first_finite(*["val/loss"] * (summary["status"] != "diverged"), "val/loss_init")
    prior = first_finite("val/loss_prior", "val/mse_prior")
    return max(own if own and summary["status"] == "completed" else own + prior, default=None)
