"""A failed run again, with a change, up to a step past its failure."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..config.schema import DataConfig
from ..data.dataset import Data
from ..runs.checkpoints import read_checkpoint
from ..runs.records import Metrics
from ..stability.outcome import FailureDetector
from ..training.launcher import create_accelerator
from ..training.loop import Observer, run_loop
from ..training.model import create_trainable_model
from ..training.resolve import Plan
from ..training.state import TrainState
from ..training.validation import Validator
from .short_runs import GivenLearningRates
from .sweeps.workers import Ending


class Replayed(NamedTuple):
    step: int  # the last that it reached
    loss: float | None  # on the validation set; None if it diverged
    gain: float  # over the prior; 0 unless it clearly beats it


class _FinalScores(Observer):
    def __init__(self, validator: Validator) -> None:
        self.validator, self.scores = validator, Metrics()

    def validate(self, is_needed: bool) -> Metrics:
        self.scores = self.validator.scores() if is_needed else {}
        return self.scores


@dataclass(frozen=True)
class Replay:
    """A job for a worker. It keeps the run's schedule, and writes nothing but its `output`."""

    plan: Plan
    checkpoint: Path | None
    until: int
    output: Path

    def run(self, load: Callable[[DataConfig], Data]) -> Ending:
        data = load(self.plan.config.data)
        plan, schedule = self.plan, self.plan.schedule(len(data.train))
        accelerator = create_accelerator(plan.config.train)
        model = create_trainable_model(plan.config, plan.source, plan.inputs, data.classes)
        plain_model, state = deepcopy(model), TrainState(plan, data, model, accelerator)
        detector = FailureDetector(state.prior, self.until, schedule.warmup_steps)
        if self.checkpoint is not None:
            checkpoint = read_checkpoint(self.checkpoint)
            state.load(checkpoint)
            detector.load(checkpoint.watch)
            detector.history.total_steps = self.until
        observer = _FinalScores(Validator(state, plain_model, data.val))
        lrs = GivenLearningRates([schedule.lr(step) for step in range(1, self.until + 1)])
        failure, scores = run_loop(state, lrs, detector, observer), observer.scores
        if failure and failure.status == "diverged":
            return Ending("diverged", Replayed(state.step, None, 0.0))
        gain = max(scores.get(key, 0.0) for key in ("val/gain", "val_raw/gain"))
        learned = not failure and detector.beats_prior(scores)
        loss = min(scores[key] for key in ("val/loss", "val_raw/loss") if key in scores)  # an average may lag
        return Ending(failure.status if failure else "completed", Replayed(state.step, loss, max(0.0, gain) * learned))
