"""Writes a sweep's answer: to the terminal, as CSV, Markdown and HTML, and to wandb."""

import functools
import re
from pathlib import Path

from matplotlib.figure import Figure

from ..config.schema import LogConfig
from ..models.description import text_table
from ..runs.tracking import Tracker
from ..terminal import say
from .analysis import Analysis, read_analysis
from .drawing import pdf, png
from .frames import Row, to_csv
from .latex import latex_tables
from .ownership import write_report_files
from .page import data_url, render
from .sweep_figures import FIGURE_NAMES, MAX_ARMS, all_figures
from .sweep_notes import method, notes
from .sweep_records import block_records, records
from .sweep_tables import Table, arm_table, detail_tables, shown_tables


def write_study_report(folder: Path, wandb: LogConfig) -> None:
    SweepReport(read_analysis([folder]), folder.name).write(folder / "report.html", wandb)


class SweepReport:
    def __init__(self, analysis: Analysis, default_title: str) -> None:
        self.analysis = analysis
        self.title = analysis.name or default_title
        self.rows = records(analysis)
        self.method, self.notes = method(analysis.settings), notes(analysis)
        self._headlines = list(map(arm_table, analysis.settings))
        self._shown, self._details = shown_tables(analysis), detail_tables(analysis, self.rows)

    @functools.cached_property
    def block_rows(self) -> list[Row]:
        return block_records(self.analysis)

    @functools.cached_property
    def figures(self) -> dict[str, Figure]:
        return all_figures(self.analysis.settings)

    def page(self) -> str:
        return render(
            "sweep.html",
            title=self.title,
            method=self.method,
            headlines=self._headlines,
            shown=self._shown,
            details=self._details,
            notes=self.notes,
            figures={name: data_url(figure) for name, figure in self.figures.items()},
            drawn_arms=MAX_ARMS if any(len(each.arms) > MAX_ARMS for each in self.analysis.settings) else None,
        )

    def write(self, page: Path, wandb: LogConfig | None = None) -> None:
        """Writes the page, and the other files beside it under its name. Prints the main table."""
        tables = self.rows | {"blocks": self.block_rows}
        beside: dict[Path, str | bytes] = {
            page.with_name(f"{page.stem}-{name}.csv"): to_csv(rows) for name, rows in tables.items()
        }
        beside[page.with_suffix(".md")] = _markdown(
            self.title, self._headlines, [self.method, *self.notes], [*self._shown, *self._details]
        )
        beside[page.with_suffix(".tex")] = latex_tables(self.analysis.settings, self.notes, self.title)
        pdfs = {name: page.with_name(f"{page.stem}-{name}.pdf") for name in FIGURE_NAMES}
        beside |= {pdfs[name]: pdf(figure) for name, figure in self.figures.items()}
        write_report_files(page, self.page(), beside, lacking=set(pdfs.values()) - set(beside))

        for table in (*self._headlines, *self._shown):
            say(f"\n{table.title}:\n{text_table(table.header, table.cells)}")
        say("\n".join(["", self.method, *self.notes, ""]))
        say(f"Wrote {page}. Beside it are the tables as Markdown, LaTeX and CSV, and each figure as a PDF.")
        if wandb is not None:  # without the blocks, which are too many for a table there
            tracker = Tracker(wandb.model_copy(update={"name": f"{self.title} report"}), {}, page.parent, "report")
            pngs = {name + "_figure" * (name in self.rows): png(figure) for name, figure in self.figures.items()}
            tracker.log_report(self.rows, pngs)
            tracker.finish({"status": "completed"})


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def _markdown(title: str, headlines: list[Table], warnings: list[str], details: list[Table]) -> str:
    first, last = ([f"## {_escaped(t.title)}\n\n{t.markdown(_escaped)}" for t in each] for each in (headlines, details))
    listed = "\n".join(f"- {_escaped(note)}" for note in warnings)
    return "\n\n".join([f"# {_escaped(title)}", *first, listed, *last]) + "\n"
