"""The tasks: a loss and a validation each."""

from typing import Any

from ..config.schema import Config
from ..data.batches import InputFormat
from .base import Task
from .classification import Classification
from .diffusion import Diffusion


def create_task(config: Config, inputs: InputFormat, model: Any) -> Task:
    if config.diffusion is None:
        return Classification(config, inputs)
    return Diffusion(config, inputs, model.label_drop_rate)
