"""Validation, in fp32, with each image counted once however many processes share the work."""

import torch
from torch import nn

from ..data.batches import EvalBatches
from ..tasks.base import Task


@torch.no_grad()
def evaluate(
    model: nn.Module,
    task: Task,
    batches: EvalBatches,
    workers: int,
    share: slice = slice(None),
) -> dict[str, float]:
    """The mean of each of the task's scores. With a `share` of the batches, its part of that mean."""
    device = next(model.parameters()).device
    indices = range(len(batches))[share]
    totals = torch.zeros(len(task.score_names), dtype=torch.float64)
    for index, batch in zip(indices, batches.load(indices, workers, device), strict=True):
        scores = task.scores(model, batch, batches.positions(index).tolist())
        totals += torch.stack([scores[name].cpu().double().sum() for name in task.score_names])
    means = totals / len(batches.split)
    return dict(zip(task.score_names, means.tolist(), strict=True))
