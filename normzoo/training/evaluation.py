"""Validation, in fp32, with each image counted once however many processes share the work."""

import torch
from torch import Tensor, nn

from ..data.batches import EvalBatches
from ..stability.outcome import Prior
from ..tasks.base import Task


@torch.no_grad()
def score_images(
    model: nn.Module, task: Task, batches: EvalBatches, workers: int, share: slice = slice(None)
) -> Tensor:
    """Returns a row for each of the task's scores, with a column for each image; 0 outside the `share` of batches."""
    device = next(model.parameters()).device
    indices = range(len(batches))[share]
    table = torch.zeros(len(task.score_names), len(batches.split), dtype=torch.float64)
    for index, batch in zip(indices, batches.load(indices, workers, device), strict=True):
        positions = batches.positions(index).tolist()
        scores = task.scores(model, batch, positions)
        table[:, positions] = torch.stack([scores[name].cpu().double() for name in task.score_names])
    return table


def mean_scores(table: Tensor, task: Task) -> dict[str, float]:
    return dict(zip(task.score_names, table.mean(dim=1).tolist(), strict=True))


def gain_over_prior(table: Tensor, task: Task, prior: Prior) -> dict[str, float]:
    """Returns the mean of the prior's loss less the model's, image by image, and its standard error."""
    gains = prior.val_losses - table[task.score_names.index(prior.score)]
    return {"gain": gains.mean().item(), "gain_se": gains.std(correction=0).item() / max(1, len(gains) - 1) ** 0.5}
