"""DiT's conditioning: embeddings of the time step, class and position, and adaLN's modulation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TIME_FEATURES = 256
MAX_PERIOD = 10_000


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    # Not x * (1 + scale): in bf16 that sum would round a small scale away.
    return torch.addcmul(x + shift, x, scale)


class Modulation(nn.Module):
    """Turns the condition (B, C) into `vectors` tensors of shape (B, 1, C)."""

    def __init__(self, dim: int, vectors: int) -> None:
        super().__init__()
        self.vectors = vectors
        self.linear = nn.Linear(dim, vectors * dim)

    def forward(self, condition: Tensor) -> list[Tensor]:
        chunks = self.linear(F.silu(condition)).unsqueeze(1).chunk(self.vectors, dim=-1)
        return [chunks[i] for i in range(self.vectors)]  # by index, so that FX can trace it


def _angles(positions: Tensor, count: int) -> Tensor:
    exponents = torch.arange(count, device=positions.device, dtype=positions.dtype) / count
    return positions[:, None] * MAX_PERIOD**-exponents


def sincos_positions(dim: int, rows: int, columns: int) -> Tensor:
    """Returns (1, rows · columns, dim): the column's sines and cosines, then the row's."""
    index = torch.arange(rows * columns, device="cpu", dtype=torch.float64)
    halves = [_angles(position, dim // 4) for position in (index % columns, index // columns)]
    waves = [wave for angles in halves for wave in (angles.sin(), angles.cos())]
    return torch.cat(waves, dim=1)[None].to(torch.get_default_dtype())


@torch.fx.wrap
def _time_features(images: Tensor, t: Tensor | float | None) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    steps = torch.as_tensor(0 if t is None else t, device=images.device, dtype=dtype)
    angles = _angles(steps.expand(images.shape[0]), TIME_FEATURES // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(images.dtype)


class TimeEmbedding(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(TIME_FEATURES, dim), nn.SiLU(), nn.Linear(dim, dim))
        vars(self.mlp[0])["has_fixed_inputs"] = True  # as many at every width

    def forward(self, images: Tensor, t: Tensor | float | None) -> Tensor:
        return self.mlp(_time_features(images, t))


@torch.fx.wrap
def _table_rows(images: Tensor, y: Tensor | None, drop: Tensor | None, rate: float, no_class: int) -> Tensor:
    if y is None:
        return torch.full((images.shape[0],), no_class, dtype=torch.long, device=images.device)
    if drop is None and rate > 0:
        drop = torch.rand(y.shape, device=y.device) < rate
    return y if drop is None else torch.where(drop, no_class, y)


class LabelEmbedding(nn.Module):
    """A row for each class and a last row for "no class", which dropped labels select."""

    def __init__(self, num_classes: int, dim: int, drop_rate: float) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.drop_rate = drop_rate
        self.embedding_table = nn.Embedding(num_classes + 1, dim)

    def forward(self, images: Tensor, y: Tensor | None, drop: Tensor | None) -> Tensor:
        rate = self.drop_rate if self.training else 0.0
        return self.embedding_table(_table_rows(images, y, drop, rate, self.num_classes))
