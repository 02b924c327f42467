"""The one training loop. What becomes of its numbers is its observer's business."""

import contextlib
from typing import Protocol

from ..runs.records import Metrics
from ..stability.outcome import Failure, FailureDetector
from ..tasks.base import Examples
from .state import TrainState
from .step import StepStats, train_step


class LearningRates(Protocol):
    @property
    def steps(self) -> int: ...

    def lr(self, step: int) -> float: ...


class Observer:
    """Does nothing. Every rank's observer gets the same calls."""

    def before_step(self) -> None:
        pass

    def after_step(self, stats: StepStats) -> None:
        pass

    def probe(self, stats: StepStats, examples: Examples) -> Metrics:
        """Returns the probes, if they are due."""
        return {}

    def validate(self, is_needed: bool) -> Metrics:
        """Returns the validation scores, if they are needed for a verdict or are due."""
        return {}

    def record(self, stats: StepStats, probes: Metrics, scores: Metrics, failure: Failure | None) -> None:
        pass

    def save_if_due(self) -> bool:
        """Returns whether the run is asked to stop here."""
        return False


def run_loop(
    state: TrainState, schedule: LearningRates, detector: FailureDetector, observer: Observer
) -> Failure | None:
    """Trains until the schedule ends, the run fails or the observer stops it. Returns the failure, if any."""
    # A resumed run may have been killed between its verdict and its summary.
    if detector.needs_scores and (failure := detector.verdict(observer.validate(is_needed=True))):
        return failure

    steps = range(state.step + 1, schedule.steps + 1)
    with contextlib.closing(state.batches.load(steps, state.workers, state.accelerator.device)) as batches:
        for step in steps:
            observer.before_step()
            examples = state.task.examples(state.ranks.all_do(batches.__next__), state.batches.draws(step))
            stats = train_step(state, examples, schedule.lr(step))
            observer.after_step(stats)

            if stats.is_finite:
                detector.add(stats.loss, stats.prior_loss, stats.grad_norm, stats.was_clipped)
                probes, scores = observer.probe(stats, examples), observer.validate(detector.needs_scores)
                failure = detector.verdict(scores)
            else:
                probes, scores, failure = {}, {}, Failure.not_finite(stats.loss)
            observer.record(stats, probes, scores, failure)
            if failure or observer.save_if_due():
                return failure
    return None
