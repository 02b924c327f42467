"""How many forward and backward passes an update takes."""

from ...config.schema import TrainConfig
from ...models.structure import Structure

# The least that a microbatch gives each thread: rows for an efficient product, and values to outweigh a call's cost.
TOKENS_PER_THREAD = 1024
VALUES_PER_THREAD = 1024 * 192


def count_microbatches(structure: Structure, config: TrainConfig, rows: int) -> int:
    """Returns `train.accumulation`, or on a CPU a multiple of it: smaller microbatches stay in the cache."""
    shape = structure.stream_shape
    if shape is None or not next(structure.model.parameters()).is_cpu:
        return config.accumulation
    tokens_per_image, width = shape
    tokens = (config.threads or 1) * max(TOKENS_PER_THREAD, VALUES_PER_THREAD // width)
    choices = range(config.accumulation, min(rows, rows * tokens_per_image // tokens) + 1, config.accumulation)
    return max((count for count in choices if rows % count == 0), default=config.accumulation)
