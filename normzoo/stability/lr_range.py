"""Ramps the learning rate up in one short run, to see where a design breaks."""

from typing import Any

import numpy as np

from ..data.batches import TrainBatches
from ..data.dataset import Data
from ..tasks import create_task
from ..terminal import with_progress
from ..training import hardware
from ..training.launcher import create_accelerator
from ..training.learner import Learner
from ..training.model import create_trainable_model
from ..training.resolve import Plan

LOWEST_RATE, HIGHEST_RATE = 1e-5, 10.0
_SMOOTHING = 0.05  # the share of the ramp that each loss is averaged over
_LEAST_FALL = 0.02  # of the first loss; less is not learning
_HOPELESS = 100  # times the first loss


def ramp(plan: Plan, data: Data, steps: int) -> dict[str, Any]:
    """With the config's own optimiser, clipping, batch and augmentation, but without its schedule."""
    config = plan.config.updated("train", compile=False, ema=None)
    accelerator = create_accelerator(config.train)
    model = create_trainable_model(config, plan.source, plan.inputs, data.classes)
    task, size = create_task(config, plan.inputs, model), config.train.batch_size
    batches = TrainBatches(data.train, plan.inputs, config.augment, config.seed, size, slice(0, size))
    learner = Learner(model, task, config, accelerator, batches)
    workers = hardware.choose_workers(config.data.workers, data.is_streamed)
    rates, losses = np.geomspace(LOWEST_RATE, HIGHEST_RATE, steps).tolist(), []
    loaded = with_progress(batches.load(range(1, steps + 1), workers, accelerator.device), "Ramping the rate", steps)
    for step, batch in enumerate(loaded, 1):
        update = learner.update(step, task.examples(batch, batches.draws(step)), rates[step - 1])
        losses.append(update.loss if update.is_finite else np.inf)
        if losses[-1] > _HOPELESS * losses[0] or not update.is_finite:
            break
    return read_ramp(rates[: len(losses)], losses, window=max(1, round(_SMOOTHING * steps)))


def read_ramp(rates: list[float], losses: list[float], window: int) -> dict[str, Any]:
    """`breaks_at` is the rate from which the loss has given back half of its fall, for good.

    A run that never learned breaks where its loss has doubled for good.
    """
    smoothed = np.array([np.mean(losses[max(0, end - window) : end]) for end in range(1, len(losses) + 1)])
    first = smoothed[min(window, len(smoothed)) - 1]
    lowest = int(np.argmin(smoothed[window - 1 :])) + window - 1 if len(smoothed) >= window else 0
    learned = bool(smoothed[lowest] < (1 - _LEAST_FALL) * first)
    limit = (first + smoothed[lowest]) / 2 if learned else 2 * losses[0]
    last_good = max(np.flatnonzero(np.isfinite(smoothed) & (smoothed <= limit)), default=-1)
    return {
        "lowest_loss_at": rates[lowest] if learned else None,
        "breaks_at": rates[last_good + 1] if last_good + 1 < len(rates) else None,
        "rates": rates,
        "losses": losses,
        "smoothed_losses": smoothed.tolist(),
    }
