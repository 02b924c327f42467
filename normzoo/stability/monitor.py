"""The monitor for a user's own training loop."""

import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..internals import full_tensor
from ..runs.records import Finding, Metrics, PostMortem, Status
from .history import History
from .postmortem import Findings, trace_non_finite, untraced
from .prober import Prober

if TYPE_CHECKING:
    import pandas as pd

_LOSS_EVERY = 10  # steps between the lines that hold a loss alone
_UNKNOWN_LENGTH = 1000  # steps; it sets the windows over which losses are averaged


class StabilityWarning(RuntimeWarning):
    """A probe has crossed its threshold, or the loss has jumped or is not finite."""


class Monitor(Prober):
    """Reads stability probes from any model, keeps them, and warns of trouble. It does not change the training.

        monitor = normzoo.Monitor(model, optimizer)
        ...
        metrics = monitor.step(images, loss=loss)  # after optimizer.step(); empty unless this step is due

    Keys are `blocks/<probe>/<block number>`, and `monitor/<probe>` for the worst block.

    Args:
        model: A zoo model or any other.
        optimizer: Without it there is no update ratio, and gradients are read only if `step` precedes `zero_grad`.
        every: Steps between probes. The first steps get more.
        total_steps: The run's length, so that a short run is probed at least ten times.
        warmup_steps: The warmup's length, so that it is probed five times.
        blocks: The names of the modules to watch, where they are not found by themselves.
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
        super().__init__(model, optimizer, every, total_steps=total_steps, warmup_steps=warmup_steps, blocks=blocks)
        self.lines: list[Metrics] = []  # as in a run's metrics.jsonl
        self._losses = History.for_run(total_steps or _UNKNOWN_LENGTH)
        self._findings = Findings(self.block_names)
        self._origin: Finding | None = None  # of the first value that was not finite
        self._warned: set[str] = set()

    def step(self, *inputs: Any, loss: Tensor | float | None = None, force: bool = False, **keywords: Any) -> Metrics:
        """Counts an update, and returns the probes if they are due. Call it after every update.

        Args:
            inputs: The model's arguments. The first 16 images are probed.
            loss: This step's. With it, a jump is probed at once, and the report has the curve.
            force: Whether to probe now, due or not.
            keywords: The model's keyword arguments.
        """
        value = None if loss is None else float(loss.detach() if isinstance(loss, Tensor) else loss)
        is_finite = value is None or math.isfinite(value)
        has_jumped = value is not None and is_finite and self._losses.is_jump(value)
        if value is not None and is_finite:
            self._losses.add(value, value, 0.0, False)
        is_news = (has_jumped and not self._findings.has_jump) or not (is_finite or self._origin)
        probes = self.probe_if_due(inputs, keywords, force or is_news)

        step = self.steps_taken
        line = {"step": step} | ({} if value is None else {"train/loss": value}) | probes
        if self.optimizer is not None:
            line["lr"] = max(float(group["lr"]) for group in self.optimizer.param_groups)
        if probes or (value is not None and step % _LOSS_EVERY == 0):
            self.lines.append(line)
        if probes:
            self._findings.note(step, probes, self._losses.is_healthy, value if has_jumped else None)
            self._origin = self._origin or self._trace(line)
            for finding in self.findings:
                if finding.signal not in self._warned:
                    self._warned.add(finding.signal)
                    warnings.warn(str(finding), StabilityWarning, stacklevel=2)
        return probes

    def _trace(self, line: Metrics) -> Finding | None:
        origin = trace_non_finite(self.steps_taken, line, self.block_names)
        if origin is None and math.isfinite(line.get("train/loss", 0.0)):
            return None
        if not all(full_tensor(weight).isfinite().all() for weight in self.model.parameters()):
            # The trace would blame whichever layer comes first.
            return untraced(self.steps_taken, "the weights", "an update has made them infinite or NaN")
        return origin or untraced(self.steps_taken, "the output", "the blocks' outputs are finite, and the loss is not")

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each probe, and with a loss for every tenth step, in the columns of a run's metrics."""
        import pandas as pd

        return pd.DataFrame(self.lines)

    @property
    def findings(self) -> list[Finding]:
        """The signals that have gone wrong, earliest first. One that passed while the loss fell is dropped."""
        return self._findings.in_order(self._origin)

    @property
    def status(self) -> Status:
        """`diverged` once a value has not been finite, and until then `unfinished`."""
        return "diverged" if self._origin else "unfinished"

    def post_mortem(self) -> PostMortem:
        """Returns which layer and signal went wrong first. It prints as a run's does."""
        reason = "a value is not finite" if self._origin else "no value has stopped being finite"
        step = self._origin.step if self._origin else self.steps_taken
        return self._findings.post_mortem(step, reason, self._origin, None, self.structure.design)
