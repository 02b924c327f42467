"""Figures, in colours that colour-blind readers can tell apart."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..stability.monitor import by_block
from .runs import RunRecord

# Okabe and Ito's palette, without its yellow. Line styles tell the runs apart as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_COLUMNS = 3
_LOG_ABOVE_RANGE = 30  # an axis whose values span more than this factor is logarithmic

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
PROBES = {
    "stream_rms": "stream RMS",
    "stream_max": "largest stream entry",
    "token_similarity": "token similarity (cosine)",
    "branch_ratio_attn": "attention branch / stream",
    "branch_ratio_cross": "cross-attention branch / stream",
    "branch_ratio_mlp": "MLP branch / stream",
    "branch_ratio_conv": "convolution branch / stream",
    "block_change": "block's change / its input",
    "attn_max_logit": "largest attention logit",
    "attn_entropy": "attention entropy (nats)",
    "grad_norm": "gradient norm",
    "grad_rms_over_eps": "gradient RMS / ε",
    "update_ratio": "update / weights",
    "gate": "mean |gate|",
    "adaln_gate": "mean |adaLN gate|",
    "norm_gain": "mean |γ|",
    "scalenorm_g": "ScaleNorm's g",
    "dyt_alpha": "DyT's α",
    "dyt_saturation": "saturated share of DyT",
}


def _styles() -> Iterator[dict[str, Any]]:
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(_LINE_STYLES))
    return ({"color": colour, "linestyle": style, "linewidth": 1.4} for colour, style in pairs)


def _panels(count: int, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4.2 * columns, height * rows + 0.4), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _spans_decades(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() > _LOG_ABOVE_RANGE * positive.min())


def _label(axes: Axes, x: str, y: str, may_be_log: bool = True) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    if may_be_log and _spans_decades(
        np.concatenate([np.asarray(line.get_ydata(), dtype=float) for line in axes.lines])
    ):
        axes.set_yscale("log")


def _legend(figure: Figure, names: Sequence[str], lines: Sequence[Any]) -> None:
    legend = figure.legend(lines, [f" {name}" for name in names], loc="outside upper center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a $ in a run's name is text


def curves_figure(runs: Sequence[RunRecord]) -> Figure | None:
    keys = [key for key in CURVES if any(len(run.series(key)[0]) for run in runs)]
    if not keys:
        return None
    figure, panels = _panels(len(keys))
    for key, axes in zip(keys, panels, strict=True):
        for run, style in zip(runs, _styles(), strict=False):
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
        _label(axes, "step", CURVES[key], may_be_log=key not in ("lr", "train/clipped_steps", "val/top1"))
    _legend(figure, [run.name for run in runs], panels[0].lines)
    return figure


def heat_map_figure(run: RunRecord) -> Figure | None:
    """Depth against time. Each probing is one column, so the dense early ones stay visible."""
    lines = [line for line in run.metrics if "monitor/stream_rms" in line]
    probes = [probe for probe in PROBES if any(f"monitor/{probe}" in line for line in lines)]
    if not probes:
        return None
    depth = max(by_block(lines[0], "stream_rms")) + 1
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.85")
    ticks = np.unique(np.linspace(0, len(lines) - 1, 6).round().astype(int))
    warmup_columns = sum(line["step"] <= run.warmup_steps for line in lines)
    figure, panels = _panels(len(probes), height=2.3)
    for probe, axes in zip(probes, panels, strict=True):
        columns = [by_block(line, probe) for line in lines]
        values = np.array([[column.get(block, np.nan) for column in columns] for block in range(depth)])
        scale = LogNorm() if _spans_decades(values) and probe != "attn_entropy" else Normalize()
        image = axes.imshow(
            np.ma.masked_invalid(values), colours, scale, aspect="auto", origin="lower", interpolation="nearest"
        )
        figure.colorbar(image, ax=axes)
        if 0 < warmup_columns < len(lines):
            axes.axvline(warmup_columns - 0.5, color="white", linestyle="--", linewidth=1)
        axes.set_title(PROBES[probe], fontsize=10)
        axes.set(xlabel="step of each probe", ylabel="block")
        axes.set_xticks(ticks, [str(lines[index]["step"]) for index in ticks])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def inspection_figure(variants: Mapping[str, dict[str, Any]]) -> Figure:
    """Lines are medians over the seeds, and bands their range."""
    first = next(iter(variants.values()))
    figure, panels = _panels(len(first["by_depth"]) + ("lr_range" in first), height=3.0)
    for probe, axes in zip(first["by_depth"], panels, strict=False):
        for variant, style in zip(variants.values(), _styles(), strict=False):
            values, blocks = variant["by_depth"][probe], range(len(variant["blocks"]))
            axes.plot(blocks, values["median"], marker="o", markersize=3, **style)
            axes.fill_between(blocks, values["min"], values["max"], color=style["color"], alpha=0.2, linewidth=0)
        _label(axes, "block", PROBES[probe])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if "lr_range" in first:
        axes, ramps = panels[-1], [variant["lr_range"] for variant in variants.values()]
        for ramp, style in zip(ramps, _styles(), strict=False):
            axes.plot(ramp["rates"], ramp["smoothed_losses"], **style)
            if ramp["breaks_at"]:
                axes.axvline(ramp["breaks_at"], **style | {"linewidth": 0.7})
        _label(axes, "learning rate (vertical: breaks)", "training loss, smoothed", may_be_log=False)
        axes.set_xscale("log")
        if finite := [ramp["smoothed_losses"] for ramp in ramps if math.isfinite(ramp["losses"][0])]:
            axes.set_ylim(0.95 * min(map(min, finite)), 1.25 * max(losses[0] for losses in finite))
    _legend(figure, list(variants), panels[0].lines)
    return figure
