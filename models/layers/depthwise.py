"""The depthwise convolution, with a quicker way to train it on small maps."""

import torch
from torch import Tensor, nn

_MAX_DENSE_POSITIONS = 64


class DepthwiseConv(nn.Conv2d):
    """Keeps the size of the map."""

    def __init__(self, dim: int, kernel_size: int, dilation: int = 1) -> None:
        super().__init__(dim, dim, kernel_size, padding=dilation * (kernel_size // 2), dilation=dilation, groups=dim)

    def forward(self, input: Tensor) -> Tensor:
        # oneDNN has no quick weight gradient for kernels over 3, and the smaller the map, the slower it is.
        may_be_dense = self.training and self.kernel_size[0] > 3 and not isinstance(input, torch.fx.Proxy)
        is_small = may_be_dense and input.is_cpu and input.shape[-2] * input.shape[-1] <= _MAX_DENSE_POSITIONS
        return self._dense(input) if is_small and self._is_plain() else super().forward(input)

    def _is_plain(self) -> bool:
        """Returns whether `_dense` computes this convolution, which may be dilated, or changed by a user."""
        settings = (self.stride, self.dilation, self.padding, self.padding_mode)
        return settings == ((1, 1), (1, 1), (self.kernel_size[0] // 2,) * 2, "zeros")

    def _taps(self, length: int) -> Tensor:
        """Returns (kernel, from, to): 1 where that tap carries one position to another."""
        size, positions = self.kernel_size[0], torch.arange(length)
        return (positions[:, None] - positions + size // 2 == torch.arange(size)[:, None, None]).to(self.weight)

    def _dense(self, x: Tensor) -> Tensor:
        """Convolves by a matrix for each channel, from every position to every other."""
        batch, channels, height, width = x.shape
        matrices = torch.einsum("cyx,yip,xjq->cijpq", self.weight[:, 0], self._taps(height), self._taps(width))
        planes = _transposed(x.permute(0, 2, 3, 1).reshape(-1, channels)).view(channels, batch, height * width)
        mixed = planes @ matrices.reshape(channels, height * width, height * width)
        result = _transposed(mixed.view(channels, -1)).view(batch, height, width, channels)
        return (result if self.bias is None else result + self.bias.type_as(result)).permute(0, 3, 1, 2)


def _transposed(matrix: Tensor) -> Tensor:
    """Returns a copy whose gradient is one too: a batched product copies each strided matrix by itself."""
    return matrix.flatten().view_as(matrix).t().contiguous()
