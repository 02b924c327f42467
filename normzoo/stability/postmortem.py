"""Which layer and signal went wrong first, and which options address that signal."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ..models.design import Design
from ..runs.records import Finding, Metrics, PostMortem, by_block
from .risks import design_risks

_LARGE_STREAM = 1e3
_LOSS = "train/loss"


class Remedy(StrEnum):
    LOWER_LR = "a lower optim.lr or a longer warmup"
    OTHER_LR = "another optim.lr: `normzoo inspect --lr-range` shows the range"
    CLIP = "optim.clip_grad=1"
    BETAS = "optim.betas=[0.9,0.95]"
    SMALLER_EPS = "a smaller optim.eps"
    WIDER_FLOATS = "train.precision=bf16 or fp32"
    QK_NORM = "model.qk_norm=layernorm or cosine"
    NORM_AFTER = "model.placement=sandwich or res-post"
    PRE_OR_DEEPNORM = "model.placement=pre or deepnorm"
    PRE = "model.placement=pre"
    LAYERSCALE = "model.gate=layerscale"
    SMALL_GATE = "model.gate=layerscale or rezero"
    LARGER_GATE = "a larger model.gate_init"
    RMSNORM = "model.norm=rmsnorm"


def _zoo_option_is_not(option: str, *values: str) -> Callable[[Mapping[str, Any]], bool]:
    return lambda config: "model.placement" in config and config.get(f"model.{option}") not in values


# Whether a run with this flat config can take the remedy, and has not yet. The others are always open.
_IS_OPEN: dict[str, Callable[[Mapping[str, Any]], bool]] = {
    Remedy.CLIP: lambda config: not config.get("optim.clip_grad"),
    Remedy.BETAS: lambda config: config.get("optim.betas") != [0.9, 0.95],
    Remedy.WIDER_FLOATS: lambda config: config.get("train.precision", "fp16") == "fp16",
    Remedy.QK_NORM: lambda config: "model.placement" in config and config.get("model.qk_norm", "none") == "none",
    Remedy.NORM_AFTER: _zoo_option_is_not("placement", "sandwich", "res-post"),
    Remedy.PRE_OR_DEEPNORM: _zoo_option_is_not("placement", "pre", "deepnorm"),
    Remedy.PRE: _zoo_option_is_not("placement", "pre"),
    Remedy.LAYERSCALE: _zoo_option_is_not("gate", "layerscale"),
    Remedy.SMALL_GATE: _zoo_option_is_not("gate", "layerscale", "rezero"),
    Remedy.LARGER_GATE: _zoo_option_is_not("gate", "none"),
    Remedy.RMSNORM: _zoo_option_is_not("norm", "rmsnorm"),
}
_COVERS: dict[str, str] = {Remedy.PRE: Remedy.PRE_OR_DEEPNORM, Remedy.LAYERSCALE: Remedy.SMALL_GATE}
_FOR_ATTENTION = (Remedy.QK_NORM, Remedy.LOWER_LR)
_FOR_NON_FINITE = (Remedy.LOWER_LR, Remedy.CLIP, Remedy.WIDER_FLOATS)


@dataclass(frozen=True)
class Threshold:
    probe: str
    meaning: str
    remedies: tuple[Remedy, ...]
    above: float = math.inf
    below: float = -math.inf

    def is_crossed(self, value: float) -> bool:
        # An exact 0 is a zero-initialised branch waiting its turn, or attention over one token.
        return math.isfinite(value) and value != 0 and not self.below <= value <= self.above


THRESHOLDS = (
    Threshold("attn_max_logit", "attention logits grew very large", _FOR_ATTENTION, above=1e3),
    Threshold(
        "stream_rms",
        "the residual stream grew very large",
        (Remedy.NORM_AFTER, Remedy.LAYERSCALE, Remedy.LOWER_LR),
        above=_LARGE_STREAM,
    ),
    Threshold(
        "token_similarity",
        "the tokens of an image became the same (rank collapse)",
        (Remedy.PRE_OR_DEEPNORM, Remedy.SMALL_GATE, Remedy.LOWER_LR),
        above=0.99,
    ),
    Threshold("attn_entropy", "attention collapsed onto single tokens", _FOR_ATTENTION, below=0.05),
    Threshold(
        "dyt_saturation", "DyT or Derf saturated", (Remedy.RMSNORM, Remedy.LAYERSCALE, Remedy.LOWER_LR), above=0.9
    ),
    Threshold("update_ratio", "one update moved the weights by over half their size", (Remedy.LOWER_LR,), above=0.5),
    Threshold(
        "grad_rms_over_eps",
        "gradients fell below the optimiser's ε",
        (Remedy.SMALLER_EPS, Remedy.PRE, Remedy.LARGER_GATE),
        below=1.0,
    ),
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
                    what = (threshold.probe, value, threshold.meaning, threshold.remedies)
                    findings.setdefault(threshold.probe, Finding(step, self._block_names[index], *what))
        return findings

    def _jump(self, step: int, loss: float, sizes: Mapping[int, float]) -> Finding:
        """Blames the first block whose stream has doubled since the probe before."""
        grown = [index for index, size in sizes.items() if size > 2 * self._stream_sizes.get(index, math.inf)]
        meaning = "the loss jumped" + (", and this is the first block whose output had doubled" if grown else "")
        layer = self._block_names[grown[0]] if grown else "the output"
        return Finding(step, layer, _LOSS, loss, meaning, (Remedy.LOWER_LR, Remedy.CLIP, Remedy.BETAS))

    def in_order(self, origin: Finding | None) -> list[Finding]:
        return [*sorted(self._by_signal.values(), key=lambda finding: finding.step), *([origin] if origin else [])]

    def post_mortem(
        self,
        step: int,
        reason: str,
        origin: Finding | None,
        checkpoint: str | None,
        config: Mapping[str, Any],
        design: Design | None,
    ) -> PostMortem:
        """Sums up a failure.

        `origin` is where a value first stopped being finite, and `config` is the run's flat one.
        """
        findings = self.in_order(origin)
        first = origin or next(iter(findings), None)
        # Later findings are mostly consequences of the first.
        causes = [finding for finding in findings if finding.step == findings[0].step or finding is origin]
        offered = dict.fromkeys(remedy for finding in causes for remedy in finding.remedies)
        remedies = [str(remedy) for remedy in offered if remedy not in _IS_OPEN or _IS_OPEN[remedy](config)]
        layer, signal = (first.layer, first.signal) if first else (None, None)
        risks = design_risks(design) if design else []
        changes = list(dict.fromkeys(risk.change for risk in risks))
        covered = {_COVERS.get(remedy) for remedy in [*changes, *remedies]}
        remedies = [remedy for remedy in remedies if remedy not in covered]
        remedies = list(dict.fromkeys([*changes, *(remedies or [str(Remedy.OTHER_LR)])]))
        return PostMortem(step, reason, layer, signal, findings, remedies, checkpoint, [risk.text for risk in risks])

    def state(self) -> dict[str, Any]:
        findings = {signal: finding.to_json() for signal, finding in self._by_signal.items()}
        return {"warnings": findings, "stream_sizes": self._stream_sizes}

    def load(self, state: Mapping[str, Any]) -> None:
        self._by_signal = {signal: Finding.from_json(content) for signal, content in state["warnings"].items()}
        self._stream_sizes = state["stream_sizes"]


def trace_non_finite(step: int, metrics: Metrics, block_names: Sequence[str]) -> Finding | None:
    """Returns the first block with a non-finite output; else the last with such a gradient, which flows backwards."""

    def broken(probe: str) -> list[int]:
        return [index for index, value in by_block(metrics, probe).items() if not math.isfinite(value)]

    if not math.isfinite(metrics.get("blocks/stream_max/input", 0.0)):
        return Finding(step, "the embedding", "stream_max", None, "its output is not finite", _FOR_NON_FINITE)
    # Logits too: torch's fused attention can turn a NaN there into a finite output.
    if outputs := sorted([*broken("stream_max"), *broken("attn_max_logit")]):
        layer, input_size = block_names[outputs[0]], by_block(metrics, "stream_max").get(outputs[0] - 1, 0.0)
        if outputs[0] in broken("attn_max_logit") and input_size < _LARGE_STREAM:
            remedies = (*_FOR_ATTENTION, *_FOR_NON_FINITE)
            return Finding(step, layer, "attn_max_logit", None, "its attention logits are not finite", remedies)
        return Finding(step, layer, "stream_max", None, "values first stop being finite here", _FOR_NON_FINITE)
    if not math.isfinite(metrics.get(_LOSS, 0.0)):
        return None
    if gradients := broken("grad_norm"):
        meaning = "the backward pass is not finite from here down"
        return Finding(step, block_names[gradients[-1]], "grad_norm", None, meaning, _FOR_NON_FINITE)
    return None


def untraced(step: int, layer: str, meaning: str) -> Finding:
    """Returns a finding for a value that is not finite, and that no block can be blamed for."""
    return Finding(step, layer, "not finite", None, meaning, _FOR_NON_FINITE)
