"""A study's answer as tables, for people."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.ticker import EngFormatter

from ..runs.labels import label, short_key
from .analysis import Analysis
from .arms import ArmAnalysis
from .curves import Curve
from .frames import Row
from .setting import Setting
from .verdicts import Estimate


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]

    @property
    def header(self) -> list[str]:
        """Without the columns that are empty throughout."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        header = self.header
        return [[row.get(name) or "-" for name in header] for row in self.rows]

    def markdown(self, escape: Callable[[str], str] = str) -> str:
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in [self.header, *self.cells])
        return "\n".join([header, "|---" * len(self.header) + "|", *rows])


def format_number(value: float | None, spec: str = "g") -> str:
    return "" if value is None else format(value, spec)


def format_interval(value: Estimate | None, like: Estimate | None = None) -> str:
    """Gives a loss four digits. A difference gets a sign, and the decimals of the loss that it is `like`."""
    if value is None:
        return ""
    spec = f".{max(0, 3 - math.floor(math.log10(abs((like or value).mean) or 1)))}f"
    return format(value.mean, "+" * bool(like) + spec) + ("" if value.margin is None else f" ± {value.margin:{spec}}")


def format_percent(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value.mean:{sign}.1%}" + ("" if value.margin is None else f" ± {100 * value.margin:.1f}")


def format_speedup(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def format_stable_lr(curve: Curve) -> str:
    if curve.largest_stable_lr is None:
        return "" if curve.is_stable_throughout else "none"
    return f"{'≥ ' if curve.is_stable_throughout else ''}{curve.largest_stable_lr:g}"


def format_range(low: float, high: float, tried: Sequence[float]) -> str:
    """Marks an end where the grid cuts it off."""
    ends = f"{'≤ ' * (low == min(tried))}{low:.3g}", f"{'≥ ' * (high == max(tried))}{high:.3g}"
    return " to ".join(dict.fromkeys(ends))


def format_usable_range(curve: Curve) -> str:
    if not curve.usable:
        return "none" if curve.best and curve.best.gain == 0 else ""
    return format_range(curve.usable[0].lr, curve.usable[-1].lr, [point.lr for point in curve.points if point.loss])


def cost_cells(arm: ArmAnalysis) -> dict[str, str]:
    def count(name: str, unit: str = "") -> str:
        value = arm.cost(name)
        return "" if value is None else EngFormatter(unit, sep=" " * bool(unit))(float(f"{value:.3g}"))

    costs = {"Parameters": count("parameters"), "FLOPs": count("flops_per_image")}
    return costs | {
        "Images/s": format_number(arm.cost("images_per_second"), ",.0f"),
        "Memory": count("peak_memory", "B"),
    }


def stability_cells(arm: ArmAnalysis) -> dict[str, str]:
    return {
        "LR sensitivity": format_number(arm.curve.lr_sensitivity, "#.3g"),
        "largest stable lr": format_stable_lr(arm.whole),
        "shortest warmup": format_number(arm.shortest_warmup, "d"),
        "failed": f"{sum(result.has_failed for result in arm.ended)}/{len(arm.ended)}",
    }


def arm_table(setting: Setting) -> Table:
    """Returns the headline. A comparison's leaves out what its grids, which differ between arms, cannot tell."""
    keys, rows = {key for arm in setting.arms for key in arm.settings}, []
    title = short_key(keys.pop()) if len(keys) == 1 and not (setting.comparison and setting.comparison.arms) else "arm"
    for arm in setting.arms:
        row = {
            title: arm.name,
            "loss": format_interval(arm.mean()) or ("failed" if arm.failed else "missing"),
            "Δ from baseline": format_interval(setting.difference(arm), like=arm.mean()),
            "verdict": "baseline" if arm is setting.baseline and setting.arms[1:] else str(setting.verdict(arm) or ""),
            "trend": setting.trend(arm) or "",
            "speed-up": format_speedup(setting.speedups(arm)[0]),
            "accuracy": format_percent(arm.mean("val/top1")),
            "at lr": format_number(arm.best.lr if arm.best else None),
            **{f"at {short_key(key)}": arm.tuned.get(key, "") for key in getattr(setting.comparison, "tuned", ())},
            "at warmup": str(arm.best.warmup_steps) if arm.best and len(arm.curves) > 1 else "",
            "usable lr": format_usable_range(arm.curve),
        }
        row |= {} if setting.comparison else stability_cells(arm)
        missing = sum(result.loss is None for result in arm.results)
        rows.append(row | {"missing": str(missing or ""), "caveat": setting.caveat(arm) or ""})
    what = "Each arm, tuned and then scored on fresh seeds" if setting.comparison else "Each arm at its best"
    return Table(setting.title or what, rows)


def _placed(setting: Setting, arm: ArmAnalysis) -> dict[str, str]:
    return {"arm": arm.name, "setting": setting.title}


def shown_tables(analysis: Analysis) -> list[Table]:
    costs = [
        _placed(setting, arm)
        | {"Δ accuracy": format_percent(setting.difference(arm, "val/top1"), "+")}
        | {"test accuracy": format_percent(arm.mean("test/top1"))}
        | {"Δ on test": format_percent(setting.difference(arm, "test/top1"), "+")}
        | {"test loss": format_interval(arm.mean("test/loss"))}
        | {name: format_interval(value) for name, value in setting.distances(arm).items()}
        | {name if name == "FLOPs" else name.lower(): text for name, text in cost_cells(arm).items()}
        | {"speed-up in time": format_speedup(setting.speedups(arm)[1])}
        for setting, arm in analysis.pairs
    ]
    differing = []
    for setting in analysis.settings:
        every = dict.fromkeys(key for arm in setting.designs for key in arm.resolved)
        keys = [key for key in every if len({arm.resolved.get(key) for arm in setting.designs}) > 1]
        differing += [
            _placed(setting, arm) | {"options": label({key: arm.resolved.get(key, "default") for key in keys})}
            for arm in setting.designs * bool(keys)
        ]
    tables = [Table("Accuracy and cost", costs), Table("All options in which the arms differ", differing)]
    return [table for table in tables if set(table.header) - {"arm", "setting"}]


def _readable(rows: list[Row], columns: Sequence[str]) -> list[dict[str, str]]:
    """Returns these columns of a CSV file's rows, after those that name the arm, with each interval by its mean."""

    def interval(row: Row, column: str) -> Estimate | None:
        return None if row[column] is None else Estimate(row[column], row[f"{column}_ci95"], 0)

    def text(row: Row, column: str) -> str:
        if column == "top1":
            return format_percent(interval(row, column))
        if column in ("loss", "difference"):
            return format_interval(interval(row, column), like=interval(row, "loss") if column != "loss" else None)
        return format_number(row[column], ".4g" if isinstance(row[column], float) else "")

    names = list(itertools.takewhile(lambda name: name not in (*columns, "name"), rows[0])) if rows else []
    return [{name.replace("_", " "): text(row, name) for name in (*names, *columns)} for row in rows]


def detail_tables(analysis: Analysis, rows: dict[str, list[Row]]) -> list[Table]:
    judged = ("loss", "top1", "difference", "verdict")
    lengths = _readable(rows["scale"], ("steps", *judged)) * any(len(arm.lengths) > 1 for arm in analysis.arms)
    points = _readable(rows["cells"], ("warmup_steps", "lr", *judged, "seeds", "failed", "missing", "spike_score"))
    warmups = [
        _placed(setting, arm)
        | {"warmup": str(warmup), "best loss": format_interval(curve.best.loss) if curve.best else "missing"}
        | {"at lr": format_number(curve.best.lr if curve.best else None)}
        | {"LR sensitivity": format_number(curve.lr_sensitivity, "#.3g"), "largest stable lr": format_stable_lr(curve)}
        for setting, arm in analysis.pairs
        for warmup, curve in arm.curves.items()
        if len(arm.curves) > 1
    ]
    troubled = [
        {"folder": result.name, "status": result.status, "why": result.problem or ""}
        for result in analysis.results
        if result.status not in ("completed", "not started")
    ]
    refused = [{"trial": label(result.record.parameters), "why": result.problem or ""} for result in analysis.refused]
    tables = [
        Table("Each length of run, at the learning rate of the longest", lengths),
        Table("Each warmup at its best learning rate", warmups),
        Table("Each learning rate", points),
        Table("Failed and unfinished trials", troubled),
        Table("Refused by the zoo", refused),
    ]
    return [table for table in tables if table.rows]
