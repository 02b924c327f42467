"""The learning rate as a pure function of the step."""

import math
from dataclasses import dataclass

from ..config.schema import Config
from ..errors import SettingError


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup_steps: int
    steps_per_epoch: int
    shape: str
    peak: float
    floor: float

    def lr(self, step: int) -> float:
        """The rate of update `step`, from 1. Warmup ends at the peak; no update has a rate of 0."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.shape == "constant":
            return self.peak
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        remaining = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.floor + (self.peak - self.floor) * remaining


def create_schedule(config: Config, train_images: int) -> Schedule:
    train, optim = config.train, config.optim
    steps_per_epoch = train_images // train.batch_size
    if not steps_per_epoch:
        raise SettingError("train.batch_size", f"{train.batch_size} is more than the {train_images} training images")
    steps = train.steps or max(1, round((train.epochs or 0) * steps_per_epoch))
    lengths = {"warmup_steps": 1, "warmup_epochs": steps_per_epoch, "warmup_fraction": steps}
    key = next((key for key in lengths if getattr(optim, key)), "warmup_steps")
    warmup_steps = round((getattr(optim, key) or 0) * lengths[key])
    if warmup_steps > steps:
        raise SettingError(f"optim.{key}", f"the warmup, {warmup_steps} steps, is longer than the run, {steps} steps")
    return Schedule(steps, warmup_steps, steps_per_epoch, optim.schedule, optim.lr, optim.min_lr)
