"""One self-contained HTML page for one run or several."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ..errors import UserError
from ..stability.postmortem import post_mortem_lines
from ..training.fingerprints import are_same_images
from ..training.run_folder import RunFolder
from .figures import curves_figure, heat_map_figure
from .ownership import write_report_files
from .runs import read_runs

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


def png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def data_url(figure: Figure | None) -> str | None:
    return None if figure is None else "data:image/png;base64," + base64.b64encode(png(figure)).decode()


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["cell"] = _cell
    return environment.get_template(template).render(**values)


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    if len(folders) > MAX_RUNS:
        raise UserError(
            f"A page tells at most {MAX_RUNS} runs apart, and {len(folders)} were given. "
            "For a table, name the folder that holds them."
        )
    runs = read_runs(folders)
    keys = dict.fromkeys(key for run in runs for key in run.config)
    page = render(
        "page.html",
        runs=runs,
        results=_RESULTS,
        differing_keys=[key for key in keys if len({repr(run.config.get(key)) for run in runs}) > 1],
        data_differs=not are_same_images(run.data for run in runs),
        code_differs=len({run.data["code_fingerprint"] for run in runs if "code_fingerprint" in run.data}) > 1,
        curves=data_url(curves_figure(runs)),
        heat_maps=[data_url(heat_map_figure(run)) for run in runs],
        post_mortem_lines=post_mortem_lines,
    )
    write_report_files(out, page, {})
