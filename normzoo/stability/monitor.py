"""The public monitor, for normzoo's trainer and for a user's own loop."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .parameters import BlockParameters
from .probes import Readings, find_blocks, read_activations
from .sharpness import measure_sharpness

PROBE_IMAGES = 16
_PROBES_IN_A_SHORT_RUN = 10
_PROBES_IN_WARMUP = 5
_LOW_IS_BAD = ("attn_entropy", "grad_rms_over_eps")


class Monitor:
    """Reads stability probes from any timm model, without changing its training.

        monitor = normzoo.Monitor(model, optimizer)
        ...
        metrics = monitor.step(images)  # after optimizer.step(); empty unless this step is due

    Keys are `blocks/<probe>/<block number>`, and `monitor/<probe>` for the worst block. Without an optimiser
    there is no update ratio, and gradients are read if `step` comes before `zero_grad`. `total_steps` and
    `warmup_steps` make it probe more often in a short run and in warmup. `blocks` names the modules to watch
    where they are not found by themselves.
    """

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
        try:
            named = find_blocks(model) if blocks is None else {name: model.get_submodule(name) for name in blocks}
        except AttributeError as error:
            raise ValueError(f"blocks names a module that the model lacks: {error}.") from None
        if not named:
            raise ValueError(f"Found no blocks in this {type(model).__name__}. Name them with blocks=[...].")
        self.block_names = list(named)
        self.steps_taken = 0  # set it when resuming
        self._model = model
        self._blocks = {f"{index:02}": block for index, block in enumerate(named.values())}
        self._parameters = BlockParameters(model, self._blocks)
        self._interval = min(every, max(1, total_steps // _PROBES_IN_A_SHORT_RUN)) if total_steps else every
        self._total_steps = total_steps
        self._warmup_steps = warmup_steps
        self._matrices_before: dict[nn.Parameter, Tensor] = {}
        self._from_update: Readings = {}
        self._optimizer: Any = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it
        self._hooks = []
        if self._optimizer is not None:
            self._hooks.append(self._optimizer.register_step_pre_hook(lambda *_: self._before_update()))
            self._hooks.append(self._optimizer.register_step_post_hook(lambda *_: self._after_update()))

    def is_due(self, step: int) -> bool:
        """Steps count from 1."""
        is_early = step < self._interval and step.bit_count() == 1
        in_warmup = step <= self._warmup_steps and step % math.ceil(self._warmup_steps / _PROBES_IN_WARMUP) == 0
        return step % self._interval == 0 or step == self._total_steps or is_early or in_warmup

    def step(self, *inputs: Any, force: bool = False) -> dict[str, float]:
        """Call it after every update, with the model's arguments. It probes the first 16 images, if due or forced."""
        self.steps_taken += 1
        if not (force or self.is_due(self.steps_taken)):
            return {}
        return self.measure(*(x[:PROBE_IMAGES] if isinstance(x, Tensor) and x.ndim else x for x in inputs))

    def measure(self, *inputs: Any) -> dict[str, float]:
        """Probes now, on the whole of the given batch."""
        if not inputs:
            raise ValueError("Pass a batch of the model's inputs, as in monitor.step(images).")
        from_update, self._from_update = self._from_update, {}
        readings = read_activations(self._model, self._blocks, inputs) | self._parameters.read_values()
        return _flatten(readings | (from_update or self._parameters.read_gradients(self._optimizer)))

    def sharpness(self, loss: Callable[[], Tensor]) -> dict[str, float]:
        """The Hessian's top eigenvalue, and Adam's preconditioned one if that is the optimiser.

        `loss` runs the model on a batch and returns the loss. Call this outside autocast.
        """
        values = measure_sharpness(self._model, loss, self._optimizer)
        return {f"monitor/{name}": value for name, value in values.items()}

    def close(self) -> None:
        """Removes the optimiser's hooks."""
        for hook in self._hooks:
            hook.remove()

    def _before_update(self) -> None:
        if self.is_due(self.steps_taken + 1):
            self._from_update = self._parameters.read_gradients(self._optimizer)
            self._matrices_before = self._parameters.copy_matrices()

    def _after_update(self) -> None:
        if self._matrices_before:
            self._from_update |= self._parameters.read_update(self._matrices_before)
            self._matrices_before = {}


def _flatten(readings: Readings) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for probe, by_label in readings.items():
        metrics |= {f"blocks/{probe}/{label}": value for label, value in by_label.items()}
        if values := [value for label, value in by_label.items() if label.isdigit()]:
            worst = min if probe in _LOW_IS_BAD else max
            metrics[f"monitor/{probe}"] = math.nan if any(map(math.isnan, values)) else worst(values)
    return metrics


def by_block(metrics: Mapping[str, Any], probe: str) -> dict[int, float]:
    """One probe's values by block number, from a monitor's result or a line of metrics.jsonl."""
    prefix = f"blocks/{probe}/"
    labels = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
    return {int(label): math.nan if value is None else value for label, value in labels.items() if label.isdigit()}
