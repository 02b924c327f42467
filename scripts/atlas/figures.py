"""The atlas's figures, one for each study."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from reliability import read_cases
from studies import CONVNEXT, DEEPER, DEPTH_12, DIT, NORMS, QK_NORM, WARMUP, group, member
from trial_files import read_arms

from normzoo.reports.analysis import ArmAnalysis
from normzoo.reports.curves import Point
from normzoo.reports.drawing import add_legend, create_panels, label_axes, styles
from normzoo.reports.sweep_figures import draw_curve, medians_by_depth
from normzoo.runs.records import by_block
from normzoo.stability.probes import probe_title

Arms = Mapping[str, ArmAnalysis]
_WIDEST_STEP = 4.1  # between two rates that a line joins


def _styled(arms: Arms) -> list[tuple[ArmAnalysis, dict[str, Any]]]:
    return list(zip(arms.values(), styles(), strict=False))


def _members(arms: Arms, of_group: str) -> Arms:
    return {member(name): arm for name, arm in arms.items() if group(name) == of_group}


def _between_gaps(points: list[Point]) -> list[list[Point]]:
    """So that no line crosses rates that were not tried."""
    gaps = [index for index in range(1, len(points)) if points[index].lr > _WIDEST_STEP * points[index - 1].lr]
    return [points[start:end] for start, end in pairwise([0, *gaps, len(points)])]


def _loss_by_rate(axes: Axes, arms: list[tuple[ArmAnalysis, dict[str, Any]]]) -> list[Any]:
    lines = []
    for arm, style in arms:
        for points in _between_gaps(arm.whole.points):
            line = draw_curve(axes, points, style)
        lines.append(line)
    label_axes(axes, "learning rate", "held-out loss", may_be_log=False)
    axes.set_xscale("log")
    return lines


def _by_depth(axes: Axes, arms: list[tuple[ArmAnalysis, dict[str, Any]]], probe: str) -> None:
    for arm, style in arms:
        if arm.best:
            axes.plot(medians_by_depth(arm.best, probe), marker="o", markersize=3, **style)
    label_axes(axes, "block, at the arm's best rate", probe_title(probe))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def worst_block(arm: ArmAnalysis, probe: str, worst: Callable[..., float]) -> dict[float, float]:
    """By rate, as the median over the seeds."""
    return {
        point.lr: float(
            np.median([worst(by_block(r.last_probes, probe).values(), default=math.nan) for r in point.results])
        )
        for point in arm.whole.points
    }


def _probe_by_rate(axes: Axes, arms: Arms, probe: str, worst: Callable[..., float], title: str) -> None:
    for arm, style in _styled(arms):
        values = worst_block(arm, probe, worst)
        axes.plot(list(values), list(values.values()), marker="o", markersize=3, **style)
    label_axes(axes, "learning rate", title, may_be_log=worst is max)
    axes.set_xscale("log")


def _with_loss_panel(arms: Arms, panels: int) -> tuple[Figure, list[Axes]]:
    figure, (first, *others) = create_panels(panels, height=3.4, width=4.2)
    add_legend(figure, list(arms), _loss_by_rate(first, _styled(arms)))
    return figure, others


def _warmup() -> Figure:
    """A column for each placement: its default initialisation, another, and the stream under both."""
    arms = read_arms(WARMUP)
    schedules = dict(zip(dict.fromkeys(member(name) for name in arms), styles(), strict=False))
    groups = list(dict.fromkeys(map(group, arms)))
    figure, panels = create_panels(9, height=2.3, width=3.7)
    lines: dict[str, Any] = {}
    for name, axes in zip(groups, panels, strict=False):
        own = _members(arms, name)
        lines |= dict(zip(own, _loss_by_rate(axes, [(arm, schedules[s]) for s, arm in own.items()]), strict=True))
        axes.set(title=name, xlim=(8e-5, 2), ylim=(1.55, 2.35))
    for column, axes in enumerate(panels[6:]):
        greys = {"color": "black", "linestyle": "-"}, {"color": "0.55", "linestyle": "--"}
        pair = [arms[f"{name}: warmup 100"] for name in groups[column::3]]
        _by_depth(axes, list(zip(pair, greys, strict=True)), "stream_rms")
        axes.legend(groups[column::3], frameon=False, loc="upper left")
        axes.set(ylim=(0, 13), xlabel="block, at the best rate with warmup 100")
    add_legend(figure, list(lines), list(lines.values()))
    return figure


def _depth() -> Figure:
    deeper = read_arms(DEEPER)
    by_depth = {12: read_arms(DEPTH_12)} | {depth: _members(deeper, f"depth {depth}") for depth in (24, 36)}
    figure, panels = create_panels(6, height=3.0, width=4.0)
    for axes, (depth, arms) in zip(panels, by_depth.items(), strict=False):
        lines = _loss_by_rate(axes, _styled(arms))
        axes.set(title=f"depth {depth}", ylim=(1.7, 2.4))
    best, *ratios = panels[3:]
    for name, style in zip(by_depth[12], styles(), strict=False):
        points = [arms[name].best for arms in by_depth.values()]
        best.plot(list(by_depth), [point.mean for point in points if point], marker="o", markersize=3, **style)
    label_axes(best, "depth", "held-out loss, at the best rate", may_be_log=False)
    best.set_xticks(list(by_depth))
    for axes, probe in zip(ratios, DEEPER.probes, strict=True):
        _by_depth(axes, _styled(by_depth[36]), probe)
        axes.set_title("depth 36")
    add_legend(figure, list(by_depth[36]), lines)
    return figure


def _norms() -> Figure:
    arms = read_arms(NORMS)
    figure, (gains, saturation) = _with_loss_panel(arms, 3)
    _by_depth(gains, _styled(arms), "scalenorm_g")
    gains.set_ylim(0, 1.2 * gains.get_ylim()[1])
    _probe_by_rate(saturation, arms, "dyt_saturation", max, "saturated share, in the worst block")
    saturation.set_yscale("linear")
    return figure


def _qk_norm() -> Figure:
    arms = read_arms(QK_NORM)
    figure, (logits, entropy) = _with_loss_panel(arms, 3)
    _probe_by_rate(logits, arms, "attn_max_logit", max, "largest attention logit")
    _probe_by_rate(entropy, arms, "attn_entropy", min, "lowest attention entropy (nats)")
    return figure


def _convnext() -> Figure:
    arms = read_arms(CONVNEXT)
    figure, (stream,) = _with_loss_panel(arms, 2)
    _probe_by_rate(stream, arms, "stream_rms", max, "largest stream RMS")
    return figure


def _dit() -> Figure:
    arms = read_arms(DIT)
    figure, (detail,) = _with_loss_panel(arms, 2)
    _loss_by_rate(detail, _styled(arms))
    detail.set(xlim=(2.5e-3, 3.1e-2), ylim=(0.07, 0.095), ylabel="held-out loss, in detail")
    detail.tick_params(axis="x", which="minor", labelbottom=False)
    detail.set_xticks([0.003, 0.01, 0.03], ["0.003", "0.01", "0.03"])
    return figure


def _forecast() -> Figure:
    figure, panels = create_panels(2, height=3.6, width=4.2)
    titles = {"forecast": "forecast: largest stable rate", "breaks_at": "ramp: breaks at rate"}
    ends = np.array([1e-3, 10])
    for axes, (prediction, title) in zip(panels, titles.items(), strict=True):
        for part, marker, style in zip(("fitted", "scored"), "+o", styles(), strict=False):
            pairs = [(case.found, getattr(case, prediction)) for case in read_cases(part)]
            axes.plot(*zip(*pairs, strict=True), marker, color=style["color"], alpha=0.6)
        axes.fill_between(ends, ends / 2, ends * 2, color="0.5", alpha=0.15, linewidth=0)
        label_axes(axes, "largest stable rate in the sweep", title, may_be_log=False)
        axes.set(xscale="log", yscale="log")
    add_legend(figure, ["fitted", "scored", "within 2×"], [*panels[0].lines, *panels[0].collections])
    return figure


FIGURES = {
    "warmup": _warmup,
    "depth": _depth,
    "norms": _norms,
    "qk_norm": _qk_norm,
    "convnext": _convnext,
    "dit": _dit,
    "forecast": _forecast,
}
