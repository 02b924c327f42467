import argparse
import re
import shlex
import time

from ..data.dataset import load_data
from ..files import user_path
from ..models.description import text_table
from ..reports.sweep_report import write_sweep_report
from ..stability.outcome import ENDED
from ..sweeps.analysis import Analysis
from ..sweeps.planning import SweepPlan, Trial
from ..sweeps.results import read_results
from ..sweeps.runner import default_workers, run_trials
from ..sweeps.sweep_file import read_sweep_file
from ..sweeps.trials import label, short_key
from ..terminal import duration, say
from . import at_least


def _shard(text: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise argparse.ArgumentTypeError("expected i/n, with i from 0 to n − 1 or from 1 to n")
    return slice(int(match[1]) % int(match[2]), None, int(match[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "normzoo sweep FILE [--out DIR] [options] [--key=value ...]"
    parser.epilog = "FILE is a path, or a name from `normzoo list sweeps`. Config overrides apply to every trial."
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--out", metavar="DIR", help="the sweep's folder (default: runs/<the file's name>)")
    parser.add_argument("--dry-run", action="store_true", help="validate and list the trials; touch no data")
    parser.add_argument("--workers", type=at_least(1), help="trials at a time (default: one for each GPU, or core)")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="run every Nth trial, as in a Slurm array")


def _status(trial: Trial) -> str:
    folder = trial.folder
    if folder.summary.is_file():
        return folder.read_json(folder.summary)["status"]
    return "unfinished" if folder.config.is_file() else "new"


def run(args: argparse.Namespace, overrides: list[str]) -> int:
    started = time.monotonic()
    plan = SweepPlan(read_sweep_file(args.file), overrides, user_path(args.out) if args.out else None, args.workers)
    if not args.dry_run:
        plan.check_data(lambda config: load_data(config).record())
    trials = plan.trials[args.shard or slice(None)]
    waiting = [trial for trial in trials if _status(trial) not in ENDED]
    if args.dry_run:
        keys = list(dict.fromkeys(key for trial in plan.trials for key in trial.cell))
        rows = [[*map(trial.cell.get, keys), _status(trial)] for trial in trials]
        say(text_table([*map(short_key, keys), "status"], rows))
    _tell_what_is_left_out(plan)
    workers = min(args.workers or default_workers(plan.trials), len(waiting))
    say(f"{plan.sweep.name}: {len(trials)} trials, {len(waiting)} to run, {workers} at a time, in {plan.out}")
    if args.dry_run:
        return 0

    plan.write_records()
    statuses = run_trials(waiting, workers)
    if statuses:
        say(f"In {duration(time.monotonic() - started)}: {', '.join(f'{n} {s}' for s, n in statuses.items())}.")
    if statuses["interrupted"]:
        say("The same command carries on from here.")
        return 130
    if args.shard:
        say(f"When all shards have ended: normzoo report {shlex.quote(str(plan.out))}")
    else:
        _report(plan)
    return int(statuses["crashed"] > 0)


def _tell_what_is_left_out(plan: SweepPlan) -> None:
    by_reason: dict[str | None, list[str]] = {}
    for _, record in plan.refused:
        by_reason.setdefault(record.refused, []).append(label(record.parameters))
    for reason, labels in by_reason.items():
        say("\n  ".join([f"Left out, because {reason}", *labels]))
    if plan.repeats:
        say(f"Not run twice, because an earlier trial has the same config, however it is spelt: {plan.repeats}.")


def _report(plan: SweepPlan) -> None:
    write_sweep_report(Analysis(read_results([plan.out])), plan.out / "report.html", plan.trials[0].plan.config.log)
    if dropped := plan.dropped():
        say(f"Note: the report includes {len(dropped)} earlier trial(s) that are not in this sweep, as {dropped[0]}.")
