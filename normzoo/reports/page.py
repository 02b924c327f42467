"""One self-contained HTML page for one run or several."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ..errors import UserError
from ..runs.fingerprints import are_same_images
from .drawing import png
from .figures import curves_figure, heat_map_figure
from .ownership import write_report_files
from .runs import RunRecord

MAX_RUNS = 16
_RESULTS = {
    "status": "status",
    "step": "step",
    "val/loss_init": "initial loss",
    "val/loss": "validation loss",
    "val/top1": "accuracy",
    "train/spike_score": "spike score, %",
    "train/clipped_steps": "clipped steps",
    "train/skipped_steps": "skipped steps",
    "parameters": "parameters",
}


def data_url(figure: Figure | None) -> str | None:
    return None if figure is None else "data:image/png;base64," + base64.b64encode(png(figure)).decode()


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["cell"] = _cell
    return environment.get_template(template).render(**values)


def embedded(page: str) -> str:
    """Returns a whole page in a frame, so that its styles stay out of the notebook around it."""
    return f'<iframe srcdoc="{html.escape(page)}" style="width: 100%; height: 48rem; border: 0"></iframe>'


def result_rows(runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    return [{"run": run.name} | {key: run.summary.to_json().get(key) for key in _RESULTS} for run in runs]


def _heat_map_name(runs: Sequence[RunRecord], run: RunRecord) -> str:
    return "heat_maps" if len(runs) == 1 else f"heat_maps/{run.name}"


def run_figures(runs: Sequence[RunRecord]) -> dict[str, Figure]:
    figures = {"curves": curves_figure(runs)} | {_heat_map_name(runs, run): heat_map_figure(run) for run in runs}
    return {name: figure for name, figure in figures.items() if figure is not None}


def run_page(runs: Sequence[RunRecord], figures: dict[str, Figure]) -> str:
    stored = [run for run in runs if run.config]  # a monitor has neither a config nor a record of its data
    keys = dict.fromkeys(key for run in stored for key in run.config)
    return render(
        "page.html",
        runs=runs,
        titles=_RESULTS,
        results=result_rows(runs),
        differing_keys=[key for key in keys if len({repr(run.config.get(key)) for run in stored}) > 1],
        data_differs=not are_same_images(run.data for run in stored),
        code_differs=len({run.data["code_fingerprint"] for run in runs if "code_fingerprint" in run.data}) > 1,
        curves=data_url(figures.get("curves")),
        heat_maps=[data_url(figures.get(_heat_map_name(runs, run))) for run in runs],
    )


def write_report(runs: Sequence[RunRecord], out: Path) -> dict[str, Figure]:
    """Writes the page, and returns its figures."""
    if len(runs) > MAX_RUNS:
        raise UserError(
            f"A page tells at most {MAX_RUNS} runs apart, and {len(runs)} were given. "
            "For a table, name the folder that holds them."
        )
    figures = run_figures(runs)
    write_report_files(out, run_page(runs, figures), {})
    return figures
