"""Reads every probe of a model at the steps that are due, for the trainer and for the public monitor."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..models.structure import structure_of
from ..runs.records import Metrics
from .activations import has_tokens_first, read_activations
from .parameters import BlockParameters
from .probes import PROBES, Readings, read_back
from .sharpness import measure_sharpness

PROBE_IMAGES = 16
_PROBES_IN_A_SHORT_RUN = 10
_PROBES_IN_WARMUP = 5


class Prober:
    """`Monitor` documents the arguments."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        every: int = 100,
        *,
        total_steps: int | None = None,
        warmup_steps: int = 0,
        blocks: Iterable[str] | None = None,
    ) -> None:
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every}.")
        self.structure = structure_of(model)
        try:
            named = self.structure.blocks if blocks is None else {name: model.get_submodule(name) for name in blocks}
        except AttributeError as error:
            raise ValueError(f"blocks names a module that the model lacks: {error}.") from None
        if not named:
            raise ValueError(f"Found no blocks in this {type(model).__name__}. Name them with blocks=[...].")
        self.block_names = list(named)
        self.steps_taken = 0  # set it when resuming
        self.model = model
        self._blocks = {f"{index:02}": block for index, block in enumerate(named.values())}
        self._parameters = BlockParameters(self.structure, self._blocks)
        self._interval = min(every, max(1, total_steps // _PROBES_IN_A_SHORT_RUN)) if total_steps else every
        self._total_steps = total_steps
        self.warmup_steps = warmup_steps
        self._matrices_before: dict[nn.Parameter, Tensor] = {}
        self._from_update: Readings = {}
        self.optimizer: Any = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it
        self._hooks = []
        if self.optimizer is not None:
            self._hooks.append(self.optimizer.register_step_pre_hook(lambda *_: self._before_update()))
            self._hooks.append(self.optimizer.register_step_post_hook(lambda *_: self._after_update()))

    def is_due(self, step: int) -> bool:
        """Returns whether a step is probed.

        Args:
            step: Counted from 1.
        """
        is_early = step < self._interval and step.bit_count() == 1
        in_warmup = step <= self.warmup_steps and step % math.ceil(self.warmup_steps / _PROBES_IN_WARMUP) == 0
        return step % self._interval == 0 or step == self._total_steps or is_early or in_warmup

    def probe_if_due(self, inputs: Sequence[Any], keywords: Mapping[str, Any], force: bool) -> Metrics:
        """Counts a step, and probes the first images of its batch if it is due or forced."""
        self.steps_taken += 1
        if not (force or self.is_due(self.steps_taken)):
            return {}
        rows = next((len(x) for x in (*inputs, *keywords.values()) if isinstance(x, Tensor) and x.ndim), 0)
        count = rows if has_tokens_first(self.model) else PROBE_IMAGES

        def cut(x: Any) -> Any:
            return x[:count] if isinstance(x, Tensor) and x.ndim and len(x) == rows else x

        return self.measure(*map(cut, inputs), **{name: cut(x) for name, x in keywords.items()})

    def measure(self, *inputs: Any, **keywords: Any) -> Metrics:
        """Returns the probes of the whole of a batch, now. It neither counts a step nor keeps the result.

        Args:
            inputs: The model's arguments.
            keywords: The model's keyword arguments.
        """
        if not inputs and not keywords:
            raise ValueError("Pass a batch of the model's inputs, as in monitor.step(images).")
        from_update, self._from_update = self._from_update, {}
        readings = self._parameters.read_values() | read_activations(self.structure, self._blocks, inputs, keywords)
        return _flatten(readings | (from_update or self._parameters.read_gradients(self.optimizer)))

    def sharpness(self, loss: Callable[[], Tensor]) -> dict[str, float]:
        """Returns the Hessian's top eigenvalue, and the preconditioned one under Adam. Call it outside autocast.

        Args:
            loss: Runs the model on a batch, and returns the loss.
        """
        values = measure_sharpness(self.model, loss, self.optimizer)
        return {f"monitor/{name}": value for name, value in values.items()}

    def close(self) -> None:
        """Removes the optimiser's hooks."""
        for hook in self._hooks:
            hook.remove()

    def _before_update(self) -> None:
        if self.is_due(self.steps_taken + 1):
            self._from_update = self._parameters.read_gradients(self.optimizer)
            self._matrices_before = self._parameters.copy_matrices()

    def _after_update(self) -> None:
        if self._matrices_before:
            self._from_update |= self._parameters.read_update(self._matrices_before)
            self._matrices_before = {}


def _flatten(readings: Readings) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for probe, by_label in read_back(readings).items():
        metrics |= {f"blocks/{probe}/{label}": value for label, value in by_label.items()}
        if values := [value for label, value in by_label.items() if label.isdigit()]:
            worst = min if probe in PROBES.names() and PROBES[probe].worst == "min" else max
            metrics[f"monitor/{probe}"] = math.nan if any(map(math.isnan, values)) else worst(values)
    return metrics
