"""Augmentation of a whole uint8 batch (B, C, H, W), with separate draws for each image."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from .draws import Draws

RANDAUGMENT_LAYERS = 2
RANDAUGMENT_PROBABILITY = 0.5
_ERASED_AREA = (0.02, 1 / 3)
_ERASED_MAX_ASPECT = 1 / 0.3


def shift(images: Tensor, padding: int, draws: Draws) -> Tensor:
    """Returns a crop of the original size from the image padded with black."""
    height, width = images.shape[-2:]
    top, left = torch.from_numpy(draws.uniform("shift", 2) * (2 * padding + 1)).long().unbind(1)
    windows = F.pad(images, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images)), :, top, left]


def flip(images: Tensor, draws: Draws) -> Tensor:
    chosen = torch.from_numpy(np.flatnonzero(draws.uniform("flip") < 0.5))
    return images.index_copy(0, chosen, images.index_select(0, chosen).flip(-1))


def _affine(images: Tensor, **change: Any) -> Tensor:
    identity: dict[str, Any] = {"angle": 0.0, "translate": [0, 0], "scale": 1.0, "shear": [0.0, 0.0]}
    return T.affine(images, **identity | change, interpolation=InterpolationMode.BILINEAR, fill=[128])


def _shear_angle(level: float) -> float:
    return float(np.degrees(np.arctan(0.3 * level)))


# `level` is the magnitude as a share of 10, with a random sign. The ranges are those of timm's "increasing" set.
_OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda x, level: T.autocontrast(x),
    lambda x, level: T.equalize(x),
    lambda x, level: T.invert(x),
    lambda x, level: T.posterize(x, 4 - int(4 * abs(level))),
    lambda x, level: T.solarize(x, min(255, 256 - int(256 * abs(level)))),
    lambda x, level: torch.where(x < 128, x + int(110 * abs(level)), x),
    lambda x, level: T.adjust_saturation(x, 1 + 0.9 * level),
    lambda x, level: T.adjust_contrast(x, 1 + 0.9 * level),
    lambda x, level: T.adjust_brightness(x, 1 + 0.9 * level),
    lambda x, level: T.adjust_sharpness(x, 1 + 0.9 * level),
    lambda x, level: _affine(x, angle=30 * level),
    lambda x, level: _affine(x, shear=[_shear_angle(level), 0.0]),
    lambda x, level: _affine(x, shear=[0.0, _shear_angle(level)]),
    lambda x, level: _affine(x, translate=[round(0.45 * level * x.shape[-1]), 0]),
    lambda x, level: _affine(x, translate=[0, round(0.45 * level * x.shape[-2])]),
)


def randaugment(batches: Sequence[Tensor], magnitude: float, draws: Sequence[Draws]) -> Sequence[Tensor]:
    """Applies RandAugment to several steps' batches at once: with small images, the calls cost more than the pixels."""
    images = torch.cat(list(batches)).contiguous()
    for layer in range(RANDAUGMENT_LAYERS):
        applies, choice = np.concatenate([part.uniform(f"randaugment {layer}", 2) for part in draws]).T
        signed_operations = np.where(applies < RANDAUGMENT_PROBABILITY, choice * 2 * len(_OPERATIONS), -1).astype(int)
        # One call for all the images that drew the same operation and sign.
        for signed in np.unique(signed_operations[signed_operations >= 0]).tolist():
            chosen = torch.from_numpy(np.flatnonzero(signed_operations == signed))
            changed = _OPERATIONS[signed // 2](images.index_select(0, chosen), (-1) ** signed * magnitude / 10)
            images.numpy()[chosen.numpy()] = changed.numpy()
    return images.chunk(len(batches))


def erase(images: Tensor, probability: float, draws: Draws) -> Tensor:
    """Applies random erasing (Zhong et al., 2020), with uniform noise."""
    pixels, noise = images.numpy().copy(), draws.bytes("erased pixels", *images.shape[1:])
    height, width = images.shape[-2:]
    for row, (applies, area, aspect, top, left) in enumerate(draws.uniform("erase", 5).tolist()):
        if applies < probability:
            area = height * width * (_ERASED_AREA[0] + area * (_ERASED_AREA[1] - _ERASED_AREA[0]))
            aspect = _ERASED_MAX_ASPECT ** (2 * aspect - 1)
            rows = min(height, max(1, round((area * aspect) ** 0.5)))
            columns = min(width, max(1, round((area / aspect) ** 0.5)))
            top, left = int(top * (height - rows + 1)), int(left * (width - columns + 1))
            box = np.s_[row, :, top : top + rows, left : left + columns]
            pixels[box] = noise[box]
    return torch.from_numpy(pixels)


def partners(count: int) -> Tensor:
    """Neighbours in the shuffled batch mix with each other; an odd one out, with itself."""
    return (torch.arange(count) ^ 1).clamp(max=count - 1)


def mix(images: Tensor, mixup: float | None, cutmix: float | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """Returns the mixed images, and the share of each that is still its own."""
    choice, row_draw, column_draw = torch.from_numpy(draws.uniform("mix", 3)).T
    is_cut = choice < (0.5 if mixup and cutmix else 1.0 if cutmix else 0.0)
    lam = torch.ones(len(images), 1, 1, 1)
    if mixup:
        lam = torch.from_numpy(draws.beta("mixup", mixup)).float().view(-1, 1, 1, 1)
    if cutmix:
        side = torch.from_numpy(1 - draws.beta("cutmix", cutmix)).sqrt()
        in_rows, in_columns = (
            ((torch.arange(size) + 0.5) / size - centre[:, None]).abs() < side[:, None] / 2
            for size, centre in zip(images.shape[-2:], (row_draw, column_draw), strict=True)
        )
        outside_box = ~(in_rows[:, None, :, None] & in_columns[:, None, None, :])
        lam = torch.where(is_cut.view(-1, 1, 1, 1), outside_box.float(), lam)
    mixed = images.index_select(0, partners(len(images))).float().lerp_(images.float(), lam)
    return mixed.round_().to(torch.uint8), lam.mean(dim=(1, 2, 3))
