"""A sweep's answer as tables and notes, for people."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..data.sources.listing import split_word
from ..runs.fingerprints import are_same_images
from ..runs.trials import label, short_key
from .analysis import Analysis, ArmAnalysis
from .curves import Curve, Point, mean_spike_score
from .verdicts import Estimate, verdict

_NAMED_IN_A_NOTE = 8


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]

    @property
    def header(self) -> list[str]:
        """Without the columns that are empty throughout."""
        return [name for name in self.rows[0] if any(row[name] for row in self.rows)] if self.rows else []

    @property
    def cells(self) -> list[list[str]]:
        header = self.header
        return [[row[name] or "-" for name in header] for row in self.rows]

    def markdown(self, escape: Callable[[str], str] = str) -> str:
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in [self.header, *self.cells])
        return "\n".join([header, "|---" * len(self.header) + "|", *rows])


def format_number(value: float | None, spec: str = "g") -> str:
    return "" if value is None else format(value, spec)


def format_interval(value: Estimate | None, spec: str = "#.4g") -> str:
    if value is None:
        return ""
    return format(value.mean, spec) + ("" if value.margin is None else f" ± {value.margin:#.2g}")


def format_percent(value: Estimate | None) -> str:
    return (
        "" if value is None else f"{value.mean:.1%}" + ("" if value.margin is None else f" ± {100 * value.margin:.1f}")
    )


def format_stable_lr(curve: Curve) -> str:
    if curve.largest_stable_lr is None:
        return "" if curve.is_stable_throughout else "none"
    return f"{'≥ ' if curve.is_stable_throughout else ''}{curve.largest_stable_lr:g}"


def format_usable_range(curve: Curve) -> str:
    """Returns its ends, marked where the grid cuts it off."""
    if not curve.usable:
        return "none" if curve.best and curve.best.gain == 0 else ""
    low, high, scored = curve.usable[0], curve.usable[-1], [point for point in curve.points if point.loss]
    return f"{'≤ ' * (low is scored[0])}{low.lr:.3g} to {'≥ ' * (high is scored[-1])}{high.lr:.3g}"


def _arm_title(analysis: Analysis) -> str:
    are_named = analysis.comparison is not None and analysis.comparison.arms
    return short_key(analysis.keys[0]) if len(analysis.keys) == 1 and not are_named else "arm"


def _comparison(analysis: Analysis, arm: ArmAnalysis, point: Point | None = None) -> dict[str, str]:
    difference, baseline = analysis.difference(arm, point), analysis.baseline_of(arm)
    word = verdict(difference) if point else analysis.verdict(arm)
    return {
        "Δ from baseline": format_interval(difference, "+#.3g"),
        "verdict": "baseline" if baseline is arm and len(analysis.arms) > 1 else str(word or ""),
        "caveat": analysis.caveat(arm, baseline) or "" if word and not point else "",
    }


def arm_table(analysis: Analysis) -> Table:
    """Returns the headline. A comparison's leaves out what its ladders, which differ between arms, cannot tell."""
    comparison, rows = analysis.comparison, []
    for arm in analysis.arms:
        row = {
            _arm_title(analysis): arm.name,
            "usable lr": format_usable_range(arm.curve),
            "loss" if comparison else "best loss": format_interval(arm.final.loss) if arm.final else "missing",
            **_comparison(analysis, arm),
            "accuracy": format_percent(arm.final.top1 if arm.final else None),
            "at lr": format_number(arm.best.lr if arm.best else None),
        }
        if comparison is not None:
            row |= {f"at {short_key(comparison.tuned or '')}": arm.tuned_value or "", "trials": str(arm.scored)}
        else:
            row |= {
                "at warmup": str(arm.best.warmup_steps) if arm.best and len(arm.curves) > 1 else "",
                "LR sensitivity": format_number(arm.curve.lr_sensitivity, "#.3g"),
                "largest stable lr": format_stable_lr(arm.whole),
                "shortest warmup": format_number(arm.shortest_warmup, "d"),
                "failed": f"{arm.failed}/{arm.scored}",
                "spikes, %": format_number(mean_spike_score(arm.results), ".2f"),
            }
        rows.append(row | {"missing": str(len(arm.results) - arm.scored or "")})
    return Table("Each arm, tuned and then scored on fresh seeds" if comparison else "Each arm at its best", rows)


def difference_table(analysis: Analysis) -> Table:
    """Returns each setting in which the arms differ, whatever their names say."""
    resolved = [arm.resolved for arm in analysis.arms]
    every = dict.fromkeys(key for own in resolved for key in own)
    keys = [key for key in every if len({own.get(key) for own in resolved}) > 1]
    rows = [
        {"arm": arm.name, "settings": label({key: own.get(key, "default") for key in keys})}
        for arm, own in zip(analysis.arms, resolved, strict=True)
    ]
    return Table("All settings in which the arms differ", rows if keys else [])


def method(analysis: Analysis) -> str:
    """Returns how the headline's figures were made."""
    shared = (
        "Losses are final validation losses, as means over the seeds ± a 95% interval. A diverged run scores its loss "
        "at initialisation, and no failed run scores better than the prior. Usable learning rates keep 80% of the "
        "arm's best gain over the prior."
    )
    if analysis.comparison is None:
        return (
            f"{shared} Δ is paired by seed. Each arm's best setting was chosen on these same runs, which flatters it."
        )
    margins = dict.fromkeys(f"± {margin:.2g}" for arm in analysis.arms if (margin := analysis.margin(arm)) is not None)
    return (
        f"{shared} Each arm was tuned on one seed, and is scored on others, on images held out from training. Δ is "
        "paired by seed, and its interval is widened for the number of comparisons. Better or worse means that it "
        "clears 0 by the differences' standard deviation, which allows for luck in the tuning."
        + f" Equivalent means that the interval lies within {' or '.join(margins)}."
        * bool(margins)
    )


def detail_tables(analysis: Analysis) -> list[Table]:
    title = _arm_title(analysis)
    warmups = [
        {
            title: arm.name,
            "warmup": str(warmup),
            "best loss": format_interval(curve.best.loss) if curve.best else "missing",
            "at lr": format_number(curve.best.lr if curve.best else None),
            "LR sensitivity": format_number(curve.lr_sensitivity, "#.3g"),
            "largest stable lr": format_stable_lr(curve),
        }
        for arm in analysis.arms
        for warmup, curve in arm.curves.items()
        if len(arm.curves) > 1
    ]
    points = [
        {
            title: arm.name,
            "warmup": str(point.warmup_steps),
            "lr": format_number(point.lr),
            "loss": format_interval(point.loss) or "missing",
            "accuracy": format_percent(point.top1),
            "failed": f"{point.failed}/{len(point.losses)}",
            "missing": str(point.missing or ""),
            "spikes, %": format_number(mean_spike_score(point.results), ".2f"),
            **_comparison(analysis, arm, point),
        }
        for arm, point in analysis.points
    ]
    troubled = [
        {"folder": result.name, "status": result.status, "why": result.problem or ""}
        for result in analysis.results
        if result.status not in ("completed", "not started")
    ]
    refused = [{"trial": label(result.record.parameters), "why": result.problem or ""} for result in analysis.refused]
    tables = [
        Table("Each warmup at its best learning rate", warmups),
        Table("Each learning rate", points),
        Table("Failed and unfinished trials", troubled),
        Table("Refused by the zoo", refused),
    ]
    return [table for table in tables if table.rows]


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMED_IN_A_NOTE
    return "; ".join(names[:_NAMED_IN_A_NOTE]) + (f"; and {more} more" if more > 0 else "")


def _size_notes(arms: Sequence[ArmAnalysis]) -> list[str]:
    names: dict[str, list[str]] = {}
    for arm in arms:
        summary = max((result.summary for result in arm.results), key=lambda summary: summary.has_ended)
        for note in (summary.proxy and f"the model is {replace(summary.proxy, flops_share=None)}", summary.bottleneck):
            if note:
                names.setdefault(note, []).append(arm.name)
    return [f"In {'each arm' if len(of) == len(arms) else _listed(of)}, {note}." for note, of in names.items()]


def notes(analysis: Analysis) -> list[str]:
    """Returns what a reader must know before quoting the table."""
    arms, results = analysis.arms, analysis.results
    missing = [result.status for result in results if result.loss is None]
    counts = ", ".join(f"{missing.count(status)} {status}" for status in dict.fromkeys(missing))
    baselines = {arm: analysis.baseline_of(arm) for arm in arms}
    about_arms = {
        "One seed only, so there is no interval and nothing can be told from noise": [
            arm.name for arm in arms if arm.final and len(arm.final.losses) == 1
        ],
        "The best learning rate lies at the edge of the grid, so a better one may lie beyond": [
            f"{arm.name} (the {arm.edge})" for arm in arms if arm.edge
        ],
        "One learning rate only, so it is not tuned": [
            arm.name for arm in arms if arm.best and len(arm.curve.points) == 1
        ],
        "Seeds failed even at the best setting": [arm.name for arm in arms if arm.final and arm.final.failed],
        "The validation loss is well above the training loss, so an arm may win by overfitting less": [
            arm.name for arm in arms if len(arms) > 1 and arm.final and arm.final.overfits
        ],
        "A learning rate below the largest stable one failed": [
            arm.name for arm in arms if not analysis.comparison and _fails_below_stable(arm)
        ],
        "Not compared with the baseline, whose loss is of another task or other validation images": [
            arm.name for arm, baseline in baselines.items() if baseline and not arm.is_comparable_with(baseline)
        ],
        "Not yet scored on fresh seeds; run the same `normzoo compare` again": [
            arm.name for arm in arms if analysis.comparison and arm.final is None
        ],
        "Not compared, because no seed has a result in both it and a baseline": [
            arm.name
            for arm, baseline in baselines.items()
            if arm.final
            and baseline is not arm
            and arm.is_comparable_with(baseline or arm)
            and not analysis.difference(arm)
        ],
        "Some trials kept no record of their imported code, and are taken to have had the same": [
            arm.name
            for arm in arms
            if any(r.record.config.get("imports") and r.data and "code" not in r.fingerprints for r in arm.results)
        ],
        "Release 0.1.0 scaled Fixup's q, k and v by B^(−1/2), not B^(−1/6), so run these again": [
            arm.name for arm in arms if arm.results[0].has_superseded_fixup
        ],
        "Left out as repeats of a config and seed": [result.name for arm in arms for result in arm.repeats],
    }
    found = [f"{len(missing)} of {len(results)} trials have no result ({counts}), and are in no mean."] * bool(missing)
    found += [f"{text}: {_listed(names)}." for text, names in about_arms.items() if names]
    found += _size_notes(arms)
    if not are_same_images(result.data for result in results if result.data):
        found.append("The trials did not all train and validate on the same images.")
    if any(split_word(result.data.get("val_split", "")) == "test" for result in results):
        found.append("The scores are of the test set. To tune without it, set data.holdout.")
    if analysis.refused:
        found.append(f"The zoo refused {len(analysis.refused)} trials, which are left out.")
    return found


def _fails_below_stable(arm: ArmAnalysis) -> bool:
    return any(curve.fails_below_stable for curve in arm.curves.values())
