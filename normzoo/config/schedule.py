"""The learning rate as a pure function of the step."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..errors import SettingError
from ..names import Registry
from .schema import Config

Shape = TypeVar("Shape", bound=Callable[..., float])
SCHEDULES: Registry[Callable[..., float]] = Registry("schedule")
WSD_DECAY = 0.2
_ROUNDING = 1e-6


def register_schedule(name: str) -> Callable[[Shape], Shape]:
    """Registers a function from the progress after the warmup, 0 to 1, to a share of the peak learning rate.

    A share of 0 stands for `optim.min_lr`. If the function has an argument called `warmup`, it is given the
    warmup's length on the scale of the progress, and a run without warmup is refused.

    Args:
        name: What `optim.schedule` calls it.
    """
    return SCHEDULES.register(name)


@register_schedule("cosine")
def cosine(progress: float) -> float:
    """Half a cosine wave."""
    return (1 + math.cos(math.pi * progress)) / 2


@register_schedule("linear")
def linear(progress: float) -> float:
    """A straight line."""
    return 1 - progress


@register_schedule("constant")
def constant(progress: float) -> float:
    """No decay."""
    return 1.0


@register_schedule("wsd")
def warmup_stable_decay(progress: float) -> float:
    """Warmup-stable-decay: constant, then linear over the last fifth."""
    return min(1.0, (1 - progress) / WSD_DECAY)


@register_schedule("inverse-sqrt")
def inverse_square_root(progress: float, warmup: float) -> float:
    """√(warmup steps / steps taken)."""
    return math.sqrt(warmup / (warmup + progress))


SCHEDULES.seal()


@functools.lru_cache(maxsize=32)
def _takes_warmup(shape: Callable[..., float]) -> bool:
    return "warmup" in inspect.signature(shape).parameters


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup_steps: int
    steps_per_epoch: int
    shape: str
    peak: float
    floor: float
    cut_from: int | None = None  # the length of the run whose schedule this one follows, and then cools down from

    def lr(self, step: int) -> float:
        """Returns the learning rate of update `step`, from 1. Warmup ends at the peak, and the decay starts there."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        shape, length = SCHEDULES[self.shape], (self.cut_from or self.steps) - self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / length
        share = shape(progress, warmup=self.warmup_steps / length) if _takes_warmup(shape) else shape(progress)
        if share is None or not 0 <= share <= 1 + _ROUNDING:
            raise SettingError(
                "optim.schedule", f"{self.shape} gave {share!r} at progress {progress:g}, not a share from 0 to 1"
            )
        if self.cut_from:
            share *= warmup_stable_decay((step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps))
        return self.floor + (self.peak - self.floor) * float(share)

    def shared_steps(self, other: "Schedule") -> int:
        """Returns up to which step the two have the same learning rates."""
        steps = range(1, min(self.steps, other.steps) + 1)
        return next((n - 1 for n in steps if not math.isclose(self.lr(n), other.lr(n), rel_tol=1e-12)), len(steps))

    def cooldowns(self, fractions: Sequence[float]) -> dict[int, list["Schedule"]]:
        """Returns the shorter schedules by the last step that they share. Under `wsd`, each is that of such a run."""
        found: dict[int, list[Schedule]] = {}
        for steps in sorted({round(fraction * self.steps) for fraction in fractions}):
            if self.warmup_steps < steps < self.steps:
                short = replace(self, steps=steps, cut_from=self.steps)
                found.setdefault(min(self.shared_steps(short), steps - 1), []).append(short)
        return {step: shorts for step, shorts in found.items() if step}

    def trunk_steps(self) -> int:
        """Returns the last step from which a longer run can carry on; 0 if that would save nothing but the warmup."""
        shared = self.shared_steps(replace(self, steps=2 * self.steps))
        return shared if shared > self.warmup_steps + 1 else 0

    def check(self) -> None:
        """Raises now what the schedule would raise in the run's first or last steps."""
        if _takes_warmup(SCHEDULES[self.shape]) and not self.warmup_steps:
            raise SettingError(
                "optim.schedule", f"{self.shape} takes its time scale from the warmup, and there is none"
            )
        for step in (min(self.warmup_steps + 1, self.steps), self.steps):
            self.lr(step)


def create_schedule(config: Config, train_images: int) -> Schedule:
    """Does not look the shape up, so a report needs no user's code."""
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
