"""A sweep's answer in plain, unrounded values, for CSV and wandb."""

import re

from ..runs.results import Result
from .analysis import Analysis, ArmAnalysis, Estimate, Point, mean_spike_score, verdict
from .frames import Row

_BLOCK_PROBE = re.compile(r"blocks/([^/]+)/(\d+)")


def _columns(name: str, value: Estimate | None) -> Row:
    return {name: value and value.mean, f"{name}_ci95": value and value.margin}


def _compared(analysis: Analysis, arm: ArmAnalysis, point: Point | None = None) -> Row:
    baseline, difference = analysis.baseline_of(arm), analysis.difference(arm, point)
    return {
        "baseline": baseline and baseline.name,
        **_columns("difference", difference),
        "verdict": verdict(difference),
    }


def _named(analysis: Analysis, arm: ArmAnalysis) -> Row:
    return {"arm": arm.name} | {key: arm.settings.get(key) for key in analysis.keys}


def _identified(analysis: Analysis, arm: ArmAnalysis, result: Result) -> Row:
    trial = {"warmup_steps": result.warmup_steps, "lr": result.lr, "seed": result.seed, "status": result.status}
    return _named(analysis, arm) | trial


def block_records(analysis: Analysis) -> list[Row]:
    """Returns a row for each block of each trial, from its last probe."""
    rows = []
    for arm in analysis.arms:
        for result in arm.results:
            trial, blocks = _identified(analysis, arm, result), dict[int, Row]()
            for key, value in result.last_probes.items():
                if match := _BLOCK_PROBE.fullmatch(key):
                    blocks.setdefault(int(match[2]), {})[match[1]] = value
            steps = {key: result.last_probes[key] for key in ("step", "update_ratio_step") if key in result.last_probes}
            rows += [trial | steps | {"block": block} | blocks[block] for block in sorted(blocks)]
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def records(analysis: Analysis) -> dict[str, list[Row]]:
    """Returns the tables, by the name of their CSV file."""
    arms = [
        _named(analysis, arm)
        | _columns("best_loss", arm.best.loss if arm.best else None)
        | _columns("top1", arm.best.top1 if arm.best else None)
        | {
            "best_lr": arm.best and arm.best.lr,
            "best_warmup_steps": arm.best and arm.best.warmup_steps,
            "best_lr_at_edge": arm.edge,
            "seeds": len(arm.best.losses) if arm.best else 0,
            "lr_sensitivity": arm.lr_sensitivity,
            "largest_stable_lr": arm.whole.largest_stable_lr,
            "fails_above_it": not arm.whole.is_stable_throughout,
            "shortest_warmup_steps": arm.shortest_warmup,
            "failure_rate": arm.failed / arm.scored if arm.scored else None,
            "missing": len(arm.results) - arm.scored,
            "spike_score": mean_spike_score(arm.results),
        }
        | _compared(analysis, arm)
        for arm in analysis.arms
    ]
    cells = [
        _named(analysis, arm)
        | {"warmup_steps": point.warmup_steps, "lr": point.lr}
        | _columns("loss", point.loss)
        | _columns("top1", point.top1)
        | {"seeds": len(point.losses), "failed": point.failed, "missing": point.missing}
        | {"spike_score": mean_spike_score(point.results)}
        | _compared(analysis, arm, point)
        for arm, point in analysis.points
    ]
    trials = [
        _identified(analysis, arm, result)
        | {"loss": result.loss}
        | {"val/loss_init": result.summary.metrics.get("val/loss_init"), "step": result.summary.step}
        | {"train/spike_score": result.summary.metrics.get("train/spike_score")}
        | {"val/top1": None if result.loss is None else result.summary.metrics.get("val/top1"), "folder": result.name}
        for arm in analysis.arms
        for result in arm.results
    ]
    return {"arms": arms, "cells": cells, "trials": trials}
