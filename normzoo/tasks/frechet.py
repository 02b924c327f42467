"""The Fréchet distance between Gaussians fitted to two sets of features."""

from collections.abc import Iterable
from typing import Any

import timm.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.geometry import with_channels


class FeatureExtractor:
    """A timm model's pooled features of uint8 images, resized and normalised as it expects."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model.eval().to(device)
        self.device = device
        inputs = timm.data.resolve_model_data_config(model)
        self.channels, *self.size = inputs["input_size"]
        self.mean, self.std = (torch.tensor(inputs[key], device=device).view(-1, 1, 1) for key in ("mean", "std"))

    @torch.no_grad()
    def __call__(self, batches: Iterable[Tensor]) -> Tensor:
        return torch.cat([self._features(images.to(self.device)).cpu() for images in batches])

    def _features(self, images: Tensor) -> Tensor:
        pixels = with_channels(images, self.channels) / 255
        pixels = F.interpolate(pixels, self.size, mode="bicubic", antialias=True).clamp(0, 1)
        model: Any = self.model
        return model.forward_head(model.forward_features((pixels - self.mean) / self.std), pre_logits=True)


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Returns ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁Σ₂)^½), for features of shape (N, D)."""
    first, second = first.double(), second.double()
    a, b = (
        torch.linalg.qr((features - features.mean(dim=0)) / (len(features) - 1) ** 0.5, mode="r").R
        for features in (first, second)
    )
    # With Σ₁ = AᵀA and Σ₂ = BᵀB, tr (Σ₁Σ₂)^½ is the sum of ABᵀ's singular values, singular Σ or not.
    covariances = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return ((first.mean(dim=0) - second.mean(dim=0)).square().sum() + covariances).item()
