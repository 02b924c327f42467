"""Tells a completed run from one that diverged or collapsed. docs/stability.md states the rules."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .history import History

ENDED = ("completed", "diverged", "collapsed")  # the statuses that are results
EXPLODED_FACTOR = 10  # of the starting loss, for EXPLODED_STEPS in a row: the run is stopped
EXPLODED_STEPS = 100
ENDED_EXPLODED_FACTOR = 3  # of the starting loss, at the end of the run
MARGIN = 0.01  # by which a loss must be below the prior's
MIN_STEPS_TO_COLLAPSE = 50


@dataclass(frozen=True)
class Prior:
    """How well a model does that has learned nothing from its input."""

    name: str
    train_loss: float
    score: str  # the validation score that `val_loss` is on the scale of
    val_loss: float
    chance_top1: float | None = None  # an accuracy that guessing does not reach


class Failure(NamedTuple):
    status: str
    reason: str


def starting_loss(history: History, prior: Prior) -> float:
    # A pretrained model may start far below the prior, and falling back to that is a collapse.
    return max(history.first_loss, prior.train_loss)


def trains_better_than(prior: Prior, history: History) -> bool:
    return history.recent_loss < (1 - MARGIN) * prior.train_loss


def beats_prior(history: History, prior: Prior, scores: Mapping[str, float]) -> bool:
    """On either split: a run that overfits has not collapsed, nor has one whose moving average lags."""
    top1 = _best(scores, "top1", max)
    return (
        trains_better_than(prior, history)
        or _best(scores, prior.score, min) < (1 - MARGIN) * prior.val_loss
        or (prior.chance_top1 is not None and top1 > prior.chance_top1)
    )


def _best(scores: Mapping[str, float], name: str, choose: Callable[[list[float]], float]) -> float:
    return choose([scores[key] for key in (f"val/{name}", f"val_raw/{name}") if key in scores] or [math.nan])


def judge(history: History, prior: Prior, scores: Mapping[str, float]) -> Failure | None:
    """For a run that has reached its end with finite losses, and its last validation scores."""
    start, loss = starting_loss(history, prior), history.recent_loss
    if min(loss, _best(scores, "loss", min)) > ENDED_EXPLODED_FACTOR * start:
        return Failure("diverged", f"the loss exploded, from {history.first_loss:.3g} to {loss:.3g}")
    is_on_its_way = history.is_still_falling and loss > 1.05 * prior.train_loss
    if history.steps < MIN_STEPS_TO_COLLAPSE or is_on_its_way or beats_prior(history, prior, scores):
        return None
    reached = _best(scores, prior.score, min)
    return Failure(
        "collapsed",
        f"the validation {prior.score}, {reached:.4g}, is no better than {prior.name} ({prior.val_loss:.4g})",
    )


def objective(summary: Mapping[str, Any]) -> float | None:
    """The final validation loss. A diverged run scores its initial one, or the prior's if that is not finite."""
    if summary["status"] not in ENDED:
        return None
    keys = ["val/loss"] * (summary["status"] != "diverged") + ["val/loss_init", "val/loss_prior", "val/mse_prior"]
    return next((loss for key in keys if (loss := summary.get(key)) is not None and math.isfinite(loss)), None)
