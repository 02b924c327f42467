"""How many forward and backward passes an update takes."""

from torch import nn

from ..config.schema import TrainConfig
from ..models.layers.norms import ActNorm, GroupNorm, kind_of, treats_tokens_apart
from ..models.transformer import Transformer

# The least that a pass gives each thread: rows for an efficient matrix product, and values to outweigh a call's cost.
TOKENS_PER_THREAD = 1024
VALUES_PER_THREAD = 1024 * 192


def count_passes(model: nn.Module, config: TrainConfig, rows: int) -> int:
    """`train.accumulation`, or on a CPU a multiple of it: smaller passes stay in the cache, and need less memory."""
    norms = [module for module in model.modules() if kind_of(module)]
    is_per_image = all(treats_tokens_apart(norm) or isinstance(norm, ActNorm | GroupNorm) for norm in norms)
    if not (isinstance(model, Transformer) and is_per_image and next(model.parameters()).is_cpu):
        return config.accumulation
    tokens = (config.threads or 1) * max(TOKENS_PER_THREAD, VALUES_PER_THREAD // model.embed_dim)
    most = min(rows, rows * model.patch_embed.num_patches // tokens)
    choices = range(config.accumulation, most + 1, config.accumulation)
    return max((passes for passes in choices if rows % passes == 0), default=config.accumulation)
