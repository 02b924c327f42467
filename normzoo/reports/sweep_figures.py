"""A study's figures: differences by run length, losses by setting and learning rate, failures, and probes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..config.values import as_number
from ..runs.records import by_block, probes_in
from ..stability.probes import PROBES, probe_title
from .arms import ArmAnalysis
from .curves import Curve, Point
from .drawing import (
    Intervals,
    Styles,
    add_legend,
    create_panels,
    draw_intervals,
    label_axes,
    set_log_x,
    spans_decades,
    styles_for,
)
from .setting import Setting

MAX_ARMS = 28
_MAX_PANELS = 9
_MAX_MAP_SIDE = 28
_OVER_TIME = {"train/loss": "training loss", "train/grad_norm": "gradient norm"}
_POINTS_OVER_TIME = 100
_BY_DEPTH = (
    *("grad_norm_init", "stream_rms", "branch_ratio_attn", "branch_ratio_mlp", "branch_ratio_conv"),
    *("attn_max_logit", "attn_entropy", "gate", "scalenorm_g", "dyt_alpha"),
)


def drawn_arms(setting: Setting) -> list[ArmAnalysis]:
    """Returns the best, if there are too many, in their own order."""
    scored = sorted((arm for arm in setting.arms if arm.best), key=lambda arm: arm.best.mean if arm.best else 0)
    return [arm for arm in setting.arms if arm in scored[:MAX_ARMS]]


def _names_in_setting(number: int) -> list[str]:
    return [name + f"_{number}" * (number > 1) for name in ("loss_by_rate", "training", "by_depth", "map")]


FIGURE_NAMES = ["scale", "across", *(name for n in range(1, _MAX_PANELS + 1) for name in _names_in_setting(n))]


def all_figures(settings: Sequence[Setting]) -> dict[str, Figure]:
    """An arm has one colour in all of them. A later setting's figures have its number in their names."""
    style_of = styles_for(arm.name for setting in settings for arm in drawn_arms(setting))
    figures = {"scale": scale_figure(settings[:_MAX_PANELS], style_of), "across": across_figure(settings, style_of)}
    for number, setting in enumerate(settings[:_MAX_PANELS], 1):
        drawn = [draw(setting, style_of) for draw in (lr_figure, training_figure, depth_figure)] + [map_figure(setting)]
        figures |= zip(_names_in_setting(number), drawn, strict=True)
        for figure in filter(None, drawn) if setting.title else ():
            figure.supxlabel(setting.title, fontsize=10, parse_math=False)
    return {name: figure for name, figure in figures.items() if figure is not None}


def scale_figure(settings: Sequence[Setting], style_of: Styles) -> Figure | None:
    """Draws each arm's difference from the baseline against the run's length, with a panel for each setting."""
    panels: dict[str, Intervals] = {}
    for setting in settings:
        for arm in drawn_arms(setting):
            found = {float(n): each for s, n in arm.lengths.items() if (each := setting.difference(arm, share=s))}
            if len(found) > 1 and arm in setting.designs:  # the control's would dwarf the others
                panels.setdefault(setting.title, {})[arm.name] = found
    return interval_figure(panels, style_of, "steps", "loss − the baseline's", has_zero=True)


def across_figure(settings: Sequence[Setting], style_of: Styles) -> Figure | None:
    """Draws each arm's loss against the last setting that is a number, with a panel for the others' values."""
    numbers = [{key: as_number(text) for key, text in setting.values.items()} for setting in settings]
    keys = [key for key in numbers[0] if all(isinstance(own.get(key), int | float) for own in numbers)]
    panels: dict[str, Intervals] = {}
    for setting, own in zip(settings, numbers, strict=True) if keys else ():
        rest = replace(setting, values={key: text for key, text in setting.values.items() if key != keys[-1]})
        for arm in drawn_arms(setting):
            if arm in setting.designs and (loss := arm.mean()):
                panels.setdefault(rest.title, {}).setdefault(arm.name, {})[float(own[keys[-1]])] = loss
    shown = {title: arms for title, arms in list(panels.items())[:_MAX_PANELS] if max(map(len, arms.values())) > 1}
    return interval_figure(shown, style_of, keys[-1], "final validation loss") if shown else None


def interval_figure(
    panels: dict[str, Intervals], style_of: Styles, x: str, y: str, has_zero: bool = False
) -> Figure | None:
    if not panels:
        return None
    figure, all_axes = create_panels(len(panels), height=3.0, width=5.5 if len(panels) == 1 else 4.2)
    lines: dict[str, Any] = {}
    for (title, arms), axes in zip(panels.items(), all_axes, strict=True):
        if has_zero:
            axes.axhline(0, color="0.4", linewidth=0.8)
        lines |= draw_intervals(axes, arms, style_of)
        label_axes(axes, x, y, may_be_log=False)
        axes.set_title(title, fontsize=9, parse_math=False)
    add_legend(figure, list(lines), list(lines.values()))
    return figure


def lr_figure(setting: Setting, style_of: Styles) -> Figure | None:
    """Draws a panel for each warmup, if there are several."""
    arms = drawn_arms(setting)
    warmups = sorted({warmup for arm in arms for warmup in arm.curves})
    panels = {"": {arm.name: arm.curve for arm in arms}}
    if len(warmups) <= _MAX_PANELS and any(len(arm.curves) > 1 for arm in arms):
        panels = {f"{w} warmup steps": {arm.name: arm.curves[w] for arm in arms if w in arm.curves} for w in warmups}
    if not arms:
        return None
    lines = {}
    points = [p for curves in panels.values() for curve in curves.values() for p in curve.points if p.loss]
    losses = np.array([loss for point in points for loss in point.losses.values()])
    figure, all_axes = create_panels(len(panels), height=3.6, width=7.5 if len(panels) == 1 else 4.2)
    for (title, curves), axes in zip(panels.items(), all_axes, strict=True):
        for name, curve in curves.items():
            lines[name] = draw_curve(axes, curve.points, style_of[name])
        label_axes(axes, "learning rate", "final validation loss", may_be_log=False)
        axes.set_title(title, fontsize=10, parse_math=False)
        if min(point.lr for point in points) > 0:
            set_log_x(axes)
        axes.set_yscale("log" if spans_decades(losses) else "linear")
        if axes is not all_axes[0]:
            axes.sharex(all_axes[0])
            axes.sharey(all_axes[0])
    all_axes[0].autoscale()
    add_legend(figure, list(lines), list(lines.values()))
    return figure


def draw_curve(axes: Axes, points: Sequence[Point], style: dict[str, Any]) -> Any:
    """Draws the mean as a line, and each seed as a dot, or as a cross if it failed."""
    means = [point.mean if point.loss else math.nan for point in points]
    (line,) = axes.plot([point.lr for point in points], means, **style)
    for has_failed, marker in ((False, "."), (True, "x")):
        seeds = [r for point in points for r in point.results if r.loss is not None and r.has_failed == has_failed]
        axes.plot([r.lr for r in seeds], [r.loss or 0 for r in seeds], marker, color=style["color"], alpha=0.7)
    return line


def training_figure(setting: Setting, style_of: Styles) -> Figure | None:
    """Draws each arm's training curves at its best setting: the median over the seeds, in a band of their range."""
    tables, labels = {}, []
    for arm in drawn_arms(setting):
        point = arm.best
        folders = [result.folder for result in arm.scored or (point.results if point else ()) if result.folder]
        if point and (lines := [line for folder in folders for line in folder.read_metrics() if "train/loss" in line]):
            table = pd.DataFrame(lines, columns=["step", *_OVER_TIME], dtype=float)
            span = math.ceil(table.step.max() / _POINTS_OVER_TIME)
            tables[arm.name] = table.groupby(table.step // span).agg(["median", "min", "max"])
            labels.append(f"{arm.name} (lr {point.lr:g})")
    if not tables:
        return None
    figure, panels = create_panels(len(_OVER_TIME), height=3.2, width=5.0)
    for (key, title), axes in zip(_OVER_TIME.items(), panels, strict=True):
        for name, table in tables.items():
            steps, values, style = table["step", "median"], table[key], style_of[name]
            axes.plot(steps, values["median"], **style)
            axes.fill_between(steps, values["min"], values["max"], color=style["color"], alpha=0.15, linewidth=0)
        label_axes(axes, "step", title)
    add_legend(figure, labels, panels[0].lines)
    return figure


def map_figure(setting: Setting) -> Figure | None:
    """Draws learning rate × warmup for each arm; where the warmup does not vary, one map of learning rate × arm."""
    arms = drawn_arms(setting)
    by_warmup = any(len(arm.curves) > 1 for arm in arms)
    if by_warmup:
        maps = {arm.name: {str(warmup): curve for warmup, curve in arm.curves.items()} for arm in arms}
    else:
        maps = {"": {arm.name: arm.whole for arm in arms}}
    points = [point for arm in arms for point in arm.whole.points]
    lrs, height = sorted({point.lr for point in points}), max(map(len, maps.values()))
    if not lrs or max(len(lrs), height) > _MAX_MAP_SIDE:
        return None
    means = np.array([point.mean for point in points if point.loss])
    scale = (LogNorm if spans_decades(means) else Normalize)(means.min(), means.max())
    width = max(4.2, 0.6 * len(lrs) + (1 if by_warmup else 3.5))
    figure, all_axes = create_panels(len(maps), height=0.45 * height + 1, width=width)
    for (title, rows), axes in zip(maps.items(), all_axes, strict=True):
        image = _draw_map(axes, rows, lrs, scale)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set(xlabel="learning rate", ylabel="warmup steps" if by_warmup else "")
    figure.colorbar(image, ax=all_axes, label="mean final loss")
    return figure


def _draw_map(axes: Axes, rows: dict[str, Curve], lrs: list[float], scale: Normalize) -> Any:
    means = np.full((len(rows), len(lrs)), np.nan)
    for row, curve in enumerate(rows.values()):
        for point in curve.points:
            column = lrs.index(point.lr)
            means[row, column] = point.mean
            words = [f"{point.mean:#.3g}"] if point.loss else []
            words += [f"× {point.failed}/{len(point.losses)}"] * bool(point.failed)
            words += [f"? {point.missing}"] * bool(point.missing)
            colour = "white" if point.loss and scale(point.mean) > 0.45 else "black"
            weight = "bold" if point.failed else "normal"
            axes.text(column, row, "\n".join(words), ha="center", va="center", fontsize=8, color=colour, weight=weight)
    colours = matplotlib.colormaps["viridis_r"].with_extremes(bad="0.85")
    image = axes.imshow(np.ma.masked_invalid(means), colours, scale, aspect="auto", interpolation="nearest")
    axes.set_xticks(range(len(lrs)), [f"{lr:.3g}" for lr in lrs], fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9, parse_math=False)
    return image


def medians_by_depth(point: Point, probe: str) -> np.ndarray:
    """Returns the medians of the seeds' last probes; empty if none has this probe."""
    seeds = pd.DataFrame([values for result in point.results if (values := by_block(result.last_probes, probe))])
    return seeds.reindex(columns=range(max(seeds.columns, default=-1) + 1)).median(skipna=False).to_numpy(float)


def _points_to_compare(arms: list[ArmAnalysis]) -> list[Point]:
    """Returns a point of each arm: at the best setting at which all of them train, or else each arm's own best."""
    settings = dict.fromkeys((point.warmup_steps, point.lr) for arm in arms for point in arm.whole.points)
    trained = [
        [point for arm in arms if (point := arm.point(*setting)) and point.loss and not point.failed]
        for setting in settings
    ]
    shared = [points for points in trained if len(points) == len(arms)]
    own_best = [arm.best for arm in arms if arm.best]
    return min(shared, key=lambda points: sum(point.mean for point in points), default=own_best)


def depth_figure(setting: Setting, style_of: Styles) -> Figure | None:
    """Draws the probes by block. The learning rate moves them all, so the arms share one if they can."""
    arms = drawn_arms(setting)
    best = {
        f"{arm.name} (lr {point.lr:g}, warmup {point.warmup_steps})": point
        for arm, point in zip(arms, _points_to_compare(arms), strict=True)
    }
    built_in = set(PROBES.names()) - set(PROBES.added())
    logged = (probe for point in best.values() for result in point.results for probe in probes_in(result.last_probes))
    shown = dict.fromkeys([*_BY_DEPTH, *(probe for probe in logged if probe not in built_in)])
    medians = {probe: [medians_by_depth(point, probe) for point in best.values()] for probe in shown}
    medians = {probe: by_arm for probe, by_arm in medians.items() if any(map(len, by_arm))}
    if not medians:
        return None
    figure, panels = create_panels(len(medians))
    for (probe, by_arm), axes in zip(medians.items(), panels, strict=True):
        for arm, values in zip(arms, by_arm, strict=True):
            axes.plot(values, marker="o", markersize=3, **style_of[arm.name])
        title = "gradient norm at initialisation" if probe == "grad_norm_init" else probe_title(probe)
        label_axes(axes, "block", title, may_be_log=probe != "attn_entropy")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, list(best), panels[0].lines)
    return figure
