"""Classification: cross-entropy with smoothing, mixed labels and z-loss."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.dataset import Data
from ..data.draws import Draws
from ..stability.outcome import Prior
from .base import Examples, Forward, Task


class Classification(Task):
    score_names = ("loss", "top1", "top5")

    def examples(self, batch: Batch, draws: Draws) -> Examples:
        return batch._asdict() | {"images": self.inputs.normalize(batch.images)}

    def loss(self, model: Forward, examples: Examples) -> Tensor:
        logits = model(examples["images"]).float()
        own, partner = (
            F.cross_entropy(logits, examples[key], reduction="none", label_smoothing=self.config.train.label_smoothing)
            for key in ("labels", "partner_labels")
        )
        losses = partner.lerp(own, examples["own_share"])
        if self.config.train.z_loss:
            losses = losses + self.config.train.z_loss * logits.logsumexp(dim=-1).square()
        return losses.mean()

    def scores(self, model: nn.Module, batch: Batch, positions: list[int]) -> dict[str, Tensor]:
        logits = model(self.inputs.normalize(batch.images)).float()
        best_five = logits.topk(min(5, logits.shape[-1])).indices
        return {
            "loss": F.cross_entropy(logits, batch.labels, reduction="none"),
            "top1": logits.argmax(dim=-1) == batch.labels,
            "top5": (best_five == batch.labels[:, None]).any(dim=-1),
        }

    def prior(self, data: Data) -> Prior:
        train, val = (np.bincount(s.labels, minlength=len(data.classes)) / len(s) for s in (data.train, data.val))
        smoothing, commonest = self.config.train.label_smoothing, float(val.max())
        # Four standard errors above always naming the commonest class.
        chance = commonest + max(0.02, 4 * (commonest * (1 - commonest) / len(data.val)) ** 0.5)
        smoothed = (1 - smoothing) * train + smoothing / len(train)
        return Prior("the class prior's", _entropy(smoothed), "loss", _entropy(val), chance)


def _entropy(shares: np.ndarray) -> float:
    present = shares[shares > 0]
    return float(-(present * np.log(present)).sum())
