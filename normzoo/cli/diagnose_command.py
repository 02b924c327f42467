import argparse

from ..api.diagnosis import diagnose
from ..errors import UserError
from ..experiments.diagnosis import BUDGET
from .arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a run that diverged, collapsed or did not learn")
    parser.add_argument(
        "--budget", type=at_least(1), default=BUDGET, help=f"the most changes to try (default: {BUDGET})"
    )
    parser.add_argument("--workers", type=at_least(1), help="tries at a time (default: one for each GPU, or core)")
    parser.add_argument("--dry-run", action="store_true", help="list the changes and state their cost")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    if extra:
        raise UserError(f"normzoo diagnose does not take {extra[0]}.")
    diagnose(args.run, budget=args.budget, workers=args.workers, dry_run=args.dry_run)
    return 0
