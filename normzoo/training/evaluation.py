"""Validation, in fp32, with each image counted once however many processes share the work."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.batches import EvalBatches
from ..tasks.base import Task


@torch.no_grad()
def evaluate(
    model: nn.Module,
    task: Task,
    batches: EvalBatches,
    workers: int,
    share: slice = slice(None),
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda totals: totals,
) -> dict[str, float]:
    """The mean of each of the task's scores. This process takes the batches in `share`."""
    device = next(model.parameters()).device
    indices = range(len(batches))[share]
    totals = torch.zeros(len(task.score_names), dtype=torch.float64)
    for index, batch in zip(indices, batches.load(indices, workers, device), strict=True):
        scores = task.scores(model, batch, batches.positions(index).tolist())
        totals += torch.stack([scores[name].cpu().double().sum() for name in task.score_names])
    means = sum_over_ranks(totals) / len(batches.split)
    return dict(zip(task.score_names, means.tolist(), strict=True))
