"""A ladder as rows, tables and a figure."""

import itertools
import math
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..terminal import duration
from .curves import Curve
from .drawing import add_legend, create_panels, label_axes, styles
from .frames import Row
from .ladder import Entry, Ladder
from .sweep_figures import MAX_ARMS
from .sweep_tables import Table, format_interval, format_number, format_stable_lr
from .verdicts import verdict

_HOLDS_WITHIN = 2.001  # a factor of 2, in learning rates that were rounded when typed


def ladder_rows(ladder: Ladder) -> list[Row]:
    rows = []
    for entry in ladder.entries:
        baseline, difference, curve = ladder.baseline_of(entry), ladder.difference(entry), entry.arm.whole
        rows.append(
            {"rung": entry.rung, "design": entry.design, "arm": entry.arm.id}
            | {"parameters": entry.parameters, "flops": entry.flops, "seconds": entry.seconds}
            | {"best_loss": entry.best.mean, "best_lr": entry.best.lr, "best_lr_at_edge": entry.arm.edge}
            | {"largest_stable_lr": curve.largest_stable_lr, "fails_above_it": not curve.is_stable_throughout}
            | {"attn_max_logit": entry.max_logit, "baseline": baseline and baseline.design}
            | {"difference": difference and difference.mean, "difference_ci95": difference and difference.margin}
            | {"verdict": verdict(difference), "caveat": ladder.caveat(entry), "trend": ladder.trend(entry.design)}
        )
    return rows


def _count(value: float | None) -> str:
    return "" if value is None else EngFormatter(sep="")(float(f"{value:.2g}"))


def _time(entry: Entry) -> str:
    return "" if entry.seconds is None else duration(entry.seconds)


def _lr_trend(ends: Sequence[Curve], lrs: Sequence[float | None], is_cut_off: bool) -> str:
    """Names how a learning rate moves from the lowest rung to the highest, no more finely than their grids tell."""
    lowest, highest = lrs
    if any(len({point.lr for point in curve.points}) < 2 for curve in ends):
        return "not tuned"
    if not (lowest and highest):
        return "beyond the grid"
    factor = max(lowest / highest, highest / lowest)
    if factor > _HOLDS_WITHIN:
        return f"{'falls' if highest < lowest else 'rises'} {factor:.3g}×" + ", at the grid's edge" * is_cut_off
    if is_cut_off:
        return "beyond the grid"
    step = max(_grid_step(curve, lr) for curve, lr in zip(ends, (lowest, highest), strict=True))
    return "holds within 2×" if step <= _HOLDS_WITHIN else f"holds, on a grid of {step:.3g}×"


def _grid_step(curve: Curve, lr: float) -> float:
    pairs = itertools.pairwise(sorted({point.lr for point in curve.points if point.lr}))
    return max((high / low for low, high in pairs if lr in (low, high)), default=math.inf)


def _conclusion(ladder: Ladder, entries: list[Entry]) -> dict[str, str]:
    ends = lowest, highest = entries[0], entries[-1]
    curves = [end.arm.whole for end in ends]
    return {
        "design": lowest.design,
        "from": lowest.rung,
        "to": highest.rung,
        "Δ from baseline": "baseline" if ladder.baseline_of(lowest) is lowest else ladder.trend(lowest.design) or "",
        "best lr": _lr_trend(curves, [end.best.lr for end in ends], any(end.arm.edge for end in ends)),
        "largest stable lr": _lr_trend(
            curves, [curve.largest_stable_lr for curve in curves], any(curve.is_stable_throughout for curve in curves)
        ),
    }


def ladder_notes(ladder: Ladder) -> list[str]:
    if not (ladder.rungs and ladder.has_baselines_on_other_rungs):
        return []
    return ["The first table's Δ is from a baseline on another rung. “Across scale” compares the designs on each rung."]


def ladder_tables(ladder: Ladder) -> list[Table]:
    if not ladder.rungs:
        return []
    rungs = [
        {
            "rung": entry.rung,
            "design": entry.design,
            "parameters": _count(entry.parameters),
            "FLOPs a run": _count(entry.flops),
            "time": _time(entry),
            "best loss": format_interval(entry.best.loss),
            "Δ from baseline": format_interval(ladder.difference(entry), "+#.3g"),
            "verdict": verdict(ladder.difference(entry)) or "",
            "caveat": ladder.caveat(entry) or "",
            "best lr": format_number(entry.best.lr) + (f" (the {entry.arm.edge})" if entry.arm.edge else ""),
            "largest stable lr": format_stable_lr(entry.arm.whole),
            "largest logit": format_number(entry.max_logit, ".3g"),
        }
        for entry in ladder.entries
    ]
    conclusions = [_conclusion(ladder, entries) for entries in ladder.designs.values() if len(entries) > 1]
    return [Table("Across scale", rungs), Table("On the way up", conclusions)]


def ladder_figure(ladder: Ladder) -> Figure | None:
    """Draws the designs against the rungs. A triangle points to a value that lies beyond the grid."""
    if not ladder.rungs:
        return None

    def difference(entry: Entry) -> float | None:
        estimate = ladder.difference(entry)
        return estimate.mean if estimate else 0.0 if ladder.baseline_of(entry) is entry else None

    panels: dict[str, tuple[Callable[[Entry], float | None], Callable[[Entry], str | None]]] = {
        "best learning rate": (lambda e: e.best.lr, lambda e: {"lowest": "v", "highest": "^"}.get(e.arm.edge or "")),
        "largest stable learning rate": (
            lambda e: e.arm.whole.largest_stable_lr,
            lambda e: "^" if e.arm.whole.is_stable_throughout else None,
        ),
        "loss − the baseline's": (difference, lambda _: None),
        "largest attention logit": (lambda e: e.max_logit, lambda _: None),
    }
    is_tuned = any(len(entry.arm.curve.points) > 1 for entry in ladder.entries)
    panels = {
        title: each
        for title, each in panels.items()
        if any(map(each[0], ladder.entries)) and (is_tuned or "learning rate" not in title)
    }
    if not panels:
        return None
    designs = dict(list(ladder.designs.items())[:MAX_ARMS])
    firsts = [next(entry for entry in ladder.entries if entry.rung == rung) for rung in ladder.rungs]
    ticks = ["\n".join([*e.rung.split(), _count(e.parameters), _count(e.flops), _time(e)]) for e in firsts]
    figure, all_axes = create_panels(len(panels), height=3.4, width=max(4.6, 1.1 * len(ticks)))
    for (title, (read, marker)), axes in zip(panels.items(), all_axes, strict=True):
        lines = []
        for entries, style in zip(designs.values(), styles(), strict=False):
            places = [ladder.rungs.index(entry.rung) for entry in entries]
            values = [math.nan if (value := read(entry)) is None else value for entry in entries]
            lines += axes.plot(places, values, **style)
            for entry, place, value in zip(entries, places, values, strict=True):
                estimate = ladder.difference(entry) if read is difference else None
                margin = estimate.margin if estimate else None
                axes.errorbar(place, value, margin, marker=marker(entry) or "o", color=style["color"], capsize=3)
        label_axes(axes, "rung, parameters, FLOPs and time of a run", title, may_be_log=read is not difference)
        if "learning rate" in title:
            axes.set_yscale("log")
            axes.set_title("a triangle: beyond the grid" * any(map(marker, ladder.entries)), fontsize=8, loc="right")
        axes.set_xticks(range(len(ticks)), ticks, fontsize=8, parse_math=False)
    add_legend(figure, list(designs), lines)
    return figure
