import argparse
from pathlib import Path
from typing import Any

from ..config.loading import load_config
from ..errors import UserError
from ..files import user_path
from ..sweeps.agent import is_under_agent, train_for_agent
from ..training.resolve import resolve
from ..training.run import train
from ..training.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any config key can be overridden, as --optim.lr=3e-4, --optim.lr 3e-4 or optim.lr=3e-4."
    parser.add_argument("--config", required=True, help="a YAML file, or a name from `normzoo list recipes`")
    parser.add_argument("--resume", action="store_true", help="continue the run in `out`, or start it")
    parser.add_argument("--replay", metavar="CHECKPOINT", help="start a new run folder from another run's checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="validate and print the resolved config; touch no data")


def run(args: argparse.Namespace, overrides: list[str]) -> int:
    config, origins = load_config(args.config, overrides)
    if is_under_agent() and not (args.dry_run or args.replay):
        return _exit_code(train_for_agent(config, origins))
    if args.resume and config.out is not None:
        config = RunFolder(Path(config.out)).with_stored_precision(config)
    plan = resolve(config, origins)
    replay = user_path(args.replay) if args.replay else None
    if replay is not None and not replay.is_file():
        raise UserError(f"--replay: there is no checkpoint file {replay}.")
    if args.dry_run:
        train_images = plan.expected_train_images()
        print((plan if train_images is None else plan.for_data(train_images)).config.to_yaml(), end="")
        return 0
    return _exit_code(train(plan, "replay" if replay else Path(args.config).stem, args.resume, replay))


def _exit_code(summary: dict[str, Any]) -> int:
    return 130 if summary["status"] == "interrupted" else 0
