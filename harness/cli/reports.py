"""The commands that only read the store: table, plot, verify, compare and export."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.options import SCALE, Folder, protocols_option, settings_option, stores_option
from harness.report.metrics import CHOICES

if TYPE_CHECKING:
    from harness.report.document import Document
    from harness.report.selection import Selection

_format_option = click.option(
    "--format", "form", type=click.Choice(["text", "markdown", "latex", "csv"]), default="text", show_default=True
)
_commands_option = click.option(
    "--commands/--no-commands", default=True, help="End with the commands that train what is missing."
)


def _selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that pick runs, and hands them to the command as one `selection`."""

    @protocols_option
    @click.option("--scale", type=SCALE, help="[default: the highest among the selected runs; for export, all]")
    @settings_option
    @stores_option
    @wraps(command)
    def select(
        results: tuple[Path, ...], protocols: tuple[str, ...], scale: str | None, settings: tuple[str, ...], **rest: Any
    ) -> None:
        from harness.report.selection import Selection

        command(Selection(results, protocols, scale, settings), **rest)

    return select


def _print(document: "Document", form: str, commands: bool) -> None:
    from harness.report.document import FORMATS

    if not commands:
        document.commands = []
    click.echo(FORMATS[form](document), nl=False)
    if form == "csv":
        _tell(document.advice())


def _tell(lines: list[str]) -> None:
    for line in lines:
        click.echo(line, err=True)


@click.command()
@click.argument("number", metavar="1|2|3|4|5")
@_format_option
@_commands_option
@_selecting
def table(selection: "Selection", number: str, form: str, commands: bool) -> None:
    """Print one of the paper's tables, measured and published."""
    from harness.report.tables import paper_table

    _print(paper_table(number.removeprefix("table"), selection), form, commands)


@click.command()
@click.argument("name")
@click.argument("entries", nargs=-1, metavar="[METHOD[:KEY=VALUE,...][@LABEL]]...")
@click.option("--out", type=Folder(), default="figures", help="Where the files go.  [default: ./figures]")
@click.option("--title/--no-title", default=True, help="Name the protocol, scale and n above the figure.")
@click.option("--width", type=click.FloatRange(2, 40), help="In inches.  [default: 3.3 for each column of panels]")
@click.option("--seed", type=click.IntRange(0), help="The run that confusion, tsne and training show.")
@_selecting
def plot(
    selection: "Selection",
    name: str,
    entries: tuple[str, ...],
    out: Path,
    title: bool,
    width: float | None,
    seed: int | None,
) -> None:
    """Draw a figure as PDF and PNG, with its numbers as CSV.

    NAME is task-id, steps, centroids, augmentation, temperature, branches, confusion, tsne, training, one of the
    paper's numbers such as fig5, or all. steps and training also take methods, written as for compare.
    """
    from harness.report.figures import gather

    figures, missing = gather(name, selection, entries, seed)

    from harness.report.canvas import save

    for figure in figures:
        for path in save(figure, out, title=title, width=width):
            click.echo(path)
    _tell(list(dict.fromkeys([*(line for figure in figures for line in figure.advice), *missing])))


@click.command()
@click.option("--strict", is_flag=True, help="Exit with 1 if anything is contradicted.")
@_format_option
@_commands_option
@_selecting
def verify(selection: "Selection", strict: bool, form: str, commands: bool) -> None:
    """Hold the paper's claims against what was measured."""
    from harness.report.verify import CONTRADICTED, findings, verification

    view, found = findings(selection)
    found = found if commands else [replace(finding, command="") for finding in found]
    _print(verification(view, found), form, commands)
    if strict and any(finding.verdict == CONTRADICTED for finding in found):
        raise SystemExit(1)


@click.command()
@click.argument("entries", nargs=-1, metavar="[METHOD[:KEY=VALUE,...][@LABEL]]...")
@click.option("--against", metavar="ENTRY|LABEL", help="Add each entry's paired difference from this one.")
@click.option(
    "--metric", "metrics", type=click.Choice(CHOICES), multiple=True, default=list(CHOICES)[:5], help="Repeatable."
)
@_format_option
@_commands_option
@_selecting
def compare(
    selection: "Selection",
    entries: tuple[str, ...],
    against: str | None,
    metrics: tuple[str, ...],
    form: str,
    commands: bool,
) -> None:
    """Make your own table, across protocols or a swept key.

    For example: harness compare der mctd mine.py:alpha=0.3@Ours --against der
    """
    from harness.report.compare import comparison

    _print(comparison(entries, against, [CHOICES[name] for name in dict.fromkeys(metrics)], selection), form, commands)


@click.command()
@_selecting
def export(selection: "Selection") -> None:
    """Print one CSV row per run and step."""
    from harness.report import frame
    from harness.report.document import to_csv

    columns, rows, notes = frame.export(selection)
    click.echo(to_csv(rows, columns), nl=False)
    _tell(notes)


COMMANDS: list[click.Command] = [table, plot, verify, compare, export]
