"""A study's CSV file, with a row for each trial. A probe's cell holds its last value in each block."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from studies import Study

from normzoo.reports.analysis import ArmAnalysis
from normzoo.runs.records import Summary, by_block
from normzoo.runs.results import Arm, Result
from normzoo.runs.trials import TrialRecord

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def arm_overrides(parameters: dict[str, str]) -> str:
    return " ".join(f"{key}={text}" for key, text in parameters.items() if key not in ("optim.lr", "seed"))


def as_row(study: Study, result: Result) -> Row:
    summary = result.summary
    return {
        "arm": arm_overrides(result.record.parameters),
        "lr": result.lr,
        "seed": result.seed,
        "warmup_steps": result.warmup_steps,
        "status": result.status,
        "beats_prior": int(bool(summary.beats_prior)),
        "step": summary.step,
        "loss": f"{result.loss:.6g}",
        "loss_init": f"{result.loss_init:.6g}",
        "top1": summary.metrics.get("val/top1") and f"{summary.metrics['val/top1']:.4g}",
        "seconds": summary.seconds,
    } | {
        probe: " ".join(f"{value:.3g}" for _, value in sorted(by_block(result.last_probes, probe).items()))
        for probe in study.probes
    }


def _as_result(study: Study, row: Row) -> Result:
    record = TrialRecord(study.sweep, 0, {}, {"optim.lr": float(row["lr"]), "seed": int(row["seed"])})
    summary = {"status": row["status"], "step": int(row["step"]), "seconds": float(row["seconds"])}
    summary["beats_prior"] = row["beats_prior"] == "1"
    summary |= {f"val/{key}": float(row[key]) for key in ("loss", "loss_init", "top1") if row[key]}
    probes = {
        f"blocks/{probe}/{block}": float(text)
        for probe in study.probes
        for block, text in enumerate(row[probe].split())
    }
    return Result(row["arm"], record, row["status"], Summary.from_json(summary), {}, int(row["warmup_steps"]), probes)


def read_arms(study: Study) -> dict[str, ArmAnalysis]:
    """By name, in the study's order, with the statistics of `normzoo report`."""
    results: dict[str, list[Result]] = {name: [] for name in study.names.values()}
    for row in read_rows(study.csv):
        results[study.names[row["arm"]]].append(_as_result(study, row))
    return {name: ArmAnalysis(Arm(name, {}, members, name)) for name, members in results.items() if members}
