"""What a report reads from a run folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.schedule import create_schedule
from ..runs.folder import RunFolder, strict
from ..runs.records import Summary
from ..stability.monitor import Monitor


@dataclass(frozen=True)
class RunRecord:
    name: str
    config_text: str
    config: dict[str, Any]  # flat
    summary: Summary
    metrics: list[dict[str, Any]]
    data: dict[str, Any]
    warmup_steps: int

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps and values; NaN where the value was not finite."""
        lines = [line for line in self.metrics if key in line]
        return np.array([line["step"] for line in lines]), np.array([line[key] for line in lines], dtype=float)


def read_runs(folders: Sequence[RunFolder]) -> list[RunRecord]:
    """Reads the runs, and names each by the part of its path that tells it from the others."""
    common = Path(os.path.commonpath([folder.path.parent for folder in folders]))
    return [_read(folder, folder.path.relative_to(common).as_posix()) for folder in folders]


def _read(folder: RunFolder, name: str) -> RunRecord:
    config, data = folder.stored_config(), folder.read_json(folder.data)
    return RunRecord(
        name,
        folder.config.read_text(encoding="utf-8"),
        config.flat(),
        folder.read_summary(),
        folder.read_metrics(),
        data,
        create_schedule(config, data["train_images"]).warmup_steps,
    )


def monitor_record(monitor: Monitor, name: str) -> RunRecord:
    """Returns what a user's own loop has shown its monitor, as if it were a run."""
    size = sum(parameter.numel() for parameter in monitor.model.parameters())
    post_mortem = monitor.post_mortem() if monitor.findings else None
    summary = Summary(monitor.status, monitor.steps_taken, post_mortem=post_mortem, parameters=size)
    return RunRecord(name, "", {}, summary, strict(monitor.lines), {}, monitor.warmup_steps)
