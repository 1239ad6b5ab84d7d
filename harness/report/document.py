"""A report, and its text, Markdown, LaTeX and CSV forms. Whatever a user named stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from string import ascii_lowercase

from tabulate import tabulate

Row = Mapping[str, str | float | None]


@dataclass(frozen=True)
class Text:
    text: str
    bold: bool = False
    mark: str = ""
    """A footnote's letter."""


@dataclass(frozen=True)
class Grid:
    columns: Sequence[tuple[str, str]]
    """Each column's group, which may be empty, and its own heading."""
    rows: Sequence[Sequence[Text]]
    labels: int
    """How many leading columns are words, set flush left."""


@dataclass
class Document:
    title: str = ""
    grids: list[Grid] = field(default_factory=list)
    data: list[Row] = field(default_factory=list)
    """The same numbers, one to a row, for CSV."""
    legend: list[str] = field(default_factory=list)
    footnotes: dict[str, str] = field(default_factory=dict)
    """Each text's letter."""
    notes: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    commands_title: str = "To fill the gaps:"

    def footnote(self, text: str) -> str:
        laps, letter = divmod(len(self.footnotes), len(ascii_lowercase))
        return self.footnotes.setdefault(text, ascii_lowercase[letter] * (laps + 1)) if text else ""

    def advice(self) -> list[str]:
        commands = [self.commands_title, *(f"  {command}" for command in self.commands)] if self.commands else []
        return [*self.notes, *commands]


def to_csv(rows: Iterable[Row], columns: Iterable[str]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_value(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_value(value: str | float | None) -> str | float | None:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return round(value, 6) if isinstance(value, float) else value


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _tabulate(grid: Grid, headers: Sequence[str], cell: Callable[[Text], str], style: str) -> str:
    rows = [[cell(text) for text in row] for row in grid.rows]
    return tabulate(rows, headers, style, disable_numparse=True)


def _text(document: Document) -> str:
    def cell(text: Text) -> str:
        return _one_line(text.text) + " *" * text.bold + (f" [{text.mark}]" if text.mark else "")

    parts = [_one_line(document.title)]
    for grid in document.grids:
        grouped = any(group for group, _ in grid.columns)
        headers = [f"{_one_line(group)}\n" * grouped + _one_line(heading) for group, heading in grid.columns]
        parts.append(_tabulate(grid, headers, cell, "simple"))
    footnotes = [f"[{mark}] {text}" for text, mark in document.footnotes.items()]
    parts += ["\n".join(map(_one_line, lines)) for lines in ([*document.legend, *footnotes], document.advice())]
    return "\n\n".join(filter(None, parts)) + "\n"


def _escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))
    return re.sub(r"^[-+#](?= )", r"\\\g<0>", text)


def _markdown(document: Document) -> str:
    def cell(text: Text) -> str:
        escaped = _escape_markdown(text.text)
        return (f"**{escaped}**" if text.bold else escaped) + (f"<sup>{text.mark}</sup>" if text.mark else "")

    parts = [f"**{_escape_markdown(document.title)}**"]
    for grid in document.grids:
        headers = [_escape_markdown(" ".join(filter(None, column))) for column in grid.columns]
        parts.append(_tabulate(grid, headers, cell, "github"))
    lines = [
        *map(_escape_markdown, document.legend),
        *(f"<sup>{mark}</sup> {_escape_markdown(text)}" for text, mark in document.footnotes.items()),
        *map(_escape_markdown, document.notes),
    ]
    parts.append("\n".join(f"- {line}" for line in lines))
    if document.commands:
        parts += [document.commands_title, "\n".join(f"    {_one_line(command)}" for command in document.commands)]
    return "\n\n".join(filter(None, parts)) + "\n"


_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}


def _escape_latex(text: str) -> str:
    escaped = unicodedata.normalize("NFC", _one_line(text)).translate(str.maketrans(_LATEX))
    return re.sub(r"(?<![^ }])-(?=\d)", "$-$", re.sub("-(?=-)", "-{}", escaped))


def _latex(document: Document) -> str:
    lines = [
        r"% Needs booktabs. With graphicx too, a wide table shrinks to fit.",
        *(f"% {_one_line(line)}" for line in document.advice()),
    ]
    lines += [r"\begin{table*}", r"\centering", rf"\caption{{{_escape_latex(document.title)}}}"]
    lines += [r"\scriptsize", r"\setlength{\tabcolsep}{3pt}", r"\providecommand{\resizebox}[3]{#3}"]
    for grid in document.grids:
        lines += [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_tabular(grid),
            r"}\par\medskip",
        ]
    footnotes = [rf"\textsuperscript{{{mark}}}{_escape_latex(text)}" for text, mark in document.footnotes.items()]
    remarks = [*map(_escape_latex, document.legend), *footnotes, *map(_escape_latex, document.notes)]
    return "\n".join([*lines, r"\raggedright", *(rf"{line}\par" for line in remarks), r"\end{table*}", ""])


def _tabular(grid: Grid) -> list[str]:
    def cell(text: Text) -> str:
        escaped = _escape_latex(text.text)
        mark = rf"\textsuperscript{{{text.mark}}}" if text.mark else ""
        return (rf"\textbf{{{escaped}}}" if text.bold else escaped) + mark

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{{'l' * grid.labels}{'r' * (len(grid.columns) - grid.labels)}}}", r"\toprule"]
    if any(group for group, _ in grid.columns):
        lines.append(line(rf"\multicolumn{{{run}}}{{c}}{{{_escape_latex(name)}}}" for name, run in _groups(grid)))
        end = 0
        for name, run in _groups(grid):
            end += run
            lines += [rf"\cmidrule(lr){{{end - run + 1}-{end}}}"] if name else []
    lines += [line(_escape_latex(heading) for _, heading in grid.columns), r"\midrule"]
    lines += [line(map(cell, row)) for row in grid.rows]
    return [*lines, r"\bottomrule", r"\end{tabular}%"]


def _groups(grid: Grid) -> list[tuple[str, int]]:
    return [(name, len(list(run))) for name, run in groupby(group for group, _ in grid.columns)]


FORMATS: dict[str, Callable[[Document], str]] = {
    "text": _text,
    "markdown": _markdown,
    "latex": _latex,
    "csv": lambda document: to_csv(document.data, document.data[0]),
}
