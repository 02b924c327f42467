"""The atlas's figures, one for each study."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from reliability import read_cases
from studies import CONVNEXT, DEPTH_12, DIT, NORMS, QK_NORM, WARMUP, group, member
from trial_files import read_arms

from normzoo.reports.drawing import add_legend, create_panels, label_axes, styles
from normzoo.reports.figures import PROBES
from normzoo.reports.sweep_figures import draw_curve, medians_by_depth
from normzoo.stability.monitor import by_block
from normzoo.sweeps.analysis import ArmAnalysis

Arms = Mapping[str, ArmAnalysis]


def _styled(arms: Arms) -> list[tuple[ArmAnalysis, dict[str, Any]]]:
    return list(zip(arms.values(), styles(), strict=False))


def _loss_by_rate(axes: Axes, arms: list[tuple[ArmAnalysis, dict[str, Any]]]) -> list[Any]:
    lines = [draw_curve(axes, arm.whole.points, style) for arm, style in arms]
    label_axes(axes, "learning rate", "held-out loss", may_be_log=False)
    axes.set_xscale("log")
    return lines


def _by_depth(axes: Axes, arms: list[tuple[ArmAnalysis, dict[str, Any]]], probe: str) -> None:
    for arm, style in arms:
        if arm.best:
            axes.plot(medians_by_depth(arm.best, probe), marker="o", markersize=3, **style)
    label_axes(axes, "block, at the arm's best rate", PROBES[probe])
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
    arms = read_arms(WARMUP)
    schedules = dict(zip(dict.fromkeys(member(name) for name in arms), styles(), strict=False))
    placements = list(dict.fromkeys(map(group, arms)))
    figure, panels = create_panels(2 * len(placements), height=2.7, width=3.6)
    lines: dict[str, Any] = {}
    for placement, upper, lower in zip(placements, panels, panels[len(placements) :], strict=False):
        own = {member(name): arm for name, arm in arms.items() if group(name) == placement}
        styled = [(arm, schedules[schedule]) for schedule, arm in own.items()]
        lines |= dict(zip(own, _loss_by_rate(upper, styled), strict=True))
        _by_depth(lower, styled, "stream_rms")
        upper.set_title(placement)
        if upper is not panels[0]:
            upper.sharex(panels[0])
            upper.sharey(panels[0])
            lower.sharey(panels[len(placements)])
    for axes in (panels[0], panels[len(placements)]):
        axes.autoscale()
    add_legend(figure, list(lines), list(lines.values()))
    return figure


def _depth() -> Figure:
    arms = read_arms(DEPTH_12)
    figure, panels = _with_loss_panel(arms, 3)
    for axes, probe in zip(panels, DEPTH_12.probes, strict=True):
        _by_depth(axes, _styled(arms), probe)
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
