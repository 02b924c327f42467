"""Writing a report of runs, a sweep or a monitor."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..config.schema import LogConfig
from ..errors import UserError
from ..files import user_path
from ..reports.analysis import read_analysis
from ..reports.frames import frame
from ..reports.page import embedded, result_rows, write_report
from ..reports.runs import RunRecord, monitor_record, read_runs
from ..reports.sweep_report import SweepReport
from ..runs.folder import RunFolder
from ..stability.monitor import Monitor
from ..terminal import say
from . import PathLike


@dataclass(frozen=True, eq=False)
class Report:
    """A page that has been written. `table` has a row for each run, or for each arm. In a notebook it displays."""

    path: Path
    table: pd.DataFrame = field(repr=False)
    figures: dict[str, Figure] = field(repr=False)

    def _repr_html_(self) -> str:
        return embedded(self.path.read_text(encoding="utf-8"))


def report(
    *sources: PathLike | Monitor,
    out: PathLike | None = None,
    baseline: str | None = None,
    wandb: bool = False,
    names: Mapping[str, str] | None = None,
) -> Report:
    """Writes a page with the curves of up to 16 runs or monitors, or with the tables of a folder of runs.

    Args:
        sources: Folders, or the `Run`, `Sweep` and `Monitor` objects themselves.
        out: The HTML file. By default `report.html`, in the folder if there is one, else in the working directory.
        baseline: For a sweep: an arm's name, or a `key=value`. By default, the first arm.
        wandb: For a sweep: whether also to log its tables and figures to wandb.
        names: For a sweep: new names for its arms, by their present ones.
    """
    monitors = [source for source in sources if isinstance(source, Monitor)]
    paths = dict.fromkeys(user_path(os.fspath(source)) for source in sources if not isinstance(source, Monitor))
    folders = [RunFolder(path) for path in paths]
    if not sources:
        raise UserError("Name a run, a sweep or a monitor to report.")
    if absent := [path for path in paths if not path.is_dir()]:
        raise UserError(f"{absent[0]} is not a run folder, nor a folder of runs.")
    page = user_path(os.fspath(out or (folders[0].report if len(folders) == 1 and not monitors else "report.html")))
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file, not {page}.")

    if not all(folder.config.is_file() and folder.data.is_file() for folder in folders):
        if monitors:
            raise UserError("A monitor can stand beside single runs, not in a sweep's tables.")
        return _report_sweep(list(paths), page, baseline, wandb, names)
    if baseline or wandb or names:
        raise UserError("--baseline, --name and --wandb are for a sweep: name the folder that holds these runs.")
    runs: list[RunRecord] = read_runs(folders) if folders else []
    runs += [
        monitor_record(each, f"monitor {n}" if len(monitors) > 1 else "monitor") for n, each in enumerate(monitors, 1)
    ]
    figures = write_report(runs, page)
    say(f"Wrote {page}")
    return Report(page, frame(result_rows(runs)), figures)


def _report_sweep(
    paths: list[Path], page: Path, baseline: str | None, to_wandb: bool, names: Mapping[str, str] | None
) -> Report:
    analysis = read_analysis(paths, baseline, names)
    config = analysis.results[0].record.config
    beside_the_trials = {key: config.get(f"log.{key}") for key in ("project", "entity", "group")}
    written = SweepReport(analysis, page.parent.name)
    written.write(page, LogConfig.model_validate(beside_the_trials) if to_wandb else None)
    return Report(page, frame(written.rows["arms"]), written.figures)
