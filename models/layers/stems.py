"""A convolutional stem, in place of a transformer's patch projection."""

import itertools
from typing import Any

import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from ...errors import RefusedCombinationError
from .mlp import activation


class ConvStem(PatchEmbed):
    """For each factor of 2 in the patch size: a 3 × 3 convolution and a max pool, with an activation between. No norm.

    The channels double up to the width. `proj` is the first convolution, which timm adapts to other input channels.
    """

    def __init__(self, img_size: Any, patch_size: Any, in_chans: int, dim: int, act_layer: str) -> None:
        super().__init__(img_size, patch_size, in_chans, dim)
        side = patch_size[0]
        if patch_size[1] != side or side < 2 or side.bit_count() > 1:
            raise RefusedCombinationError(
                f"stem_type='conv' halves the image again and again, so patch_size must be 2, 4, 8, 16 or the like, "
                f"not {patch_size}.",
                "stem_type",
                "patch_size",
            )
        widths = [in_chans, *(max(1, dim >> halvings) for halvings in reversed(range(side.bit_length() - 1)))]
        self.proj, *later = (nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))
        self.convs = nn.ModuleList(later)
        self.act = activation(act_layer)

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        if patch_size not in (None, self.patch_size, self.feat_ratio()):
            raise ValueError("A convolutional stem is tied to its patch size, which therefore cannot change.")
        super().set_input_size(img_size)

    def forward(self, x: Tensor) -> Tensor:
        # Channels-last, in which pooling is several times quicker on a CPU.
        x = F.max_pool2d(self.proj(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)), 2)
        for conv in self.convs:
            x = F.max_pool2d(conv(self.act(x)), 2)
        return x.flatten(2).transpose(1, 2)
