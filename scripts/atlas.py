"""The tables and figures of docs/atlas.md and the README, from the CSV files that `normzoo compare` wrote."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measured import MEASURED, markdown, read

from normzoo.models.description import text_table
from normzoo.reports import drawing
from normzoo.reports.curves import USABLE
from normzoo.reports.sweep_figures import interval_figure
from normzoo.reports.sweep_tables import Table, format_interval, format_percent, format_range, format_speedup
from normzoo.reports.verdicts import Estimate

FAMILIES = {"ablation_vit.yaml": "ViT", "ablation_dit.yaml": "DiT"}
WIDTH = 192  # of ViT-T


def collect(runs: Path) -> None:
    """Copies each study's arms and trials, and what a figure needs besides."""
    for study in (report.parent for report in runs.glob("*/report.html")):
        for table in ("arms", "trials", *["scale"] * (study.name == "readme")):
            shutil.copy(study / f"report-{table}.csv", MEASURED / f"{study.name}-{table}.csv")
        if study.name == "warmup":
            blocks = pd.read_csv(study / "report-blocks.csv").drop_duplicates(["name", "seed", "block"])
            blocks[["name", "seed", "block", "grad_norm_init"]].to_csv(MEASURED / "warmup-blocks.csv", index=False)


def _estimate(row: Any, column: str) -> Estimate | None:
    return None if pd.isna(row[column]) else Estimate(row[column], row[f"{column}_ci95"], 0)


def _difference(row: Any) -> str:
    return format_interval(_estimate(row, "difference"), like=_estimate(row, "best_loss"))


def _rows(table: pd.DataFrame) -> Iterator[dict[str, Any]]:
    return iter(table.astype(object).where(table.notna(), None).to_dict("records"))


def _intervals(table: pd.DataFrame, x: str, y: str) -> drawing.Intervals:
    lines: drawing.Intervals = {}
    for row in _rows(table):
        if value := _estimate(row, y):
            lines.setdefault(row["name"], {})[row[x]] = value
    return lines


def _usable(row: dict[str, Any], trials: pd.DataFrame) -> str:
    return format_range(row["usable_lr_min"], row["usable_lr_max"], trials.lr[trials.name == row["name"]].tolist())


def readme() -> str:
    """The first table that its command prints."""
    rows = [
        {"norm": row["name"], "loss": format_interval(_estimate(row, "best_loss")), "Δ from baseline": _difference(row)}
        | {"verdict": row["verdict"] or "baseline", "trend": row["trend"], "speed-up": format_speedup(row["speedup"])}
        | {"accuracy": format_percent(_estimate(row, "top1")), "at lr": f"{row['best_lr']:g}"}
        | {"usable lr": _usable(row, read("readme-trials"))}
        for row in _rows(read("readme-arms"))
    ]
    table = Table("", rows)
    return f"```text\n{text_table(table.header, table.cells)}\n```"


def designs() -> str:
    return markdown(
        {"Model": FAMILIES[row["config"]], "Design": row["name"]}
        | {"Δ loss": _difference(row) or f"({row['best_loss']:.4g})", "Verdict": row["verdict"], "Trend": row["trend"]}
        | {"Speed-up": format_speedup(row["speedup"])}
        | {"Test accuracy": row["test_top1"] and f"{row['test_top1']:.1%}"}
        | {"Images/s": f"{row['images_per_second']:,.0f}", "MB": f"{row['peak_memory'] / 1e6:.0f}"}
        for row in _rows(read("designs-arms"))
    )


def _has_held(short: dict[str, Any], long: dict[str, Any]) -> bool:
    is_closer = abs(long["difference"]) < abs(short["difference"]) and long["verdict"] not in ("better", "worse")
    return long["verdict"] == short["verdict"] or (short["trend"] == "closes" and is_closer)


def longer() -> str:
    """Takes every design that got a verdict at the default length."""
    later, rows = {(row["config"], row["name"]): row for row in _rows(read("longer-arms"))}, []
    for short in _rows(read("designs-arms").query("verdict in ('better', 'worse') and not control")):
        long = later[short["config"], short["name"]]
        row = {"Model": FAMILIES[short["config"]], "Design": short["name"]}
        row |= {"At 600 steps": _difference(short), "Predicted": f"{short['verdict']}, {short['trend']}"}
        row |= {"At 2,400": _difference(long), "Verdict": long["verdict"]}
        rows.append(row | {"Held": "yes" if _has_held(short, long) else "**no**"})
    return markdown(rows)


def _draw_tuning(axes: Axes, study: str, key: str, value: int, style_of: dict[str, Any]) -> dict[str, Any]:
    """Draws the tuning seed's loss against the learning rate, with a dot on each usable one."""
    arms, trials = (read(f"{study}-{table}") for table in ("arms", "trials"))
    lines = {}
    for arm in _rows(arms[(arms[key] == value) & ~arms.control]):
        own = trials[(trials[key] == value) & (trials.name == arm["name"]) & (trials.phase == "tuning")]
        loss, style = own.set_index("lr").loss.sort_index(), style_of[arm["name"]]
        (lines[arm["name"]],) = axes.plot(loss, **style)
        axes.plot(loss.loc[arm["usable_lr_min"] : arm["usable_lr_max"]], "o", markersize=4, color=style["color"])
    drawing.label_axes(axes, f"learning rate (dots keep {USABLE:.0%} of the gain)", "validation loss", may_be_log=False)
    axes.set_xscale("log")
    return lines


def _panels(study: str, count: int) -> tuple[pd.DataFrame, dict[str, Any], Figure, list[Axes]]:
    arms = read(f"{study}-arms").query("not control")
    return arms, drawing.styles_for(arms.name), *drawing.create_panels(count, 3, 3.8)


def warmup() -> Figure:
    _, style_of, figure, (without, with_it, by_block) = _panels("warmup", 3)
    for axes, steps in ((without, 0), (with_it, 100)):
        lines = _draw_tuning(axes, "warmup", "optim.warmup_steps", steps, style_of)
        axes.set_title(f"{steps} steps of warmup" if steps else "No warmup", fontsize=10)
    with_it.sharex(without)
    with_it.sharey(without)
    without.autoscale()
    gradients = read("warmup-blocks").groupby(["name", "block"]).grad_norm_init.median()
    for name, style in style_of.items():
        by_block.plot(gradients[name].index + 1, gradients[name], marker="o", markersize=3, **style)
    drawing.label_axes(by_block, "block", "gradient norm", may_be_log=False)
    by_block.set_ylim(bottom=0)
    by_block.set_title("At initialisation", fontsize=10)
    drawing.add_legend(figure, list(lines), list(lines.values()))
    return figure


def depth() -> Figure:
    arms, style_of, figure, (by_depth, by_lr) = _panels("depth", 2)
    drawing.draw_intervals(by_depth, _intervals(arms, "model.depth", "best_loss"), style_of)
    drawing.label_axes(by_depth, "blocks", "validation loss", may_be_log=False)
    lines = _draw_tuning(by_lr, "depth", "model.depth", deepest := arms["model.depth"].max(), style_of)
    by_depth.set_title("Each at its best learning rate", fontsize=10)
    by_lr.set_title(f"{deepest} blocks", fontsize=10)
    drawing.add_legend(figure, list(lines), list(lines.values()))
    return figure


def width() -> Figure:
    arms, style_of, figure, (losses, differences) = _panels("width", 2)
    arms = arms.assign(width=WIDTH / arms.proxy)
    lines = drawing.draw_intervals(losses, _intervals(arms, "width", "best_loss"), style_of)
    differences.axhline(0, color="0.4", linewidth=0.8)
    drawing.draw_intervals(differences, _intervals(arms, "width", "difference"), style_of)
    drawing.label_axes(losses, "width", "validation loss", may_be_log=False)
    drawing.label_axes(differences, "width", "loss − LayerNorm's", may_be_log=False)
    drawing.add_legend(figure, list(lines), list(lines.values()))
    return figure


def scale() -> Figure:
    """The README's, which is its command's report-scale.pdf."""
    lines = _intervals(read("readme-scale").query("name != 'one block'"), "steps", "difference")
    figure = interval_figure(
        {"": lines}, drawing.styles_for(read("readme-arms").name), "steps", "loss − the baseline's", has_zero=True
    )
    assert figure is not None
    return figure


BLOCKS: dict[str, Callable[[], str]] = {each.__name__: each for each in (readme, designs, longer)}
FIGURES: dict[str, Callable[[], Figure]] = {each.__name__: each for each in (scale, warmup, depth, width)}
