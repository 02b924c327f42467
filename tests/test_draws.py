"""The noise and the operations that run on the device, against plain ones."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from test_batches import PIXELS, batches
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from normzoo.data.draws import Draws, splitmix64
from normzoo.data.randaugment import OPERATIONS
from normzoo.data.uploads import CPU


def test_splitmix64_gives_its_published_stream():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert [word % 2**64 for word in splitmix64(1234567, torch.arange(4)).tolist()] == published


def test_noise_is_normal_and_independent():
    def noise(seed=0, step=1, purpose="noise"):
        return Draws(seed, step, 64, slice(0, 64)).normal(purpose, (3, 32, 32), CPU).double()

    values = noise()
    assert stats.kstest(values.flatten(), "norm").pvalue > 0.01 and 4 < values.abs().max() < 5.5
    for other in (noise(seed=1), noise(step=2), noise(purpose="other"), values.roll(1, 0), values.roll(1, -1)):
        assert (values * other).mean().abs() < 4 / values.numel() ** 0.5


def test_a_process_gets_its_rows_of_the_global_noise():
    whole, own = (Draws(3, 7, 12, rows) for rows in (slice(0, 12), slice(4, 8)))
    assert torch.equal(own.normal("noise", (3, 5), CPU), whole.normal("noise", (3, 5), CPU)[4:8])
    assert torch.equal(
        own.bytes("a", np.array([1, 3]), (3, 5), CPU), whole.bytes("a", np.arange(12), (3, 5), CPU)[[5, 7]]
    )


def test_erasing_fills_one_box_with_uniform_noise():
    erased = torch.cat([batches(PIXELS * 0, erasing=0.5, seed=seed).build(1).images for seed in range(4)])
    is_filled = erased.bool().any(dim=1)
    assert torch.equal(is_filled, is_filled.any(dim=2, keepdim=True) & is_filled.any(dim=1, keepdim=True))
    shares = is_filled.float().mean(dim=(1, 2))
    assert (shares > 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert shares[shares > 0].mean() == pytest.approx((0.02 + 1 / 3) / 2, abs=0.02)
    assert stats.chisquare(erased.permute(0, 2, 3, 1)[is_filled].flatten().bincount()).pvalue > 0.01


@pytest.mark.parametrize("level", [-0.9, 0.4])
@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 9, 13), (3, 2, 2)])
def test_randaugments_own_operations_are_torchvisions(level, shape):
    images = torch.randint(40, 200, (5, *shape), dtype=torch.uint8)
    images[0] = 77  # which has no contrast to stretch

    def affine(angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
        return T.affine(images, angle, list(translate), 1.0, list(shear), InterpolationMode.BILINEAR, fill=[128])

    degrees = math.degrees(math.atan(0.3 * level))
    expected = {
        "autocontrast": T.autocontrast(images),
        "sharpness": T.adjust_sharpness(images, 1 + 0.9 * level),
        "rotate": affine(angle=30 * level),
        "shear x": affine(shear=(degrees, 0.0)),
        "shear y": affine(shear=(0.0, degrees)),
        "translate x": affine(translate=(round(0.45 * level * shape[2]), 0)),
        "translate y": affine(translate=(0, round(0.45 * level * shape[1]))),
    }
    assert_close({name: OPERATIONS[name](images, level) for name in expected}, expected, rtol=0, atol=1)
