"""What a run stores, as typed records. `to_json` and `from_json` give and take the files' own layout."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from torch import Tensor

from . import migrations

FORMAT_VERSION = 1
ENDED = ("completed", "diverged", "collapsed")  # the statuses that are results
FAILED = ("diverged", "collapsed")

Status = Literal["completed", "diverged", "collapsed", "interrupted", "crashed", "unfinished"]
Metrics = dict[str, float]  # as in a line of metrics.jsonl


@dataclass(frozen=True)
class Finding:
    """A signal that went wrong, and where."""

    step: int
    layer: str
    signal: str
    value: float | None  # None if it was not finite
    meaning: str

    def __str__(self) -> str:
        value = "" if self.value is None else f" {self.value:.3g}"
        return f"Step {self.step}, {self.layer}: {self.meaning} ({self.signal}{value})."


@dataclass(frozen=True)
class PostMortem:
    """`layer` and `signal` are where a value first stopped being finite, or else those of the earliest finding."""

    step: int
    reason: str
    layer: str | None
    signal: str | None
    findings: list[Finding]
    last_good_checkpoint: str | None
    risks: list[str] = field(default_factory=list)  # of the design, whatever the probes saw

    def lines(self, status: str) -> list[str]:
        findings = list(map(str, self.findings)) or ["No probe of a block crossed its threshold."]
        return [
            f"{status.capitalize()} at step {self.step}: {self.reason}.",
            *(f"The design's own risk: {risk}." for risk in self.risks),
            *(f"Seen: {finding}" for finding in findings),
        ]

    def __str__(self) -> str:
        return "\n  ".join(self.lines("post-mortem"))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "PostMortem":
        return cls(**{**content, "findings": [Finding(**finding) for finding in content["findings"]]})


@dataclass(frozen=True)
class Proxy:
    """What a proxy stands for."""

    of: str  # the model's name
    width: int
    full_width: int
    flops_share: float | None  # None where they cannot be counted

    def __str__(self) -> str:
        share = f", at {100 * self.flops_share:.2g}% of its FLOPs" if self.flops_share else ""
        return f"a proxy of {self.of}, of width {self.width} for {self.full_width}{share}"


@dataclass(frozen=True)
class Summary:
    """`summary.json`. A run without that file is `unfinished`."""

    status: Status = "unfinished"
    step: int | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)  # the last of each; None where there is none
    steps: int | None = None
    warmup_steps: int | None = None
    beats_prior: bool | None = None
    post_mortem: PostMortem | None = None
    blocks: list[str] = field(default_factory=list)
    parameters: int | None = None
    flops_per_image: int | None = None  # of a forward pass
    proxy: Proxy | None = None
    bottleneck: str | None = None  # why the model is too narrow to learn as a wider one does
    seconds: float | None = None
    images_per_second: float | None = None
    peak_memory: int | None = None  # bytes
    design: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def objective(self) -> float | None:
        return objective(self.status, self.metrics)

    def to_json(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "metrics" and (value or key != "error")}
        own |= {"post_mortem": self.post_mortem and asdict(self.post_mortem), "objective": self.objective}
        own["proxy"] = self.proxy and asdict(self.proxy)
        return {"format_version": FORMAT_VERSION, "status": self.status, "step": self.step, **self.metrics, **own}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Summary":
        names, content = {each.name for each in fields(cls)}, migrations.summary(content)
        own = {key: value for key, value in content.items() if key in names}
        own["post_mortem"] = content.get("post_mortem") and PostMortem.from_json(content["post_mortem"])
        own["proxy"] = content.get("proxy") and Proxy(**content["proxy"])
        return cls(
            metrics={k: v for k, v in content.items() if k not in {*names, "format_version", "objective"}}, **own
        )


@dataclass(frozen=True)
class Checkpoint:
    """`checkpoints/step-N.pt`. docs/training.md describes each key."""

    step: int
    model: dict[str, Tensor]
    model_ema: dict[str, Tensor] | None
    optimizer: dict[str, Any]
    scaler: dict[str, Any] | None
    config: dict[str, Any]
    watch: dict[str, Any]
    results: Metrics = field(default_factory=dict)
    seconds: float = 0.0
    metric_lines: int = 0
    last_good_step: int | None = None
    optimizer_groups: list[list[str]] | None = None
    spike_guard: dict[str, Any] | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)


def objective(status: str, metrics: Mapping[str, Any]) -> float | None:
    """Returns the loss that a sweep scores, or None for a run that has not ended.

    That is the final validation loss, or the initial one if the run diverged. A failed run never beats the prior.
    """
    if status not in ENDED:
        return None

    def first_finite(*keys: str) -> list[float]:
        return [loss for key in keys if (loss := metrics.get(key)) is not None and math.isfinite(loss)][:1]

    own = first_finite(*["val/loss"] * (status != "diverged"), "val/loss_init")
    prior = first_finite("val/loss_prior", "val/mse_prior")
    return max(own if own and status == "completed" else own + prior, default=None)


def cooldown_key(steps: int, score: str) -> str:
    """Returns where a summary has a score of the fork that ended at that step."""
    return f"cooldown/{steps}/{score}"


def by_block(metrics: Mapping[str, Any], probe: str) -> dict[int, float]:
    """Returns one probe's values by block number, from a monitor's result or a line of metrics.jsonl."""
    prefix = f"blocks/{probe}/"
    labels = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
    return {int(label): math.nan if value is None else value for label, value in labels.items() if label.isdigit()}


def probes_in(metrics: Mapping[str, Any]) -> list[str]:
    """Returns the names of the probes that have a value for some block."""
    parts = (key.split("/") for key in metrics if key.startswith("blocks/"))
    return list(dict.fromkeys(probe for _, probe, label in parts if label.isdigit()))
