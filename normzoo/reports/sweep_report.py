"""Writes a sweep's answer: to the terminal, as CSV, Markdown and HTML, and to wandb."""

import functools
import re
from pathlib import Path

from matplotlib.figure import Figure

from ..config.schema import LogConfig
from ..models.description import text_table
from ..runs.tracking import Tracker
from ..terminal import say
from .analysis import Analysis
from .drawing import pdf, png
from .frames import Row, to_csv
from .ladder import Ladder
from .ladder_report import ladder_figure, ladder_notes, ladder_rows, ladder_tables
from .latex import latex_table
from .ownership import write_report_files
from .page import data_url, render
from .sweep_figures import MAX_ARMS, depth_figure, lr_figure, map_figure, training_figure
from .sweep_records import block_records, records
from .sweep_tables import Table, arm_table, detail_tables, difference_table, method, notes


class SweepReport:
    def __init__(self, analysis: Analysis, default_title: str) -> None:
        self.analysis = analysis
        self.title = analysis.name or default_title
        self._ladder = Ladder(analysis)
        self.rows = records(analysis) | ({"scale": ladder_rows(self._ladder)} if self._ladder.rungs else {})
        self.method, self.notes = method(analysis), notes(analysis) + ladder_notes(self._ladder)
        self._summary, self._details = arm_table(analysis), detail_tables(analysis)
        self._shown = [table for table in (difference_table(analysis), *ladder_tables(self._ladder)) if table.rows]

    @functools.cached_property
    def block_rows(self) -> list[Row]:
        return block_records(self.analysis)

    @functools.cached_property
    def figures(self) -> dict[str, Figure]:
        drawn = {"loss_by_rate": lr_figure, "training": training_figure, "map": map_figure, "by_depth": depth_figure}
        figures = {name: draw(self.analysis) for name, draw in drawn.items()} | {"scale": ladder_figure(self._ladder)}
        return {name: figure for name, figure in figures.items() if figure is not None}

    def page(self) -> str:
        return render(
            "sweep.html",
            title=self.title,
            method=self.method,
            summary=self._summary,
            shown=self._shown,
            details=self._details,
            notes=self.notes,
            figures={name: data_url(figure) for name, figure in self.figures.items()},
            drawn_arms=MAX_ARMS if len(self.analysis.arms) > MAX_ARMS else None,
        )

    def write(self, page: Path, wandb: LogConfig | None = None) -> None:
        """Writes the page, and the other files beside it under its name. Prints the main table."""
        tables, summary = self.rows | {"blocks": self.block_rows}, self._summary
        beside: dict[Path, str | bytes] = {
            page.with_name(f"{page.stem}-{name}.csv"): to_csv(rows) for name, rows in tables.items()
        }
        beside[page.with_suffix(".md")] = _markdown(
            self.title, summary, [self.method, *self.notes], [*self._shown, *self._details]
        )
        beside[page.with_suffix(".tex")] = latex_table(summary, self.title, [self.method, *self.notes])
        beside |= {page.with_name(f"{page.stem}-{name}.pdf"): pdf(figure) for name, figure in self.figures.items()}
        write_report_files(page, self.page(), beside)

        say(f"\n{text_table(summary.header, summary.cells)}")
        for table in self._shown:
            say(f"\n{table.title}:\n{text_table(table.header, table.cells)}")
        say("\n".join(["", self.method, *self.notes, ""]))
        say(f"Wrote {page}. Beside it are the tables as Markdown, LaTeX and CSV, and each figure as a PDF.")
        if wandb is not None:  # without the blocks, which are too many for a table there
            tracker = Tracker(wandb.model_copy(update={"name": f"{self.title} report"}), {}, page.parent, "report")
            tracker.log_report(self.rows, {name: png(figure) for name, figure in self.figures.items()})
            tracker.finish({"status": "completed"})


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def _markdown(title: str, summary: Table, warnings: list[str], details: list[Table]) -> str:
    def table(content: Table) -> str:
        return f"## {content.title}\n\n{content.markdown(_escaped)}"

    listed = "\n".join(f"- {_escaped(note)}" for note in warnings)
    return "\n\n".join([f"# {_escaped(title)}", table(summary), listed, *map(table, details)]) + "\n"
