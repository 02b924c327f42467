"""What makes a run a trial: its `trial.json`, and the settings that tell it from other trials."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config.loading import Origins
from ..config.schema import DEFAULTS, WARMUP_KEYS, Config
from ..errors import UserError
from ..files import write_text
from . import migrations
from .fingerprints import Fingerprints
from .folder import RunFolder, may_change_on_resume
from .records import FORMAT_VERSION

AXES = ("seed", "optim.lr", *WARMUP_KEYS)  # trials that differ in these alone form an arm
_OFF_AT_ZERO = {*WARMUP_KEYS, "optim.clip_grad", "optim.agc", "optim.skip_spikes", "train.ema"}
_OFF_AT_ZERO |= {f"augment.{name}" for name in ("randaugment", "erasing", "mixup", "cutmix")}


@dataclass(frozen=True)
class TrialRecord:
    """Written before a trial starts, so that a report knows of the trials that never did."""

    sweep: str
    position: float  # orders the arms as the sweep file does
    parameters: dict[str, str]
    config: dict[str, Any]  # flat; empty for a refused trial
    warmup_steps: int | None = None
    refused: str | None = None
    error: str | None = None
    fingerprints: Fingerprints | None = None  # once the data has been read

    def write(self, folder: RunFolder) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        write_text(folder.trial, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}) + "\n", durable=False)

    @classmethod
    def read(cls, folder: RunFolder) -> "TrialRecord | None":
        if not folder.trial.is_file() or not folder.trial.read_bytes().strip(b"\0"):  # as a power cut leaves it
            return None
        content = folder.read_json(folder.trial)
        content.pop("format_version", None)
        try:
            return cls(**migrations.trial(content))
        except TypeError:
            raise UserError(f"{folder.trial} is not a trial's record.") from None


def changes_result(key: str) -> bool:
    chooses_images = key in ("data.train_split", "data.val_split", "data.split_column", "data.labels")
    return chooses_images or key in ("preset", "monitor.stop_collapsed_after") or not may_change_on_resume(key)


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a flat config that decides the result. Defaults are left out, so new keys change nothing."""
    return {
        key: value
        for key, value in config.items()
        if value != DEFAULTS.get(key) and (value or key not in _OFF_AT_ZERO) and changes_result(key)
    }


def identity(config: Mapping[str, Any], with_root: bool) -> str:
    """Returns a trial's key. `data.root` counts only where it varies, so that a data set can be moved."""
    return json.dumps(settings(config) | ({"data.root": config["data.root"]} if with_root else {}), sort_keys=True)


def label(parameters: Mapping[str, Any]) -> str:
    return " ".join(f"{short_key(key)}={value}" for key, value in parameters.items())


def short_key(key: str) -> str:
    return key if key.endswith(".name") else key.removeprefix("model.").removeprefix("optim.")


def with_trial_defaults(config: Config, origins: Origins, group: str, name: str) -> Config:
    """Groups a trial with its sweep in wandb, and leaves the report to the sweep."""
    defaults = {"group": os.environ.get("WANDB_RUN_GROUP") or group, "name": name or None, "report": False}
    return config.updated(
        "log", **{key: value for key, value in defaults.items() if f"log.{key}" not in origins.of_key}
    )


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.trial.is_file() or (folder.config.is_file() and (folder.data.is_file() or folder.summary.is_file()))


def find_runs(path: Path, seen: set[Path] | None = None) -> Iterator[RunFolder]:
    """Yields the run folders and trials at or under a path, by name."""
    seen = set() if seen is None else seen
    if not path.is_dir() or path.resolve() in seen:
        return
    seen.add(path.resolve())
    if is_run(path):
        yield RunFolder(path)
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from find_runs(child, seen)
