import argparse

from ..errors import UserError
from ..files import user_path
from ..reports.page import MAX_RUNS, write_report
from ..terminal import say
from ..training.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help=f"up to {MAX_RUNS} run folders; they may still be running"
    )
    parser.add_argument("--out", help="the HTML file (default: RUN/report.html for one run, else ./report.html)")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    if extra:
        raise UserError(f"normzoo report does not take {extra[0]}.")
    folders = [RunFolder(path) for path in dict.fromkeys(map(user_path, args.runs))]
    out = user_path(args.out or str(folders[0].report if len(folders) == 1 else "report.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file, not {out}.")
    write_report(folders, out)
    say(f"Wrote {out}")
    return 0
