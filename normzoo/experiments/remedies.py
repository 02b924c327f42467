"""The changes worth trying on a failed run, the likeliest first."""

from typing import Any

from ..config.schedule import Schedule
from ..config.schema import Config
from ..models.design import Design
from ..models.mup import RULES
from ..stability.risks import design_risks

Change = dict[str, Any]  # config overrides

_USUAL_LR = {"sgd": 3e-2}
_USUAL_ADAPTIVE_LR = 1e-3
_STRONG_DECAY = 0.01  # the share by which an update shrinks the weights
_LARGE_EPS = 1e-5
_WARMUP_SHARE = 1 / 3  # of the run, for a longer warmup


def _lr(config: Config, value: float) -> Change:
    floor = (
        {"optim.min_lr": float(f"{config.optim.min_lr * value / config.optim.lr:.3g}")} if config.optim.min_lr else {}
    )
    return {"optim.lr": float(f"{value:.3g}")} | floor


def _usual_lr(config: Config) -> float:
    rule = RULES.get(config.optim.name)
    return _USUAL_LR.get(rule.update if rule else "", _USUAL_ADAPTIVE_LR)


def _learning_rates(config: Config, has_diverged: bool) -> list[Change]:
    """Returns two to try. A run that merely never learned may have too low a one."""
    lr, usual = config.optim.lr, _usual_lr(config)
    if lr < usual / 30 and not has_diverged:
        values = [usual, usual / 10]
    elif lr > 300 * usual:
        values = [usual, 10 * usual]
    else:
        values = [lr / 10, lr / 100, *[10 * lr] * (lr < usual and not has_diverged)]
    return [_lr(config, value) for value in values]


def single_changes(config: Config, design: Design | None, schedule: Schedule, has_diverged: bool) -> list[Change]:
    optim = config.optim
    first_lr, *other_lrs = _learning_rates(config, has_diverged)
    shrinks = optim.weight_decay * (1 if optim.independent_decay else min(optim.lr, 10 * _usual_lr(config)))
    warmup = min(schedule.steps // 2, max(4 * schedule.warmup_steps, round(_WARMUP_SHARE * min(schedule.steps, 3000))))
    has_attention = design is not None and "attention" in design.roles
    candidates = [
        *((True, risk.overrides) for risk in (design_risks(design) if design else ())),
        (True, first_lr),
        (config.train.precision == "fp16", {"train.precision": "fp32"}),
        (shrinks > _STRONG_DECAY, {"optim.weight_decay": 0}),
        ((optim.eps or 0) > _LARGE_EPS or optim.eps == 0, {"optim.eps": "auto"}),
        ((optim.momentum or 0) > 0.95, {"optim.momentum": "auto"}),
        *((True, change) for change in other_lrs),
        (warmup > 1.5 * schedule.warmup_steps, {"optim.warmup_steps": warmup}),
        (not optim.clip_grad or optim.clip_grad > 10, {"optim.clip_grad": 1}),
        (has_attention and design is not None and design.qk_norm == "none", {"model.qk_norm": "layernorm"}),
        (design is not None and design.gate == "none", {"model.gate": "layerscale"}),
    ]
    return [change for applies, change in candidates if applies]


def combined_changes(config: Config, design: Design | None, has_diverged: bool) -> list[Change]:
    """Returns what to try when no single change works: each learning rate, with all the design's risks removed."""
    safe = {key: value for risk in (design_risks(design) if design else ()) for key, value in risk.overrides.items()}
    lowest = [_lr(config, min(config.optim.lr, _usual_lr(config)) / 1000)] if config.optim.lr and has_diverged else []
    return [safe | change for change in [*_learning_rates(config, has_diverged) * bool(safe), *lowest]]
