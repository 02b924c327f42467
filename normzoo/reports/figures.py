"""The figures of runs and of inspections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..runs.records import by_block, probes_in
from ..stability.probes import probe_title
from .drawing import add_legend, colour_scale, create_panels, fix_margins, label_axes, set_log_x, styles
from .runs import RunRecord

_BOUNDED = ("attn_entropy", "dyt_saturation", "token_similarity")
CURVES = {
    "train/loss": "training loss",
    "val/loss": "validation loss",
    "val/top1": "validation accuracy",
    "lr": "learning rate",
    "train/grad_norm": "gradient norm before clipping",
    "train/clipped_steps": "clipped steps so far",
    "monitor/stream_rms": "largest stream RMS",
    "monitor/attn_max_logit": "largest attention logit",
    "monitor/token_similarity": "largest token similarity",
    "monitor/sharpness": "sharpness",
    "monitor/sharpness_adam": "Adam-preconditioned sharpness",
}


def curves_figure(runs: Sequence[RunRecord]) -> Figure | None:
    keys = [key for key in CURVES if any(len(run.series(key)[0]) for run in runs)]
    if not keys:
        return None
    figure, panels = create_panels(len(keys))
    for key, axes in zip(keys, panels, strict=True):
        for run, style in zip(runs, styles(), strict=False):
            steps, values = run.series(key)
            axes.plot(steps, values, marker="o" if len(steps) < 12 else "", markersize=3, **style)
            if run.warmup_steps:
                axes.axvspan(
                    0,
                    min(run.warmup_steps, run.metrics[-1]["step"] if run.metrics else 0),
                    color="0.5",
                    alpha=0.25 / len(runs),
                    linewidth=0,
                )
        label_axes(axes, "step", CURVES[key], may_be_log=key not in ("lr", "train/clipped_steps", "val/top1"))
    add_legend(figure, [run.name for run in runs], panels[0].lines)
    return figure


def heat_map_figure(run: RunRecord) -> Figure | None:
    """Draws depth against time. Each probing is one column, so the dense early ones stay visible."""
    lines = [line for line in run.metrics if "monitor/stream_rms" in line]
    probes = list(dict.fromkeys(probe for line in lines for probe in probes_in(line)))
    if not probes:
        return None
    depth = max(by_block(lines[0], "stream_rms")) + 1
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.85")
    ticks = np.unique(np.linspace(0, len(lines) - 1, 6).round().astype(int))
    warmup_columns = sum(line["step"] <= run.warmup_steps for line in lines)
    figure, panels = create_panels(len(probes), height=2.3)
    fix_margins(figure)
    for probe, axes in zip(probes, panels, strict=True):
        columns = [by_block(line, probe) for line in lines]
        values = np.array([[column.get(block, np.nan) for column in columns] for block in range(depth)])
        scale = Normalize() if probe in _BOUNDED else colour_scale(values)
        image = axes.imshow(
            np.ma.masked_invalid(values), colours, scale, aspect="auto", origin="lower", interpolation="nearest"
        )
        figure.colorbar(image, ax=axes)
        if 0 < warmup_columns < len(lines):
            axes.axvline(warmup_columns - 0.5, color="white", linestyle="--", linewidth=1)
        axes.set_title(probe_title(probe), fontsize=10, parse_math=False)
        axes.set(xlabel="step of each probe", ylabel="block")
        axes.set_xticks(ticks, [str(lines[index]["step"]) for index in ticks])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _draw_coordinates(panels: Sequence[Any], checks: Sequence[dict[str, Any]]) -> None:
    """Draws a line for each site, relative to its geometric mean, so that level lines coincide."""
    for axes, kind, title in zip(panels, ("scaled", "plain"), ("with base_width", "without"), strict=False):
        for check, style in zip(checks, styles(), strict=False):
            for changes in check[kind]["changes"].values():
                if all(0 < change < math.inf for change in changes):
                    axes.plot(check["widths"], changes / np.exp(np.log(changes).mean()), alpha=0.6, **style)
        axes.set(title=title, xlabel="width", ylabel="each site's relative change", yscale="log", ylim=(0.1, 10))
        axes.set_xscale("log", base=2)
        axes.set_xticks(checks[0]["widths"], map(str, checks[0]["widths"]))
        axes.grid(alpha=0.25)


def inspection_figure(variants: Mapping[str, dict[str, Any]]) -> Figure:
    """Draws the variants. Lines are medians over the seeds, and bands their range."""
    first = next(iter(variants.values()))
    count = len(first["by_depth"]) + 2 * ("coord_check" in first) + ("lr_range" in first)
    figure, panels = create_panels(count, height=3.0)
    for probe, axes in zip(first["by_depth"], panels, strict=False):
        for variant, style in zip(variants.values(), styles(), strict=False):
            values, blocks = variant["by_depth"][probe], range(len(variant["blocks"]))
            axes.plot(blocks, values["median"], marker="o", markersize=3, **style)
            axes.fill_between(blocks, values["min"], values["max"], color=style["color"], alpha=0.2, linewidth=0)
        label_axes(axes, "block", probe_title(probe))
        low, high = axes.get_ylim()
        if high - low < 0.01 * high:  # a level line, whose rounding errors would fill the panel
            axes.set_ylim(0.95 * low, 1.05 * high)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if "coord_check" in first:
        _draw_coordinates(panels[len(first["by_depth"]) :], [variant["coord_check"] for variant in variants.values()])
    if "lr_range" in first:
        axes, ramps = panels[-1], [variant["lr_range"] for variant in variants.values()]
        for ramp, style in zip(ramps, styles(), strict=False):
            axes.plot(ramp["rates"], ramp["smoothed_losses"], **style)
            if ramp["breaks_at"]:
                axes.axvline(ramp["breaks_at"], **style | {"linewidth": 0.7})
        label_axes(axes, "learning rate (vertical: breaks)", "training loss, smoothed", may_be_log=False)
        set_log_x(axes)
        if finite := [ramp["smoothed_losses"] for ramp in ramps if math.isfinite(ramp["losses"][0])]:
            axes.set_ylim(0.95 * min(map(min, finite)), 1.25 * max(losses[0] for losses in finite))
    add_legend(figure, list(variants), panels[0].lines)
    return figure
