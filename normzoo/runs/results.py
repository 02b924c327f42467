"""What each trial or run under a folder came to."""

import functools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.schedule import create_schedule
from ..errors import UserError
from . import migrations
from .comparison import Comparison
from .fingerprints import Fingerprints, are_same_images, fingerprints
from .folder import RunFolder
from .records import ENDED, FAILED, Summary, cooldown_key, objective
from .trials import TrialRecord, find_runs, study_folder

CHOOSE_VALIDATION_IMAGES = [
    f"data.{name}"
    for name in ("name", "root", "classes", "class_seed", "holdout", "val_split", "val_size", "subset_seed")
]
SAMPLE_SCORES = ("fid", "fid_samples", "inception_score", "precision", "recall")


@dataclass(frozen=True)
class Result:
    name: str  # its folder, from the sweep's
    record: TrialRecord
    status: str  # a run's, or `refused`, `unfinished` or `not started`
    summary: Summary
    data: dict[str, Any]
    warmup_steps: int | None  # unknown for an agent's trial that never read its data
    last_probes: dict[str, Any]  # a line of its metrics; empty without a result
    folder: RunFolder | None = None
    study: str = ""  # the same for the trials of one sweep or comparison
    test: dict[str, Any] = field(default_factory=dict)  # what `eval` gave on the test set

    @classmethod
    def planned(cls, record: TrialRecord) -> "Result":
        return cls("", record, "not started", Summary(), {}, record.warmup_steps, {})

    @property
    def seed(self) -> int:
        return self.record.config["seed"]

    @property
    def lr(self) -> float:
        return self.record.config["optim.lr"]

    def values_of(self, keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(spell(self.record.config.get(key)) for key in keys)

    @property
    def model(self) -> str:
        """Equal for runs of the same model."""
        own = {key: value for key, value in self.record.config.items() if key.startswith(("model.", "proxy"))}
        return json.dumps(own, sort_keys=True)

    @functools.cached_property
    def cooldowns(self) -> list[int]:
        """The steps at which its forks ended."""
        return [int(key.split("/")[1]) for key in self.summary.metrics if re.fullmatch(r"cooldown/\d+/failed", key)]

    def score(self, name: str, cooldown: int | None = None) -> float | None:
        """Returns one such as `val/loss` or `test/top1`: NaN if the run or its fork had failed, None if unknown."""
        split, _, score = name.partition("/")
        if self.loss is None:
            return None
        if cooldown is not None and cooldown in self.cooldowns:
            has_failed = self.summary.metrics[cooldown_key(cooldown, "failed")]
            return math.nan if has_failed else self.summary.metrics.get(cooldown_key(cooldown, score))
        if self.has_failed:
            return math.nan
        scores = self.test if split == "test" else self.summary.metrics
        if cooldown is not None:
            return None
        return scores.get(f"val/{score}", (self.test | self.distances).get(score) if split == "test" else None)

    @property
    def distances(self) -> dict[str, float]:
        """Its test's FID, under a name that only comparable ones share. Only the standard weights give a FID."""
        if (protocol := self.test.get("fid_protocol")) is None:
            return {}
        count, guidance, weights = protocol["fid_samples"], protocol["guidance"], f"inception-{protocol['inception']}"
        name = str(count) if count % 1000 else f"{count // 1000}K"
        name += f", {protocol['sample_steps']} {protocol['sampler']} steps"
        if guidance != 1:
            name += f", guidance {guidance:g}" + " on 3 channels" * (protocol["guidance_channels"] != "all")
        name += f", {self.test['fid_real_images']} real" * bool(protocol["fid_real"])
        if "fid" in self.test:
            return {f"FID-{name}": self.test["fid"]}
        return {f"FD-{name} ({weights})": self.test[f"frechet_distance/{weights}"]}

    @property
    def fingerprints(self) -> Fingerprints:
        return fingerprints(self.data) if self.data else self.record.fingerprints or {}

    @property
    def task(self) -> tuple[object, ...]:
        """Runs that differ in these have losses of different things."""
        config = self.record.config
        pixels = [config.get(f"model.{name}") for name in ("img_size", "in_chans")]
        vae = self.data.get("vae_fingerprint") or config.get("diffusion.vae")
        diffusion = (config.get("diffusion.objective"), config.get("model.learn_sigma") is False, pixels, vae)
        return (self.data.get("classes"), diffusion if diffusion[0] else None)

    def validates_as(self, other: "Result") -> bool:
        """Returns whether both are scored on the same images. Without a fingerprint of those, the configs decide."""
        if "val_fingerprint" in self.data and "val_fingerprint" in other.data:
            return self.data["val_fingerprint"] == other.data["val_fingerprint"]
        if self.data and other.data and are_same_images([self.data, other.data]):
            return True
        return all(self.record.config.get(key) == other.record.config.get(key) for key in CHOOSE_VALIDATION_IMAGES)

    @property
    def has_superseded_fixup(self) -> bool:
        return migrations.has_superseded_fixup(self.record.config, self.data)

    @functools.cached_property
    def loss(self) -> float | None:
        """None for a trial without a result."""
        return self.summary.objective if self.status in ENDED else None

    @property
    def loss_init(self) -> float:
        """What it would score if it had diverged."""
        loss = objective("diverged", self.summary.metrics)
        return math.inf if loss is None else loss

    @property
    def gain(self) -> float | None:
        """Over the prior, in the score that the prior has; 0 for a failed run."""
        metrics = self.summary.metrics
        score = "val/mse" if "val/mse_prior" in metrics else "val/loss"
        own, prior = metrics.get(score), metrics.get(f"{score}_prior")
        return 0.0 if self.has_failed else None if own is None or prior is None else prior - own

    @property
    def has_failed(self) -> bool:
        return self.status in FAILED

    @property
    def problem(self) -> str | None:
        reason = self.summary.post_mortem.reason if self.summary.post_mortem else None
        return self.record.refused or reason or self.record.error or self.summary.error


def read_results(paths: Sequence[Path]) -> list[Result]:
    seen: set[Path] = set()
    folders = [folder for path in paths for folder in find_runs(path, seen)]
    folders = [folder for folder in folders if folder.config.is_file() or TrialRecord.read(folder)]
    if not folders:
        raise UserError(f"There is no run folder in {', '.join(map(str, paths))}.")
    root = Path(os.path.commonpath(paths))
    results = [_read(folder, root) for folder in folders]
    return sorted(results, key=lambda result: result.record.position)


def _read(folder: RunFolder, root: Path) -> Result:
    summary, data = folder.read_summary(), folder.read_json(folder.data) if folder.data.is_file() else {}
    record = TrialRecord.read(folder)
    warmup_steps = record.warmup_steps if record and summary.warmup_steps is None else summary.warmup_steps
    if record is None or (warmup_steps is None and data):
        config = folder.stored_config()
        record = record or TrialRecord("", math.inf, {}, config.flat())
        if warmup_steps is None:
            warmup_steps = create_schedule(config, data["train_images"]).warmup_steps if data else None
    status: str = summary.status
    if record.refused:
        status = "refused"
    elif status not in ENDED and record.error:
        status = "crashed"
    elif status == "unfinished" and not folder.config.is_file():
        status = "not started"
    clip_grad = None if record.config.get("optim.agc") else record.config.get("optim.clip_grad") or 0
    probes, name = folder.last_probes(clip_grad) if status in ENDED else {}, folder.path.relative_to(root).as_posix()
    test = folder.read_json(folder.test) if folder.test.is_file() else {}
    return Result(name, record, status, summary, data, warmup_steps, probes, folder, _study(folder, record), test)


def _study(folder: RunFolder, record: TrialRecord) -> str:
    """A study's trials share its folder. Away from that, they share their comparison's id or their sweep's name."""
    home = study_folder(folder)
    if record.comparison is not None and record.comparison != Comparison.read(home):
        return f"{record.comparison.id}/{record.comparison.name}"
    return (
        str(home.resolve())
        if record.comparison or (record.sweep and home != folder.path.absolute().parent)
        else record.sweep
    )


def spell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
