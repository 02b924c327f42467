"""scikit-learn's 8 × 8 digits (Alpaydin and Kaynak), which need no download."""

from pathlib import Path

import numpy as np
import torch

from ...config.schema import DataConfig
from ..images import DecodedImages, Source, Split


def load_digits(root: Path, config: DataConfig) -> Source:
    """Loads them, and holds every fifth image out: 1,437 for training and 360 for validation."""
    from sklearn import datasets  # here, as it takes a second

    values, labels = datasets.load_digits(return_X_y=True)
    pixels = torch.from_numpy((values * (255 / 16)).round().astype(np.uint8)).view(-1, 8, 8, 1)
    everything = Split.whole(DecodedImages(pixels), labels)
    held_out = everything.rows % 5 == 0
    classes = [str(digit) for digit in range(10)]
    return Source.of_arrays(root, classes, everything.take(~held_out), everything.take(held_out))
