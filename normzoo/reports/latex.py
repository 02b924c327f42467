"""The table that a paper prints, in booktabs' style: a row for each arm, and a group of columns for each setting."""

import math
import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

from .setting import Setting
from .sweep_notes import WEAK_RECIPE, method
from .sweep_tables import Table, cost_cells, format_interval, format_percent, format_speedup, stability_cells

_MAX_COLUMNS = 12  # side by side
_MARKS = {"better": r"\textbf{%s}", "worse": r"\textbf{%s}", "equivalent": r"$\approx$\,%s"}


def _text(text: str) -> str:
    """Escapes it for pdfLaTeX. A character that has no command there is given by its code point."""
    escaped = unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)
    # The braces keep a leading [ or * from being read as an argument of the line break before it.
    return "{" + escaped.replace("--", "-{}-").replace("|", r"\textbar{}") + "}" if text else ""


def _number(text: str) -> str:
    mean, _, margin = text.replace("%", "").partition(" ± ")
    return mean.replace("-", "$-$") + rf"\,{{\scriptsize$\pm${margin}}}".replace("-", "$-$") * bool(margin)


def _quality(setting: Setting, caveats: list[str]) -> list[dict[str, str]]:
    split, rows = "test" if all(arm.scores("test/loss") for arm in setting.arms) else "val", []
    is_classifier = any(arm.mean(f"{split}/top1") for arm in setting.arms)
    for arm in setting.arms:
        verdict, caveat = setting.verdict(arm), setting.caveat(arm)
        if arm is setting.control and setting.control_keeps_up:
            caveat = "; ".join(filter(None, [WEAK_RECIPE, caveat]))
        caveats += [caveat] if caveat and caveat not in caveats else []
        mark = _MARKS.get(verdict.word if verdict else "", "%s")
        difference = mark % _number(format_interval(setting.difference(arm), like=arm.mean()))
        cells = {
            f"{split.capitalize()} top-1": _number(format_percent(arm.mean(f"{split}/top1"))),
            "Δ top-1": _number(format_percent(setting.difference(arm, f"{split}/top1"), "+")),
            f"{split.capitalize()} loss": "" if is_classifier else _number(format_interval(arm.mean(f"{split}/loss"))),
            **{name: _number(format_interval(value)) for name, value in setting.distances(arm).items()},
            "Δ val loss": difference + (f"$^{{{caveats.index(caveat) + 1}}}$" if caveat else ""),
            "Trend": setting.trend(arm) or "",
            "Speed-up": format_speedup(setting.speedups(arm)[0]).replace("×", r"$\times$"),
        }
        rows.append(cells)
    return rows


def _tabular(groups: Sequence[tuple[Setting, Table]]) -> list[str]:
    """Each table has a row of LaTeX for each of its setting's arms."""
    rows = {arm.name: [_text(arm.name)] for setting, _ in groups for arm in setting.arms}
    titles, rules, end = [""], [], 1
    for setting, table in groups:
        titles.append(rf"\multicolumn{{{len(table.header)}}}{{c}}{{{_text(table.title)}}}")
        rules.append(rf"\cmidrule(lr){{{end + 1}-{(end := end + len(table.header))}}}")
        own = dict(zip((arm.name for arm in setting.arms), table.rows, strict=True))
        for name, row in rows.items():
            row += [own.get(name, {}).get(column) or "--" for column in table.header]
    return [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (end - 1)}}}",
        r"\toprule",
        *[" & ".join(titles) + r" \\", "".join(rules)] * any(table.title for _, table in groups),
        " & ".join(["", *(_text(name) for _, table in groups for name in table.header)]) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows.values()),
        r"\bottomrule",
        r"\end{tabular}}\par\medskip",
    ]


def _table(settings: list[Setting], title: str, label: str) -> list[str]:
    caveats: list[str] = []
    titles = [", ".join(_short(key, value) for key, value in setting.values.items()) for setting in settings]
    kinds, bands = [[_quality(setting, caveats) for setting in settings]], []
    for cells in (cost_cells, *[stability_cells] * (settings[0].comparison is None)):
        kinds.append([[{k: _text(v) for k, v in cells(arm).items()} for arm in each.arms] for each in settings])
    for rows in kinds:
        groups = [pair for pair in zip(settings, map(Table, titles, rows), strict=True) if pair[1].header]
        count = math.ceil(sum(len(table.header) for _, table in groups) / _MAX_COLUMNS)
        bands += [groups[n * len(groups) // count : (n + 1) * len(groups) // count] for n in range(count)]
    seeds = sorted({len(arm.scored) for setting in settings for arm in setting.arms})
    counted = " to ".join(map(str, dict.fromkeys([seeds[0], seeds[-1]])))
    baselines = "; ".join(dict.fromkeys(setting.baseline.name for setting in settings if setting.baseline))
    legend = (
        f"There are {counted} seeds; top-1 is in per cent. Bold marks a verdict of better or worse than {baselines}"
    )
    return [
        r"\begin{table*}[t]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_text(f'{title}{method(settings)} {legend}')}, and $\approx$ one of equivalent.}}",
        rf"\label{{tab:{label}}}\smallskip",
        *(line for band in bands for line in _tabular(band)),
        *(rf"$^{{{number}}}${_text(caveat)}." for number, caveat in enumerate(caveats, 1)),
        r"\end{table*}",
    ]


def _short(key: str, value: str) -> str:
    name, word = value.rpartition("/")[2].removesuffix(".yaml"), key.rpartition(".")[2].replace("_", " ")
    return name if word in ("config", "name") else f"{word} {value}"


def latex_tables(settings: Sequence[Setting], notes: Sequence[str], name: str) -> str:
    """Returns a table for each study, labelled by the report's name. The notes are comments, for the author."""
    words = re.findall(r"[A-Za-z0-9]+", name)
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% {_text(note)[1:-1]}" for note in notes)]
    for number, study in enumerate(dict.fromkeys(setting.study for setting in settings), 1):
        own = [setting for setting in settings if setting.study == study]
        lines += _table(own, f"{study}. " * bool(study), "-".join(words + [str(number)] * (number > 1)))
    return "\n".join(lines) + "\n"
