"""A whole sweep on this machine: plan it, run what is left, and report."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...data.dataset import load_data
from ...models.description import text_table
from ...reports.analysis import read_analysis
from ...reports.sweep_report import SweepReport
from ...runs.records import ENDED
from ...runs.trials import label, short_key
from ...terminal import duration, say
from .packing import trials_at_a_time
from .planning import SweepPlan, Trial
from .runner import FixedQueue, run_trials
from .sweep_file import SweepFile


def run_sweep(
    sweep: SweepFile,
    overrides: Sequence[str],
    out: Path | None,
    workers: int | None,
    shard: slice | None,
    dry_run: bool,
) -> tuple[Path, Counter[str]]:
    """Returns the sweep's folder, and how many of the trials that it ran ended with each status."""
    started = time.monotonic()
    plan = SweepPlan(sweep, overrides, out, workers)
    if not dry_run:
        plan.check_data(lambda config: load_data(config).outline())
    trials = plan.trials[shard or slice(None)]
    waiting = [trial for trial in trials if _status(trial) not in ENDED]
    if dry_run:
        keys = list(dict.fromkeys(key for trial in plan.trials for key in trial.cell))
        rows = [[*map(trial.cell.get, keys), _status(trial)] for trial in trials]
        say(text_table([*map(short_key, keys), "status"], rows))
    for note in plan.notes():
        say(note)
    _tell_what_is_left_out(plan)
    workers = min(workers or trials_at_a_time([trial.plan for trial in plan.trials]), len(waiting))
    say(f"{sweep.name}: {len(trials)} trials, {len(waiting)} to run, {workers} at a time, in {plan.out}")
    if dry_run:
        return plan.out, Counter()

    plugins = plan.packed_plugins()
    plan.write_records()
    statuses = run_trials(FixedQueue(waiting), workers, plugins)
    if statuses:
        say(f"In {duration(time.monotonic() - started)}: {', '.join(f'{n} {s}' for s, n in statuses.items())}.")
    if statuses["interrupted"]:
        say("The same command carries on from here.")
    elif shard:
        say(f"When all shards have ended: normzoo report {shlex.quote(str(plan.out))}")
    else:
        report = SweepReport(read_analysis([plan.out]), plan.out.name)
        report.write(plan.out / "report.html", plan.trials[0].plan.config.log)
        if dropped := plan.dropped():
            say(f"Note: the report includes {len(dropped)} earlier trial(s) outside this sweep, as {dropped[0]}.")
    return plan.out, statuses


def _status(trial: Trial) -> str:
    return trial.folder.read_summary().status if trial.folder.config.is_file() else "new"


def _tell_what_is_left_out(plan: SweepPlan) -> None:
    by_reason: dict[str | None, list[str]] = {}
    for _, record in plan.refused:
        by_reason.setdefault(record.refused, []).append(label(record.parameters))
    for reason, labels in by_reason.items():
        say("\n  ".join([f"Left out, because {reason}", *labels]))
    if plan.repeats:
        say(f"Not run twice, because an earlier trial has the same config, however it is spelt: {plan.repeats}.")
