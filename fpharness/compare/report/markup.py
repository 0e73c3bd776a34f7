"""Writes a table as Markdown, LaTeX or CSV.

Cells are escaped, so that the name of a run or an arm is never read as markup or as a formula.
"""

import csv
import io
from collections.abc import Mapping, Sequence

from fpharness.markdown import escaped

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$", "[": "{[}", "*": "{*}"}
_LATEX |= {char: f"\\{char}" for char in "&%$#_{}"}


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in (header, rule, *body))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))


def latex_table(rows: Sequence[Sequence[str]], comment: str, signatures: Sequence[str]) -> str:
    """Return a ``tabular`` that needs no LaTeX package, with the signatures in small type below its last rule."""
    header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
    columns = len(rows[0])
    opening = [f"% {' '.join(comment.split())}", *(f"% {' '.join(text.split())}" for text in signatures)]
    notes = (rf"\multicolumn{{{columns}}}{{l}}{{\scriptsize {_latex(text)}}} \\" for text in signatures)
    lines = [rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}", r"\hline", header, r"\hline", *body, r"\hline", *notes]
    return "\n".join([*opening, *lines, r"\end{tabular}", ""])


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def csv_table(records: Sequence[Mapping[str, object]]) -> str:
    """Return a row for each record, without the columns that are all None.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    rows = [{name: _inert(value) for name, value in record.items() if value is not None} for record in records]
    columns = dict.fromkeys(name for row in sorted(rows, key=len)[::-1] for name in row)  # in the fullest row's order
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
