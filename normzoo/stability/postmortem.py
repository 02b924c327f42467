"""Which layer and signal went wrong first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..models.design import Design
from ..runs.records import Finding, Metrics, PostMortem, by_block
from .risks import design_risks

_LARGE_STREAM = 1e3
_LOSS = "train/loss"


@dataclass(frozen=True)
class Threshold:
    probe: str
    meaning: str
    above: float = math.inf
    below: float = -math.inf

    def is_crossed(self, value: float) -> bool:
        # An exact 0 is a zero-initialised branch waiting its turn, or attention over one token.
        return math.isfinite(value) and value != 0 and not self.below <= value <= self.above


THRESHOLDS = (
    Threshold("attn_max_logit", "attention logits grew very large", above=1e3),
    Threshold("stream_rms", "the residual stream grew very large", above=_LARGE_STREAM),
    Threshold("token_similarity", "the tokens of an image became the same (rank collapse)", above=0.99),
    Threshold("attn_entropy", "attention collapsed onto single tokens", below=0.05),
    Threshold("dyt_saturation", "DyT or Derf saturated", above=0.9),
    Threshold("update_ratio", "one update moved the weights by over half their size", above=0.5),
    Threshold("grad_rms_over_eps", "gradients fell below the optimiser's ε", below=1.0),
)


class Findings:
    """The first crossing of each threshold in a run, and the first jump of its loss."""

    def __init__(self, block_names: Sequence[str]) -> None:
        self._block_names = block_names
        self._by_signal: dict[str, Finding] = {}
        self._stream_sizes: dict[int, float] = {}  # at the last probe

    @property
    def has_jump(self) -> bool:
        return _LOSS in self._by_signal

    def note(self, step: int, probes: Metrics, is_healthy: bool, jumped_loss: float | None = None) -> None:
        """Takes in one step's probes, and its loss if that has jumped."""
        crossed = self._crossed(step, probes)
        if is_healthy:  # what has passed without harm is no cause of a later failure
            self._by_signal = {signal: finding for signal, finding in self._by_signal.items() if signal in crossed}
        self._by_signal |= {signal: finding for signal, finding in crossed.items() if signal not in self._by_signal}
        sizes = by_block(probes, "stream_rms")
        if jumped_loss is not None:
            self._by_signal.setdefault(_LOSS, self._jump(step, jumped_loss, sizes))
        self._stream_sizes = sizes

    def _crossed(self, step: int, probes: Metrics) -> dict[str, Finding]:
        """Returns, for each probe that is past its threshold, the first block where it is."""
        findings: dict[str, Finding] = {}
        for threshold in THRESHOLDS:
            for index, value in by_block(probes, threshold.probe).items():
                if threshold.is_crossed(value):
                    what = (threshold.probe, value, threshold.meaning)
                    findings.setdefault(threshold.probe, Finding(step, self._block_names[index], *what))
        return findings

    def _jump(self, step: int, loss: float, sizes: Mapping[int, float]) -> Finding:
        """Blames the first block whose stream has doubled since the probe before."""
        grown = [index for index, size in sizes.items() if size > 2 * self._stream_sizes.get(index, math.inf)]
        meaning = "the loss jumped" + (", and this is the first block whose output had doubled" if grown else "")
        layer = self._block_names[grown[0]] if grown else "the output"
        return Finding(step, layer, _LOSS, loss, meaning)

    def in_order(self, origin: Finding | None) -> list[Finding]:
        return [*sorted(self._by_signal.values(), key=lambda finding: finding.step), *([origin] if origin else [])]

    def post_mortem(
        self, step: int, reason: str, origin: Finding | None, checkpoint: str | None, design: Design | None
    ) -> PostMortem:
        """Sums up a failure. `origin` is where a value first stopped being finite."""
        findings = self.in_order(origin)
        first = origin or next(iter(findings), None)
        layer, signal = (first.layer, first.signal) if first else (None, None)
        risks = [risk.text for risk in design_risks(design)] if design else []
        return PostMortem(step, reason, layer, signal, findings, checkpoint, risks)

    def state(self) -> dict[str, Any]:
        findings = {signal: vars(finding) for signal, finding in self._by_signal.items()}
        return {"warnings": findings, "stream_sizes": self._stream_sizes}

    def load(self, state: Mapping[str, Any]) -> None:
        self._by_signal = {signal: Finding(**content) for signal, content in state["warnings"].items()}
        self._stream_sizes = state["stream_sizes"]


def trace_non_finite(step: int, metrics: Metrics, block_names: Sequence[str]) -> Finding | None:
    """Returns the first block with a non-finite output; else the last with such a gradient, which flows backwards."""

    def broken(probe: str) -> list[int]:
        return [index for index, value in by_block(metrics, probe).items() if not math.isfinite(value)]

    if not math.isfinite(metrics.get("blocks/stream_max/input", 0.0)):
        return Finding(step, "the embedding", "stream_max", None, "its output is not finite")
    # Logits too: torch's fused attention can turn a NaN there into a finite output.
    if outputs := sorted([*broken("stream_max"), *broken("attn_max_logit")]):
        layer, input_size = block_names[outputs[0]], by_block(metrics, "stream_max").get(outputs[0] - 1, 0.0)
        if outputs[0] in broken("attn_max_logit") and input_size < _LARGE_STREAM:
            return Finding(step, layer, "attn_max_logit", None, "its attention logits are not finite")
        return Finding(step, layer, "stream_max", None, "values first stop being finite here")
    if not math.isfinite(metrics.get(_LOSS, 0.0)):
        return None
    if gradients := broken("grad_norm"):
        meaning = "the backward pass is not finite from here down"
        return Finding(step, block_names[gradients[-1]], "grad_norm", None, meaning)
    return None


def untraced(step: int, layer: str, meaning: str) -> Finding:
    """Returns a finding for a value that is not finite, and that no block can be blamed for."""
    return Finding(step, layer, "not finite", None, meaning)
