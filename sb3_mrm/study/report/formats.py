"""Tables for the terminal, spreadsheets, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*`'"}  # or they would join the row's end, or each other
    | {sign: f"${sign}$" for sign in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
)
_NO_WIDER = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def as_markdown(self) -> str:
        def text(cell: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(cell.split()))

        rule = [":--", *["--:"] * (len(self.header) - 1)]
        lines = [f"| {' | '.join(map(text, row))} |" for row in (self.header, rule, *self.rows)]
        return "\n".join([f"**{text(self.title)}**", "", *lines, ""])

    def as_latex(self) -> str:
        """A ``table`` that shrinks to the width of the text. It needs booktabs and graphicx."""

        def text(cell: str) -> str:
            escaped = re.sub(r"(?<!\w)-(?=\d)", "$-$", " ".join(cell.split()).translate(_IN_LATEX))
            return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # a pair would be set as a dash or a quote

        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.header, *self.rows))
        columns = "l" + "r" * (len(self.header) - 1)
        start = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{text(self.title)}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*start, _NO_WIDER + "{%", *body, r"\end{tabular}}", r"\end{table}", ""])


def as_csv(rows: list[dict[str, Any]], *columns: str) -> str:
    """NaN becomes an empty cell, and text that a spreadsheet would run as a formula gets a quote."""

    def cell(value: Any) -> str:
        if isinstance(value, int | float | None):
            return "" if value is None or math.isnan(value) else f"{value:.12g}"
        return f"'{value}" if str(value).lstrip().startswith(("=", "+", "-", "@")) else str(value)

    header = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerows(map(cell, row) for row in [header, *(map(row.get, header) for row in rows)])
    return text.getvalue()


def show(shown: Iterable[Table], lines: Iterable[str] = ()) -> None:
    """Print tables, then lines."""
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 200
    for title, header, rows in shown:
        columns = (
            rich.table.Column(Text(name), justify="right" if index else "left", overflow="fold")
            for index, name in enumerate(header)
        )
        table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(Text(title, "bold"), table, "")
    console.print(Text("\n".join(lines)), soft_wrap=True)
