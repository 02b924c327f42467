import argparse
from pathlib import Path

from ..config.schema import LogConfig
from ..errors import UserError
from ..files import user_path
from ..reports.page import MAX_RUNS, write_report
from ..reports.sweep_report import write_sweep_report
from ..sweeps.analysis import Analysis
from ..sweeps.results import read_results
from ..terminal import say
from ..training.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="FOLDER",
        help=f"a sweep's folder or any that holds runs, for a table; or up to {MAX_RUNS} run folders, for their curves",
    )
    parser.add_argument("--out", help="the HTML file (default: FOLDER/report.html for one folder, else ./report.html)")
    parser.add_argument("--baseline", metavar="ARM", help="an arm's name, or a key=value (default: the first arm)")
    parser.add_argument("--wandb", action="store_true", help="also log a sweep's tables and figures to wandb")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    if extra:
        raise UserError(f"normzoo report does not take {extra[0]}.")
    folders = [RunFolder(path) for path in dict.fromkeys(map(user_path, args.folders))]
    if absent := [folder.path for folder in folders if not folder.path.is_dir()]:
        raise UserError(f"{absent[0]} is not a run folder, nor a folder of runs.")
    out = user_path(args.out or str(folders[0].report if len(folders) == 1 else "report.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file, not {out}.")
    if not all(folder.config.is_file() and folder.data.is_file() for folder in folders):
        _report_sweep([folder.path for folder in folders], out, args.baseline, args.wandb)
    elif args.baseline or args.wandb:
        raise UserError("--baseline and --wandb are for a sweep: name the folder that holds these runs.")
    else:
        write_report(folders, out)
        say(f"Wrote {out}")
    return 0


def _report_sweep(paths: list[Path], out: Path, baseline: str | None, to_wandb: bool) -> None:
    analysis = Analysis(read_results(paths), baseline)
    config = analysis.results[0].record.config
    beside_the_trials = LogConfig.model_validate(
        {key: config.get(f"log.{key}") for key in ("project", "entity", "group")}
    )
    write_sweep_report(analysis, out, beside_the_trials if to_wandb else None)
