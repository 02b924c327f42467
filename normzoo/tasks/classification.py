"""Classification: cross-entropy with smoothing, mixed labels and z-loss."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.draws import Draws
from .base import Examples, Task


class Classification(Task):
    score_names = ("loss", "top1", "top5")

    def examples(self, batch: Batch, draws: Draws) -> Examples:
        return batch._asdict() | {"images": self.inputs.normalize(batch.images)}

    def loss(self, model: nn.Module, examples: Examples) -> Tensor:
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
