"""Which layer and signal went wrong first, and which options address that signal."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .monitor import by_block

Finding = dict[str, Any]  # step, layer, signal, value (None if not finite), meaning, remedies

_LARGE_STREAM = 1e3
_RATE = "a lower optim.lr or a longer warmup"
_QK_NORM = ("model.qk_norm=layernorm or cosine", _RATE)


@dataclass(frozen=True)
class Limit:
    probe: str
    meaning: str
    remedies: tuple[str, ...]
    above: float = math.inf
    below: float = -math.inf

    def is_crossed(self, value: float) -> bool:
        # An exact 0 is a zero-initialised branch waiting its turn, or attention over one token.
        return math.isfinite(value) and value != 0 and not self.below <= value <= self.above


LIMITS = (
    Limit("attn_max_logit", "attention logits grew very large", _QK_NORM, above=1e3),
    Limit(
        "stream_rms",
        "the residual stream grew very large",
        ("model.placement=sandwich or res-post", "model.gate=layerscale", _RATE),
        above=_LARGE_STREAM,
    ),
    Limit(
        "token_similarity",
        "the tokens of an image became the same (rank collapse)",
        ("model.placement=pre or deepnorm", "model.gate=layerscale or rezero", _RATE),
        above=0.99,
    ),
    Limit("attn_entropy", "attention collapsed onto single tokens", _QK_NORM, below=0.05),
    Limit("dyt_saturation", "DyT or Derf saturated", ("model.norm=rmsnorm", "model.gate=layerscale", _RATE), above=0.9),
    Limit("update_ratio", "one update moved the weights by over half their size", (_RATE,), above=0.5),
    Limit(
        "grad_rms_over_eps",
        "gradients fell below the optimiser's ε",
        ("a smaller optim.eps", "model.placement=pre", "a larger model.gate_init"),
        below=1.0,
    ),
)
_NON_FINITE_REMEDIES = (_RATE, "optim.clip_grad=1", "a model.norm other than none", "train.precision=bf16 or fp32")


_IS_MOOT: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "optim.clip_grad=1": lambda config: config["optim.clip_grad"],
    "train.precision=bf16 or fp32": lambda config: config["train.precision"] != "fp16",
    "a model.norm other than none": lambda config: config.get("model.norm") != "none",
    "a larger model.gate_init": lambda config: config.get("model.gate", "none") == "none",
    "model.qk_norm=layernorm or cosine": lambda config: config.get("model.qk_norm", "none") != "none",
}


def _is_open(remedy: str, config: Mapping[str, Any]) -> bool:
    """Whether the run can take this remedy, and has not yet."""
    if "model." in remedy and "model.placement" not in config:  # not a zoo model
        return False
    key, _, values = remedy.partition("=")
    return not (_IS_MOOT[remedy](config) if remedy in _IS_MOOT else config.get(key) in values.split(" or "))


def _finding(step: int, layer: str, signal: str, value: float | None, meaning: str, remedies: Sequence[str]) -> Finding:
    return {"step": step, "layer": layer, "signal": signal, "value": value, "meaning": meaning, "remedies": [*remedies]}


def crossed_limits(step: int, metrics: Mapping[str, float], block_names: Sequence[str]) -> dict[str, Finding]:
    """For each probe that is past its limit, the first block where it is."""
    findings = {}
    for limit in LIMITS:
        for index, value in by_block(metrics, limit.probe).items():
            if limit.is_crossed(value):
                findings[limit.probe] = _finding(
                    step, block_names[index], limit.probe, value, limit.meaning, limit.remedies
                )
                break
    return findings


def loss_jump(
    step: int, loss: float, earlier_sizes: Mapping[int, float], metrics: Mapping[str, float], block_names: Sequence[str]
) -> Finding:
    """Blames the first block whose stream has doubled since the probe before."""
    sizes = by_block(metrics, "stream_rms")
    grown = [index for index, size in sizes.items() if size > 2 * earlier_sizes.get(index, math.inf)]
    meaning = "the loss jumped" + (", and this is the first block whose output had doubled" if grown else "")
    remedies = (_RATE, "optim.clip_grad=1", "optim.betas=[0.9,0.95]")
    return _finding(step, block_names[grown[0]] if grown else "the output", "train/loss", loss, meaning, remedies)


def trace_non_finite(step: int, metrics: Mapping[str, float], block_names: Sequence[str]) -> Finding | None:
    """The first block with a non-finite output; else the last with such a gradient, since those flow backwards."""

    def broken(probe: str) -> list[int]:
        return [index for index, value in by_block(metrics, probe).items() if not math.isfinite(value)]

    if not math.isfinite(metrics.get("blocks/stream_max/input", 0.0)):
        return _finding(step, "the embedding", "stream_max", None, "its output is not finite", _NON_FINITE_REMEDIES)
    # Logits too: torch's fused attention can turn a NaN there into a finite output.
    if outputs := sorted([*broken("stream_max"), *broken("attn_max_logit")]):
        layer, input_size = block_names[outputs[0]], by_block(metrics, "stream_max").get(outputs[0] - 1, 0.0)
        if outputs[0] in broken("attn_max_logit") and input_size < _LARGE_STREAM:
            remedies = (*_QK_NORM, *_NON_FINITE_REMEDIES)
            return _finding(step, layer, "attn_max_logit", None, "its attention logits are not finite", remedies)
        return _finding(step, layer, "stream_max", None, "values first stop being finite here", _NON_FINITE_REMEDIES)
    gradients = broken("grad_norm")
    if gradients and math.isfinite(metrics["train/loss"]):
        meaning = "the backward pass is not finite from here down"
        return _finding(step, block_names[gradients[-1]], "grad_norm", None, meaning, _NON_FINITE_REMEDIES)
    return None


def write_post_mortem(
    step: int,
    reason: str,
    origin: Finding | None,
    warnings: Sequence[Finding],
    last_good_checkpoint: str | None,
    config: Mapping[str, Any],
) -> dict[str, Any]:
    """`layer` and `signal` are where a non-finite value arose, or else the earliest of the warnings."""
    findings = [*sorted(warnings, key=lambda finding: finding["step"]), *([origin] if origin else [])]
    first = origin or (findings[0] if findings else {})
    # Later findings are mostly consequences of the first.
    causes = [finding for finding in findings if finding["step"] == findings[0]["step"] or finding is origin]
    remedies = [remedy for finding in causes for remedy in finding["remedies"] if _is_open(remedy, config)]
    return {
        "step": step,
        "reason": reason,
        "layer": first.get("layer"),
        "signal": first.get("signal"),
        "findings": [{key: value for key, value in finding.items() if key != "remedies"} for finding in findings],
        "remedies": list(dict.fromkeys(remedies)) or ["another optim.lr: `normzoo inspect --lr-range` shows the range"],
        "last_good_checkpoint": last_good_checkpoint,
    }


def post_mortem_lines(status: str, post_mortem: Mapping[str, Any]) -> list[str]:
    lines = [f"{status.capitalize()} at step {post_mortem['step']}: {post_mortem['reason']}."]
    for finding in post_mortem["findings"]:
        value = "" if finding["value"] is None else f" {finding['value']:.3g}"
        lines.append(f"Step {finding['step']}, {finding['layer']}: {finding['meaning']} ({finding['signal']}{value}).")
    if not post_mortem["findings"]:
        lines.append("No probe of a block crossed its limit.")
    return [*lines, f"Try: {'; '.join(post_mortem['remedies'])}."]
