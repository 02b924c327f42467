"""What each trial or run under a folder came to, grouped into arms."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.schema import DEFAULTS
from ..errors import UserError
from ..stability.outcome import ENDED, objective
from ..training.run_folder import RunFolder, fingerprints
from ..training.schedule import create_schedule
from .trials import AXES, TrialRecord, changes_result, find_runs, label, settings


@dataclass(frozen=True)
class Result:
    name: str  # its folder, from the sweep's
    record: TrialRecord
    status: str  # a run's, or `refused`, `unfinished` or `not started`
    summary: dict[str, Any]
    data: dict[str, Any]
    warmup_steps: int | None  # unknown for an agent's trial that never read its data
    last_probes: dict[str, Any]  # a line of its metrics; empty without a result

    @property
    def seed(self) -> int:
        return self.record.config["seed"]

    @property
    def lr(self) -> float:
        return self.record.config["optim.lr"]

    @property
    def fingerprints(self) -> dict[str, str | None] | None:
        return fingerprints(self.data) if self.data else self.record.fingerprints

    @property
    def loss(self) -> float | None:
        """None for a trial without a result."""
        return objective(self.summary) if self.status in ENDED else None

    @property
    def loss_init(self) -> float:
        """What it would score if it had diverged."""
        loss = objective(self.summary | {"status": "diverged"})
        return math.inf if loss is None else loss

    @property
    def has_failed(self) -> bool:
        return self.status in ("diverged", "collapsed")

    @property
    def problem(self) -> str | None:
        post_mortem = self.summary.get("post_mortem") or {}
        return self.record.refused or post_mortem.get("reason") or self.record.error or self.summary.get("error")


@dataclass(frozen=True)
class Arm:
    """Trials whose configs differ in seed, rate and warmup only."""

    name: str
    settings: dict[str, str]  # those that tell it from the other arms
    results: list[Result]


def read_results(paths: Sequence[Path]) -> list[Result]:
    seen: set[Path] = set()
    folders = [folder for path in paths for folder in find_runs(path, seen)]
    folders = [folder for folder in folders if folder.config.is_file() or TrialRecord.read(folder)]
    if not folders:
        raise UserError(f"There is no run folder in {', '.join(map(str, paths))}.")
    root = Path(os.path.commonpath(paths))
    results = [_read(folder, folder.path.relative_to(root).as_posix()) for folder in folders]
    return sorted(results, key=lambda result: result.record.position)


def _read(folder: RunFolder, name: str) -> Result:
    summary, data = (folder.read_json(path) if path.is_file() else {} for path in (folder.summary, folder.data))
    record = TrialRecord.read(folder)
    warmup_steps = summary.get("warmup_steps", record and record.warmup_steps)
    if record is None or (warmup_steps is None and data):
        config = folder.stored_config()
        record = record or TrialRecord("", math.inf, {}, config.flat())
        if warmup_steps is None:
            warmup_steps = create_schedule(config, data["train_images"]).warmup_steps if data else None
    status = summary.get("status")
    if record.refused:
        status = "refused"
    elif status not in ENDED and record.error:
        status = "crashed"
    elif status is None:
        status = "unfinished" if folder.config.is_file() else "not started"
    return Result(name, record, status, summary, data, warmup_steps, folder.last_probes() if status in ENDED else {})


def group_into_arms(results: Sequence[Result]) -> list[Arm]:
    """By the whole config, the images and the weights, so that runs which differ in those are never averaged."""
    configs = [
        json.dumps(
            {key: value for key, value in settings(result.record.config).items() if key not in AXES}, sort_keys=True
        )
        for result in results
    ]
    # A trial that never read its data joins one that did.
    known = {
        config: result.fingerprints for config, result in zip(configs, results, strict=True) if result.fingerprints
    }
    groups: dict[str, list[Result]] = {}
    for config, result in zip(configs, results, strict=True):
        groups.setdefault(f"{config} {result.fingerprints or known.get(config)}", []).append(result)
    rows = [_described(members) for members in groups.values()]
    keys = _naming_keys(rows, [key for result in results for key in _swept_keys(result.record)])
    arms = []
    for row, members in zip(rows, groups.values(), strict=True):
        own = {key: row[key] for key in keys if key in row}
        is_one_word = len(keys) == 1 and keys[0] not in ("images", "weights")
        is_one_word = is_one_word and isinstance(members[0].record.config.get(keys[0]), str | None)
        name = (own.get(keys[0]) if is_one_word else label(own)) or ("default" if keys else "all")
        arms.append(Arm(name, own, members))
    return arms


def _described(members: list[Result]) -> dict[str, str]:
    record = members[0].record
    read = next((result.fingerprints for result in members if result.fingerprints), {})
    values = DEFAULTS | record.config
    texts = {key: spell(value) for key, value in values.items() if key not in AXES and changes_result(key)}
    texts |= {key: text for key, text in record.parameters.items() if key in ("config", "data.root")}
    return texts | {name: fingerprint[:8] for name, fingerprint in read.items() if fingerprint}


def spell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _swept_keys(record: TrialRecord) -> list[str]:
    return [key.replace("-", "_") for key in record.parameters]


def _naming_keys(rows: list[dict[str, str]], swept: list[str]) -> list[str]:
    """The swept keys that vary, and as few others as it takes to tell the rows apart."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in rows})

    keys = [key for key in dict.fromkeys([*swept, "preset"]) if kinds([key]) > 1]
    others = [key for key in dict.fromkeys(key for row in rows for key in row) if kinds([key]) > 1]
    while kinds(keys) < kinds(others):
        keys.append(max(others, key=lambda key: kinds([*keys, key])))
    return keys
