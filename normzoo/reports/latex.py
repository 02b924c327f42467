"""A table for a paper, in booktabs' style."""

from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

from .sweep_tables import Table

_FOOTNOTED = "caveat"


def _text(text: str) -> str:
    """Escapes it for pdfLaTeX. A character that has no command there is given by its code point."""
    escaped = unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False)
    # The braces keep a leading [ or * from being read as an argument of the line break before it.
    return "{" + escaped.replace("--", "-{}-").replace("|", r"\textbar{}") + "}"


def latex_table(table: Table, title: str, notes: Sequence[str]) -> str:
    """Returns a `table` environment that fits the line. Caveats are numbered beside their verdicts."""
    header = [name for name in table.header if name != _FOOTNOTED]
    caveats = list(dict.fromkeys(row[_FOOTNOTED] for row in table.rows if row.get(_FOOTNOTED)))

    def line(row: dict[str, str]) -> str:
        mark = f"$^{{{caveats.index(row[_FOOTNOTED]) + 1}}}$" if row.get(_FOOTNOTED) else ""
        return " & ".join(_text(row[name] or "–") + mark * (name == "verdict") for name in header) + r" \\"

    footnotes = [f"$^{{{number}}}${_text(caveat)}." for number, caveat in enumerate(caveats, 1)]
    lines = [
        r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}.",
        r"\begin{table}[t]",
        r"\centering",
        rf"\caption{{{_text(title)}. {_text(table.title)}.}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        line(dict(zip(header, header, strict=True))),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip\raggedright\footnotesize",
        *footnotes,
        *map(_text, notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
