"""A study's CSV file, with a row for each trial. A probe's cell holds its last value in each block."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from studies import Study

from normzoo.files import write_text
from normzoo.reports.analysis import Analysis
from normzoo.runs.comparison import Comparison
from normzoo.runs.records import Summary, by_block
from normzoo.runs.results import Result
from normzoo.runs.trials import TrialRecord, identity

Row = dict[str, Any]

_SETTINGS = ("optim.lr", "seed", "model.norm_args.alpha_init")
_SCORES = ("val/loss", "val/loss_init", "val/loss_prior", "val/top1", "val/mse", "val/mse_prior", "train/loss")
_PROBES: tuple[str, ...] = ("stream_rms", "branch_ratio_attn", "branch_ratio_mlp", "attn_max_logit", "attn_entropy")
_PROBES += ("token_similarity", "scalenorm_g", "dyt_alpha", "dyt_saturation", "mixing_gain", "branch_ratio_conv")


def read_rows(path: Path) -> list[Row]:
    return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records") if path.exists() else []


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    table = pd.DataFrame(rows, dtype=object).fillna("")
    write_text(path, table.loc[:, table.ne("").any()].to_csv(index=False, lineterminator="\n"))


def config_hash(record: TrialRecord) -> str:
    return hashlib.sha256(identity(record.config, with_root=False).encode()).hexdigest()[:12]


def as_row(result: Result) -> Row:
    config, summary = result.record.config, result.summary
    row: Row = {key: config.get(key) for key in _SETTINGS} | {"warmup_steps": result.warmup_steps}
    row |= {"status": result.status, "beats_prior": int(bool(summary.beats_prior)), "step": summary.step}
    row |= {key: f"{value:.6g}" for key in _SCORES if (value := summary.metrics.get(key)) is not None}
    row |= {"seconds": summary.seconds, "config_hash": config_hash(result.record)}
    for probe in _PROBES:
        row[probe] = " ".join(f"{value:.3g}" for _, value in sorted(by_block(result.last_probes, probe).items()))
    return {key: "" if value is None else str(value) for key, value in row.items()}


def as_result(row: Row) -> Result:
    config: Row = {key: float(row[key]) for key in _SETTINGS if row.get(key)} | {"seed": int(row["seed"])}
    config |= {"preset": row.get("arm")}  # which groups and names the arms
    summary = {"status": row["status"], "step": int(row["step"]), "seconds": float(row["seconds"])}
    summary |= {"beats_prior": row["beats_prior"] == "1"} | {key: float(row[key]) for key in _SCORES if row.get(key)}
    probes = {
        f"blocks/{probe}/{block}": float(text)
        for probe in _PROBES
        for block, text in enumerate(row.get(probe, "").split())
    }
    record = TrialRecord("", 0, {}, config)
    return Result("", record, row["status"], Summary.from_json(summary), {}, int(row["warmup_steps"]), probes)


def read_study(study: Study, names: Mapping[str, str] | None = None) -> Analysis:
    """Returns the statistics that the study's command reports. `names` picks some of its arms, and renames them."""
    names = names or {name: name for name in study.arms}
    rows = [row | {"arm": names[row["arm"]]} for row in read_rows(study.csv) if row["arm"] in names]
    comparison = Comparison(tuning_seed=0, varied=["preset"], tuned=next(iter(study.tune), None))
    return Analysis([as_result(row) for row in rows], comparison=comparison)
