"""Fits the atlas's floor, a linear classifier on the pixels of its own training and held-out images."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from studies import LINEAR, TINY, WARMUP, Study
from trial_files import Row, write_rows

from normzoo.config.loading import load_config
from normzoo.data.dataset import load_data
from normzoo.data.images import Split
from normzoo.training.setup.resolve import resolve

SIZE = 32
INVERSE_PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)


def pixels(split: Split) -> np.ndarray:
    """Returns a row for each image, at the models' size and scaled to about unit variance."""
    images = torch.stack([split.images.read(row) for row in split.rows]).permute(0, 3, 1, 2).float()
    return F.adaptive_avg_pool2d(images, SIZE).permute(0, 2, 3, 1).flatten(1).sub_(120).div_(64).numpy()


def fit(study: Study) -> list[Row]:
    data = load_data(resolve(*load_config(study.config, study.overrides)).config.data)
    train, held_out, rows = pixels(data.train), pixels(data.val), []
    model = LogisticRegression(max_iter=1000, tol=1e-3, warm_start=True)
    for inverse_penalty in INVERSE_PENALTIES:
        model.set_params(C=inverse_penalty).fit(train, data.train.labels)
        loss, top1 = log_loss(data.val.labels, model.predict_proba(held_out)), model.score(held_out, data.val.labels)
        rows.append({"data": study.data, "C": inverse_penalty, "val/loss": f"{loss:.4f}", "val/top1": f"{top1:.4f}"})
        print(rows[-1])
    return rows


if __name__ == "__main__":
    write_rows(LINEAR, fit(WARMUP) + fit(TINY))
