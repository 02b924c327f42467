"""A sweep's answer in plain, unrounded values, for CSV and wandb."""

import re

from ..runs.results import Result
from .analysis import Analysis, ArmAnalysis
from .curves import Point, mean_spike_score
from .frames import Row
from .verdicts import Estimate, verdict

_BLOCK_PROBE = re.compile(r"blocks/([^/]+)/(\d+)")


def _columns(name: str, value: Estimate | None) -> Row:
    return {name: value and value.mean, f"{name}_ci95": value and value.margin}


def _compared(analysis: Analysis, arm: ArmAnalysis, point: Point | None = None) -> Row:
    baseline, difference = analysis.baseline_of(arm), analysis.difference(arm, point)
    result = None if point else analysis.verdict(arm)
    return {
        "baseline": baseline and baseline.id,
        **_columns("difference", difference),
        "verdict": verdict(difference) if point else result and result.word,
    }


def _headline(analysis: Analysis, arm: ArmAnalysis) -> Row:
    usable, result, comparison = arm.curve.usable, analysis.verdict(arm), analysis.comparison
    row: Row = {"caveat": result and analysis.caveat(arm, analysis.baseline_of(arm)), "name": arm.name}
    row |= {"usable_lr_min": usable[0].lr if usable else None, "usable_lr_max": usable[-1].lr if usable else None}
    if comparison is None:
        return row
    tuned = {f"best_{comparison.tuned}": arm.tuned_value} if comparison.tuned else {}
    return row | {"margin": analysis.margin(arm), "more_seeds": result and result.more_seeds} | tuned


def _phase(analysis: Analysis, result: Result) -> Row:
    if (comparison := analysis.comparison) is None:
        return {}
    tuned = {comparison.tuned: result.record.config.get(comparison.tuned)} if comparison.tuned else {}
    return {"phase": "tuning" if result.seed == comparison.tuning_seed else "scoring"} | tuned


def _named(analysis: Analysis, arm: ArmAnalysis) -> Row:
    return {"arm": arm.id} | {key: arm.settings.get(key) for key in analysis.keys}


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
        | _columns("best_loss", arm.final.loss if arm.final else None)
        | _columns("top1", arm.final.top1 if arm.final else None)
        | {
            "best_lr": arm.best and arm.best.lr,
            "best_warmup_steps": arm.best and arm.best.warmup_steps,
            "best_lr_at_edge": arm.edge,
            "seeds": len(arm.final.losses) if arm.final else 0,
            "lr_sensitivity": arm.curve.lr_sensitivity,
            "largest_stable_lr": arm.whole.largest_stable_lr,
            "fails_above_it": not arm.whole.is_stable_throughout,
            "shortest_warmup_steps": arm.shortest_warmup,
            "failure_rate": arm.failed / arm.scored if arm.scored else None,
            "missing": len(arm.results) - arm.scored,
            "spike_score": mean_spike_score(arm.results),
        }
        | _compared(analysis, arm)
        | _headline(analysis, arm)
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
        | _phase(analysis, result)
        for arm in analysis.arms
        for result in arm.results
    ]
    return {"arms": arms, "cells": cells, "trials": trials}
