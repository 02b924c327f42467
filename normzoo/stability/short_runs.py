"""A short run at given rates, which writes nothing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..data.batches import TrainBatches
from ..data.dataset import Data
from ..tasks import create_task
from ..terminal import with_progress
from ..training import hardware
from ..training.launcher import create_accelerator
from ..training.learner import Learner
from ..training.model import create_trainable_model
from ..training.resolve import Plan

_HOPELESS = 100  # times the first loss


class ShortRun(NamedTuple):
    losses: list[float]  # fewer than the rates if it was hopeless
    prior_losses: list[float]  # on the same batches


def train_briefly(plan: Plan, data: Data, rates: Sequence[float], title: str) -> ShortRun:
    """With the config's own optimiser, clipping, batch and augmentation, and a step for each rate."""
    config = plan.config.updated("train", compile=False, ema=None)
    accelerator = create_accelerator(config.train)
    model = create_trainable_model(config, plan.source, plan.inputs, data.classes)
    task, size = create_task(config, plan.inputs, model), config.train.batch_size
    batches = TrainBatches(data.train, plan.inputs, config.augment, config.seed, size, slice(0, size))
    learner = Learner(model, task, task.prior(data), config, accelerator, batches)
    workers = hardware.choose_workers(config.data.workers, data.is_streamed)
    loaded = batches.load(range(1, len(rates) + 1), workers, accelerator.device)
    losses, prior_losses = [], []
    for step, batch in enumerate(with_progress(loaded, title, len(rates)), 1):
        update = learner.update(step, task.examples(batch, batches.draws(step)), rates[step - 1])
        losses.append(update.loss if update.is_finite else math.inf)
        prior_losses.append(update.prior_loss)
        if losses[-1] > _HOPELESS * losses[0] or not update.is_finite:
            break
    return ShortRun(losses, prior_losses)
