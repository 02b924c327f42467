"""For the statistics and products that half precision would spoil."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def upcast(x: Tensor) -> Tensor:
    """Returns `x` in fp32, unless it is already wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def outside_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switches autocast off on the device of `x`. The meta device, where FLOPs are counted, has none to switch."""
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
