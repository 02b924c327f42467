"""What the loop needs to know about a task."""

from pathlib import Path

from torch import Tensor, nn

from ..config.schema import Config
from ..data.batches import Batch, InputFormat
from ..data.draws import Draws

Examples = dict[str, Tensor]  # each with one row for each image


class Task:
    score_names: tuple[str, ...]

    def __init__(self, config: Config, inputs: InputFormat) -> None:
        self.config = config
        self.inputs = inputs

    def examples(self, batch: Batch, draws: Draws) -> Examples:
        """A training batch, with everything that is random about it."""
        raise NotImplementedError

    def loss(self, model: nn.Module, examples: Examples) -> Tensor:
        """The mean training loss."""
        raise NotImplementedError

    def scores(self, model: nn.Module, batch: Batch, positions: list[int]) -> dict[str, Tensor]:
        """Validation scores for each image, `loss` among them. `positions` are the images' places in the split."""
        raise NotImplementedError

    def draw_samples(self, model: nn.Module, path: Path) -> Path | None:
        """Saves a picture of what the model makes, for tasks that have one."""
        return None
