"""How far a change to a trained model has moved its features."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import get_device_dtype
from torch import Tensor, nn

_IMAGES = 4


def stand_in_images(model: nn.Module) -> Tensor | None:
    """Returns smooth noise of a timm model's input size, or None for a model that does not give its size."""
    size = getattr(model, "pretrained_cfg", {}).get("input_size")
    if size is None:
        return None
    built_for = (getattr(module, "img_size", None) for module in model.modules())
    sides = next(filter(None, built_for), size[1:])
    shape = (_IMAGES, getattr(model, "in_chans", size[0]), 8, 8)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return F.interpolate(noise, sides, mode="bicubic")


@torch.no_grad()
def features(model: Any, images: Tensor) -> Tensor:
    """Returns a timm model's pooled features, or another model's output, in evaluation mode."""
    modes = {module: module.training for module in model.modules()}
    images = images.to(**get_device_dtype(model))
    try:
        model.eval()
        is_timms = hasattr(model, "forward_head")
        output = model.forward_head(model.forward_features(images), pre_logits=True) if is_timms else model(images)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return (output[-1] if isinstance(output, list | tuple) else output).flatten(1).double()


def describe_shift(before: Tensor, after: Tensor) -> str:
    distance, cosine = (after - before).norm() / before.norm(), F.cosine_similarity(before, after).mean()
    return f"moved the features by {distance:.0%} of their size, and their cosine with the old ones is {cosine:.2f}"
