"""A longer trial carries a shorter one on, from the checkpoint before that cooled down."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.schedule import Schedule
from ..config.schema import LAST_FORK, LENGTH_KEYS, Config
from ..runs.checkpoints import list_checkpoints
from ..runs.folder import RunFolder
from ..runs.records import cooldown_key


def cooldowns_after(earlier: Sequence[dict[str, Any]], peers: Sequence[dict[str, Any]], config: Config) -> Config:
    """Gives it its peers' forks. Without any, a fork before the shorter runs' end moves to a length that they have."""
    if used := next(filter(None, (peer.get("train.cooldowns") for peer in peers)), None):
        return config.updated("train", cooldowns=used)
    now = config.flat() if earlier else {}
    ratios = {old[k] / now[k]: old for old in earlier for k in LENGTH_KEYS if old[k] and old[k] < (now[k] or 0)}
    if not ratios:
        return config
    ratio = max(ratios)
    known = [ratio * share for share in (*ratios[ratio].get("train.cooldowns", ()), 1) if ratio * share <= LAST_FORK]
    shares = (
        min(known, key=lambda each: abs(math.log(each / share)), default=share) if share < ratio else share
        for share in config.train.cooldowns
    )
    return config.updated("train", cooldowns=sorted(set(shares)))


def find_trunk(shorter: Sequence[RunFolder], schedule: Schedule, cooldowns: Sequence[float]) -> Path | None:
    """Returns the latest checkpoint that lies on this schedule, and has the scores of the forks before it."""
    forks, usable = schedule.cooldowns(cooldowns), {}
    for folder in shorter:
        summary = folder.read_summary()
        then = replace(schedule, steps=summary.steps or 0, warmup_steps=summary.warmup_steps or 0)
        for step, path in list_checkpoints(folder.trunk).items():
            missed = (short.steps for parting, shorts in forks.items() if parting < step for short in shorts)
            if step <= then.shared_steps(schedule) and all(
                cooldown_key(n, "failed") in summary.metrics for n in missed
            ):
                usable[step] = path
    return usable[max(usable)] if usable else None
