"""Writes a sweep's answer: to the terminal, as CSV, Markdown and HTML, and to wandb."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from ..config.schema import LogConfig
from ..models.description import text_table
from ..sweeps.analysis import Analysis
from ..terminal import say
from ..training.tracking import Tracker
from .ownership import write_report_files
from .page import data_url, png, render
from .sweep_figures import MAX_ARMS, depth_figure, map_figure, rate_figure
from .sweep_records import Row, block_records, records
from .sweep_tables import Table, arm_table, detail_tables, notes

METHOD = (
    "Losses are final validation losses, as means over the seeds ± a 95% interval. A diverged run scores its loss at "
    "initialisation, and no failed run scores better than the prior. Δ is paired by seed. Each arm's best setting was "
    "chosen on these same runs, which flatters it."
)


def write_sweep_report(analysis: Analysis, page: Path, wandb: LogConfig | None = None) -> None:
    """The other files go beside `page`, under its name."""
    summary, details, warnings = arm_table(analysis), detail_tables(analysis), notes(analysis)
    title, rows = analysis.name or page.parent.name, records(analysis)
    figures = {"loss_by_rate": rate_figure(analysis), "map": map_figure(analysis), "by_depth": depth_figure(analysis)}
    files = rows | {"blocks": block_records(analysis)}  # too long for a table in wandb
    beside = {page.with_name(f"{page.stem}-{name}.csv"): _csv(values) for name, values in files.items()}
    beside[page.with_suffix(".md")] = _markdown(title, summary, warnings, details)
    html = render(
        "sweep.html",
        title=title,
        method=METHOD,
        summary=summary,
        details=details,
        notes=warnings,
        figures={name: data_url(figure) for name, figure in figures.items()},
        drawn_arms=MAX_ARMS if len(analysis.arms) > MAX_ARMS else None,
    )
    write_report_files(page, html, beside)

    say("\n".join(["", text_table(summary.header, summary.cells), "", METHOD, *warnings, ""]))
    say(f"Wrote {page}, with {page.stem}.md and {page.stem}-{{{','.join(files)}}}.csv beside it.")
    if wandb is not None:
        log = wandb.model_copy(update={"name": f"{title} report"})
        tracker = Tracker(log, {}, page.parent, job_type="report")
        tracker.log_report(rows, {name: png(figure) for name, figure in figures.items() if figure is not None})
        tracker.finish({"status": "completed"})


def _csv(rows: list[Row]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    text = io.StringIO()
    lines = [rows[0], *(row.values() for row in rows)] if rows else []
    csv.writer(text, lineterminator="\n").writerows(map(inert, line) for line in lines)
    return text.getvalue()


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def _markdown(title: str, summary: Table, warnings: list[str], details: list[Table]) -> str:
    def table(content: Table) -> str:
        return f"## {content.title}\n\n{content.markdown(_escaped)}"

    listed = "\n".join(f"- {_escaped(note)}" for note in [METHOD, *warnings])
    return "\n\n".join([f"# {_escaped(title)}", table(summary), listed, *map(table, details)]) + "\n"
