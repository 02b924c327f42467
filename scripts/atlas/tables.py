"""The atlas's tables and commands, and the README's example, as text."""

import re
from collections.abc import Callable

from studies import COSTS, DESIGNS, FINDINGS, LINEAR, REPEATS, RUNGS, STUDIES, Design, Study, without_warmup
from trial_files import Row, read_rows, read_study

from normzoo.models.description import text_table
from normzoo.reports.analysis import Analysis, ArmAnalysis
from normzoo.reports.ladder import trend
from normzoo.reports.sweep_tables import Table, arm_table, format_interval, format_percent
from normzoo.reports.verdicts import DEFAULT_MARGIN, Estimate, Verdict, estimate, judge

README_ARMS = {"Pre-norm + embedding norm": "pre-ln", "Post-norm + embedding norm": "post-ln"}


def arms_of(analysis: Analysis) -> dict[str, ArmAnalysis]:
    return {arm.name: arm for arm in analysis.arms}


def linear_floor() -> Row:
    return min((row for row in read_rows(LINEAR) if row["data"] == Study.data), key=lambda row: float(row["val/loss"]))


def step_times() -> dict[str, float]:
    return {row["arm"]: float(row["step_time"]) for row in read_rows(COSTS)}


def _lr(value: float) -> str:
    return re.sub(r"\.?0*e-0", "e-", f"{value:.2e}")


def _usable(arm: ArmAnalysis, study: Study) -> str:
    if study.search != "unbroken":
        return ""
    usable = arm.curve.usable
    return f"{_lr(usable[0].lr)} to {_lr(usable[-1].lr)}" if usable else "none"


def _signed(difference: Estimate, decimals: int) -> str:
    return f"{difference.mean:+.{decimals}f} ± {difference.margin:.{decimals}f}"


def _difference(verdict: Verdict | None, decimals: int) -> str:
    if verdict is None:
        return ""
    text = _signed(verdict.difference, decimals)
    return f"**{text}**" if verdict.word in ("better", "worse") else text


def _judged(ours: ArmAnalysis, theirs: ArmAnalysis, comparisons: int, decimals: int = Study.decimals) -> str:
    assert ours.final and theirs.final
    by_seed = ours.final.differences_from(theirs.final)
    return _difference(judge(list(by_seed.values()), comparisons, DEFAULT_MARGIN * theirs.final.mean), decimals)


def _cost_of_no_warmup(name: str, arms: dict[str, ArmAnalysis]) -> str:
    if without_warmup(name) not in arms:
        return ""
    return _judged(arms[without_warmup(name)], arms[name], sum(without_warmup(each) in arms for each in arms))


def _outcome(design: Design, repeat: Study) -> str | None:
    """A difference that appears has no sign in the table, so it is given one."""
    if (word := _trend(design, repeat)) != "appears":
        return word
    return "a gain appears" if sum(on_rung(design, repeat).values()) < 0 else "a deficit appears"


def _tried_at(design: Design) -> str:
    design = next((finding for finding in FINDINGS if finding.name == design.name), design)
    repeats = [study for study in REPEATS if design.name in study.arms and design.name != study.baseline]
    return "; ".join(f"{study.scale}: {_outcome(design, study)}" for study in repeats) or design.study.scale


def designs_table() -> str:
    costs, rows = step_times(), []
    by_study = {name: arms_of(read_study(study)) for name, study in STUDIES.items()}
    for design in DESIGNS:
        arms = by_study[design.study.name]
        arm, baseline = arms[design.name], arms[design.baseline]
        assert arm.final
        difference = "baseline" if arm is baseline else _judged(arm, baseline, len(arms) - 1, design.study.decimals)
        rows.append(
            {
                "Design": design.name,
                "Δ loss": difference,
                "Accuracy": format_percent(arm.final.top1),
                "Usable lr": _usable(arm, design.study),
                "Cost of no warmup": _cost_of_no_warmup(design.name, arms),
                "Step time": f"{costs[design.name]:.2f}",
                "Tried at": _tried_at(design),
            }
        )
    linear = {"Design": "A linear classifier", "Accuracy": f"{float(linear_floor()['val/top1']):.1%}"}
    rows.append(dict.fromkeys(rows[0], "") | linear)
    return Table("", rows).markdown()


def study_table(study: Study) -> str:
    analysis, rows = read_study(study), []
    for arm in analysis.arms:
        assert arm.final
        failing = [point.lr for point in arm.curve.points if point.failed and point.lr > arm.final.lr]
        rows.append(
            {
                "Arm": arm.name,
                "Loss": format_interval(arm.final.loss, f".{study.decimals}f"),
                "Δ loss": _difference(analysis.verdict(arm), study.decimals),
                "Accuracy": format_percent(arm.final.top1),
                "At lr": _lr(arm.final.lr),
                "At α₀": arm.tuned_value if arm.tuned_value not in (None, "none") else "",
                "Usable lr": _usable(arm, study),
                "Fails at": _lr(failing[0]) if failing else "",
                "Failed seeds": str(arm.final.failed or ""),
            }
        )
    return Table("", rows).markdown()


def differences(design: Design) -> dict[int, float]:
    """Returns, by seed, its loss less its baseline's."""
    arms = arms_of(read_study(design.study))
    ours, theirs = arms[design.name].final, arms[design.baseline].final
    assert ours and theirs
    return ours.differences_from(theirs)


def on_rung(finding: Design, rung: Study) -> dict[int, float]:
    return differences(Design(finding.name, rung, rung.baseline))


def _trend(finding: Design, rung: Study) -> str | None:
    return trend([differences(finding), on_rung(finding, rung)])


def trends_table() -> str:
    def interval(by_seed: dict[int, float]) -> str:
        difference = estimate(list(by_seed.values()))
        assert difference
        return _signed(difference, Study.decimals)

    rows = []
    for finding in FINDINGS:
        row = {"Δ loss of": finding.name, Study.scale: interval(differences(finding))}
        rows.append(
            row | {rung.scale: f"{interval(on_rung(finding, rung))}, {_trend(finding, rung)}" for rung in RUNGS}
        )
    return Table("", rows).markdown()


def readme_example() -> str:
    """Returns the table that `compare` prints for these two presets."""
    table = arm_table(read_study(STUDIES["postnorm"], README_ARMS))
    return f"```text\n{text_table(table.header, table.cells)}\n```"


def with_current_parts(page: str) -> str:
    """A table or a block of code follows a comment that names it."""
    parts: dict[str, Callable[[str], str]] = {
        "designs": lambda _: designs_table(),
        "trends": lambda _: trends_table(),
        "example": lambda _: readme_example(),
        "table": lambda name: study_table(STUDIES[name]),
        "command": lambda name: f"```sh\n{STUDIES[name].command}\n```",
    }
    pattern = r"(<!-- atlas: (\w+) ?(\w*) -->\n\n)(?:(?:\|[^\n]*\n)+|```.*?\n```\n)"
    return re.sub(pattern, lambda found: f"{found[1]}{parts[found[2]](found[3])}\n", page, flags=re.DOTALL)
