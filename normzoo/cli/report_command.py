import argparse

from ..api.reporting import report
from ..errors import UserError
from ..reports.page import MAX_RUNS
from .arguments import add_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="FOLDER",
        help=f"a sweep's folder or any that holds runs, for a table; or up to {MAX_RUNS} run folders, for their curves",
    )
    parser.add_argument("--out", help="the HTML file (default: FOLDER/report.html for one folder, else ./report.html)")
    parser.add_argument("--baseline", metavar="ARM", help="an arm's name, or a key=value (default: the first arm)")
    add_names(parser)
    parser.add_argument("--wandb", action="store_true", help="also log a sweep's tables and figures to wandb")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    if extra:
        raise UserError(f"normzoo report does not take {extra[0]}.")
    report(*args.folders, out=args.out, baseline=args.baseline, wandb=args.wandb, names=dict(args.name))
    return 0
