"""The atlas's figures, one for each study."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from studies import (
    ATTENTION,
    CONTROLS,
    CONVNEXT,
    DEEP,
    DIT,
    FINDINGS,
    GATES,
    LONG,
    LONGER,
    NORMED_BASELINE,
    NORMS,
    PLACEMENTS,
    POSTNORM,
    SCALENORM,
    STREAMS,
    TINY,
    WARMUP,
    WIDE,
    Design,
    Study,
    without_warmup,
)
from tables import arms_of, differences, linear_floor, on_rung, step_times
from trial_files import read_study

from normzoo.reports.analysis import ArmAnalysis
from normzoo.reports.drawing import COLOURS, add_legend, create_panels, label_axes, set_log_x, styles
from normzoo.reports.sweep_figures import draw_curve
from normzoo.reports.verdicts import estimate
from normzoo.runs.records import by_block


def _loss_by_lr(axes: Axes, arms: Mapping[str, ArmAnalysis], title: str) -> list:
    """Draws the tuning seed's ladders, and returns their lines."""
    lines = [draw_curve(axes, arm.curve.points, style) for arm, style in zip(arms.values(), styles(), strict=False)]
    label_axes(axes, "learning rate", "held-out loss", may_be_log=False)
    axes.set(title=title)
    set_log_x(axes)
    return lines


def _probe_by_block(axes: Axes, arms: Mapping[str, ArmAnalysis], probe: str, title: str) -> None:
    """Draws the fresh seeds' mean at the end of training, for the arms that have the probe."""
    for arm, style in zip(arms.values(), styles(), strict=False):
        assert arm.final
        seeds = [list(by_block(result.last_probes, probe).values()) for result in arm.final.results]
        if all(seeds):
            axes.plot(range(1, len(seeds[0]) + 1), np.mean(seeds, axis=0), **style)
    label_axes(axes, "block", title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _probe_by_lr(axes: Axes, arms: Mapping[str, ArmAnalysis], probe: str, title: str) -> None:
    """Draws the largest value of any block at the end of the tuning seed's runs, for the arms that have the probe."""
    for arm, style in zip(arms.values(), styles(), strict=False):
        blocks = {point.lr: by_block(point.results[0].last_probes, probe) for point in arm.curve.points}
        if largest := {lr: max(values.values()) for lr, values in blocks.items() if values}:
            axes.plot(list(largest), list(largest.values()), marker=".", **style)
    label_axes(axes, "learning rate", title)
    set_log_x(axes)


def _loss_by_time(axes: Axes, arms: Mapping[str, ArmAnalysis], times: Mapping[str, float]) -> None:
    for (name, arm), style in zip(arms.items(), styles(), strict=False):
        assert arm.final and arm.final.loss
        axes.errorbar(times[name], arm.final.loss.mean, arm.final.loss.margin, marker="o", color=style["color"])
    label_axes(axes, "training time / pre-norm's", "held-out loss", may_be_log=False)


def _differences_by_rung(axes: Axes, findings: Sequence[Design], rung: Study, labels: tuple[str, str]) -> None:
    """Draws each finding's mean difference and its interval, over a dot for each seed."""
    for index, (finding, style) in enumerate(zip(findings, islice(styles(), 1, None), strict=False)):
        for place, by_seed in enumerate((differences(finding), on_rung(finding, rung))):
            x, difference = place + 0.2 * (index - (len(findings) - 1) / 2), estimate(list(by_seed.values()))
            assert difference
            axes.plot([x + 0.04] * len(by_seed), list(by_seed.values()), ".", color=style["color"], alpha=0.4)
            axes.errorbar(x, difference.mean, difference.margin, marker="o", color=style["color"])
    axes.axhline(0, color=COLOURS[0], linewidth=1.4)
    label_axes(axes, "", "loss less the baseline's", may_be_log=False)
    axes.set_xticks(range(len(labels)), labels)


def _mark_floor(axes: Axes) -> None:
    loss = float(linear_floor()["val/loss"])
    axes.axhline(loss, color="grey", linewidth=0.8)
    axes.annotate("linear classifier", (0.01, loss - 0.01), xycoords=("axes fraction", "data"), va="top", color="grey")


def _start_figure(
    arms: Mapping[str, ArmAnalysis], panels: int, height: float, width: float, title: str = "", floor: bool = True
) -> tuple[Figure, list]:
    """Draws the legend, and the loss by learning rate in the first panel. Returns the figure and its other panels."""
    figure, (first, *others) = create_panels(panels, height=height, width=width)
    add_legend(figure, list(arms), _loss_by_lr(first, arms, title))
    if floor:
        _mark_floor(first)
    return figure, others


def warmup() -> Figure:
    arms = arms_of(read_study(WARMUP))
    figure, (left, right) = create_panels(2, height=3.4, width=4.8)
    lines = _loss_by_lr(left, {name: arms[name] for name in PLACEMENTS}, "30 steps of warmup")
    _loss_by_lr(right, {name: arms[without_warmup(name)] for name in PLACEMENTS}, "No warmup")
    right.sharex(left)
    right.sharey(left)
    for axes in (left, right):
        _mark_floor(axes)
    left.autoscale()
    add_legend(figure, list(PLACEMENTS), lines)
    return figure


def _attention_figure(study: Study) -> Figure:
    arms = arms_of(read_study(study))
    figure, (right,) = _start_figure(arms, 2, height=3.2, width=4.8)
    _probe_by_lr(right, arms, "attn_max_logit", "largest attention logit")
    return figure


def postnorm() -> Figure:
    return _attention_figure(POSTNORM)


def _gate_figure(study: Study) -> Figure:
    arms = arms_of(read_study(study))
    figure, (middle, right) = _start_figure(arms, 3, height=3.2, width=3.6)
    _probe_by_block(middle, arms, "branch_ratio_attn", "attention's output / stream")
    _probe_by_block(right, arms, "branch_ratio_mlp", "MLP's output / stream")
    return figure


def gates() -> Figure:
    return _gate_figure(GATES)


def deep() -> Figure:
    return _gate_figure(DEEP)


def norms() -> Figure:
    arms = arms_of(read_study(NORMS))
    figure, (right,) = _start_figure(arms, 2, height=3.2, width=4.8)
    _probe_by_block(right, arms, "stream_rms", "stream's RMS")
    return figure


def scalenorm() -> Figure:
    designs = [Design(name, NORMS, NORMS.baseline) for name in list(SCALENORM.arms)[1:]]
    return _rung_figure(SCALENORM, "Width 64", "Width 256", designs)


def attention() -> Figure:
    return _attention_figure(ATTENTION)


def streams() -> Figure:
    arms, times = arms_of(read_study(STREAMS)), step_times()
    times |= {STREAMS.baseline: times[NORMED_BASELINE], LONGER: 2 * times[NORMED_BASELINE]}
    figure, (middle, right) = _start_figure(arms, 3, height=3.4, width=3.6)
    _loss_by_time(middle, arms, times)
    _probe_by_lr(right, arms, "mixing_gain", "largest gain of the mixing")
    return figure


def convnext() -> Figure:
    arms = arms_of(read_study(CONVNEXT))
    figure, (right,) = _start_figure(arms, 2, height=3.2, width=4.8)
    _probe_by_lr(right, arms, "stream_rms", "largest RMS of the stream")
    return figure


def dit() -> Figure:
    arms = arms_of(read_study(DIT))
    figure, (right,) = _start_figure(arms, 2, height=3.2, width=4.8, floor=False)
    _probe_by_block(right, arms, "branch_ratio_mlp", "MLP's output / stream")
    return figure


def controls() -> Figure:
    figure, _ = _start_figure(arms_of(read_study(CONTROLS)), 1, height=3.2, width=7.5, floor=False)
    return figure


def _rung_figure(rung: Study, before: str, after: str, findings: Sequence[Design] = FINDINGS) -> Figure:
    figure, (right,) = _start_figure(arms_of(read_study(rung)), 2, height=3.2, width=4.8, title=after, floor=False)
    _differences_by_rung(right, findings, rung, (before, after))
    return figure


def wide() -> Figure:
    return _rung_figure(WIDE, "Width 64", "Width 256")


def long() -> Figure:
    return _rung_figure(LONG, "600 steps", LONG.scale)


def tiny() -> Figure:
    return _rung_figure(TINY, Study.data, TINY.data)


_QUESTIONS = (warmup, postnorm, gates, deep, norms, scalenorm, attention, streams, convnext, dit, controls)
FIGURES = {draw.__name__: draw for draw in (*_QUESTIONS, wide, long, tiny)}
