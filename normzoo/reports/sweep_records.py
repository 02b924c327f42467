"""A study's answer in plain, unrounded values, for CSV, pandas and wandb."""

import itertools
import re

from ..config.values import as_number
from ..runs.results import SAMPLE_SCORES, Result
from .analysis import Analysis
from .arms import ArmAnalysis
from .curves import mean_spike_score
from .frames import Row
from .setting import Setting
from .verdicts import Estimate, Verdict

_BLOCK_PROBE = re.compile(r"blocks/([^/]+)/(\d+)")


def _columns(name: str, value: Estimate | None) -> Row:
    return {name: value and value.mean, f"{name}_ci95": value and value.margin}


def _judged(setting: Setting, verdict: Verdict | None, difference: Estimate | None = None) -> Row:
    compared = _columns("difference", verdict.difference if verdict else difference)
    return {"baseline": setting.baseline and setting.baseline.id, **compared, "verdict": verdict and verdict.word}


def _named(setting: Setting, arm: ArmAnalysis) -> Row:
    place = {"study": setting.study} if setting.study else {}
    place |= {key: as_number(text) for key, text in setting.values.items()}
    return {"arm": arm.id} | arm.settings | place | {"name": arm.name}


def _identified(setting: Setting, arm: ArmAnalysis, result: Result) -> Row:
    trial = {"warmup_steps": result.warmup_steps, "lr": result.lr, "seed": result.seed, "status": result.status}
    return _named(setting, arm) | trial


def _alike(rows: list[Row]) -> list[Row]:
    """Gives all the same columns, with those that name an arm first."""
    leading = (key for row in rows for key in itertools.takewhile(lambda key: key != "name", row))
    columns = dict.fromkeys([*leading, *(key for row in rows for key in row)])
    return [columns | row for row in rows]


def block_records(analysis: Analysis) -> list[Row]:
    """Returns a row for each block of each trial, from its last probe."""
    rows = []
    for setting, arm in analysis.pairs:
        for result in arm.results:
            trial, blocks = _identified(setting, arm, result), dict[int, Row]()
            for key, value in result.last_probes.items():
                if match := _BLOCK_PROBE.fullmatch(key):
                    blocks.setdefault(int(match[2]), {})[match[1]] = value
            steps = {key: result.last_probes[key] for key in ("step", "update_ratio_step") if key in result.last_probes}
            rows += [trial | steps | {"block": block} | blocks[block] for block in sorted(blocks)]
    return _alike(rows)


def _arm(setting: Setting, arm: ArmAnalysis) -> Row:
    verdict, usable = setting.verdict(arm), arm.curve.usable
    row = _named(setting, arm) | {"control": arm is setting.control, "steps": arm.lengths[1] or None}
    row |= _columns("best_loss", arm.mean()) | _judged(setting, verdict, setting.difference(arm))
    row |= {
        "trend": setting.trend(arm),
        **dict(zip(("speedup", "speedup_seconds"), setting.speedups(arm), strict=True)),
    }
    row |= {"caveat": setting.caveat(arm), "margin": setting.margin(), "more_seeds": verdict and verdict.more_seeds}
    for column, score in {"top1": "val/top1", **{f"test_{n}": f"test/{n}" for n in ("top1", "loss", "fid")}}.items():
        row |= _columns(column, arm.mean(score)) | _columns(f"{column}_difference", setting.difference(arm, score))
    if len(setting.distances(arm)) > 1:  # FIDs of several kinds share no column
        row |= {column: None for column in row if column.startswith("test_fid")}
    row |= {"parameters": arm.cost("parameters"), "flops": arm.cost("flops_per_image")}
    row |= {name: arm.cost(name) for name in ("images_per_second", "peak_memory")}
    return row | {
        "seeds": len(arm.scored),
        "failed": arm.failed,
        "best_lr": arm.best and arm.best.lr,
        **{f"best_{key}": value for key, value in arm.tuned.items()},
        "best_warmup_steps": arm.best and arm.best.warmup_steps,
        "best_lr_at_edge": arm.edge,
        "usable_lr_min": usable[0].lr if usable else None,
        "usable_lr_max": usable[-1].lr if usable else None,
        "lr_sensitivity": arm.curve.lr_sensitivity,
        "largest_stable_lr": arm.whole.largest_stable_lr,
        "fails_above_it": not arm.whole.is_stable_throughout,
        "shortest_warmup_steps": arm.shortest_warmup,
        "failure_rate": sum(result.has_failed for result in arm.ended) / len(arm.ended) if arm.ended else None,
        "missing": len(arm.results) - len(arm.ended),
        "spike_score": mean_spike_score(arm.results),
    }


def records(analysis: Analysis) -> dict[str, list[Row]]:
    """Returns the tables, by the name of their CSV file."""
    scale = [
        _named(setting, arm)
        | {"steps": steps}
        | _columns("loss", arm.mean(share=share))
        | _columns("top1", arm.mean("val/top1", share))
        | _judged(setting, setting.verdict(arm, share), setting.difference(arm, share=share))
        | {"trend": setting.trend(arm)}
        for setting, arm in analysis.pairs
        for share, steps in arm.lengths.items()
        if arm.scored
    ]
    cells = [
        _named(setting, arm)
        | {"warmup_steps": point.warmup_steps, "lr": point.lr}
        | _columns("loss", point.loss)
        | _columns("top1", point.top1)
        | {"seeds": len(point.losses), "failed": point.failed, "missing": point.missing}
        | {"spike_score": mean_spike_score(point.results)}
        | _judged(setting, setting.at_cell(arm, point))
        for setting, arm in analysis.pairs
        for point in arm.whole.points
    ]
    trials = [
        _identified(setting, arm, result)
        | {"loss": result.loss, "step": result.summary.step}
        | {key: result.summary.metrics.get(key) for key in ("val/loss_init", "train/spike_score")}
        | {"val/top1": None if result.loss is None else result.summary.metrics.get("val/top1"), "folder": result.name}
        | {f"test/{name}": result.test[f"val/{name}"] for name in ("loss", "top1") if f"val/{name}" in result.test}
        | {f"test/{name}": value for name, value in result.test.items() if name in SAMPLE_SCORES}
        | {f"loss/{steps}": result.score("val/loss", steps) for steps in sorted(result.cooldowns)}
        | ({"phase": result.record.phase} if setting.comparison else {})
        | {key: result.record.config.get(key) for key in (setting.comparison.tuned if setting.comparison else ())}
        for setting, arm in analysis.pairs
        for result in arm.results
    ]
    tables = {"arms": [_arm(*pair) for pair in analysis.pairs], "scale": scale, "cells": cells, "trials": trials}
    return {name: _alike(rows) for name, rows in tables.items()}
