"""One style for all figures, their titles, and their files."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.figure import Figure

from harness.report.document import Row, to_csv
from harness.report.drawing import DRAWINGS
from harness.report.figures import Plot
from harness.report.points import Point
from harness.spec.values import show_overrides

COLUMN_INCHES = 3.3
_FONT_SIZES: dict[Any, float] = {
    **dict.fromkeys(("font.size", "axes.labelsize", "figure.titlesize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
}
_STYLE: dict[Any, Any] = {
    **sns.axes_style("whitegrid"),
    "font.sans-serif": ["DejaVu Sans"],
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "legend.frameon": False,
    "legend.borderaxespad": 0.1,
    "legend.borderpad": 0.1,
    "legend.columnspacing": 0.8,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.2,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "text.parse_math": False,  # A $ in a user's name stays a $.
    "text.usetex": False,
}


def save(plot: Plot, folder: Path, *, title: bool = True, width: float | None = None) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    pdf, png, csv = (folder / f"{plot.name}.{suffix}" for suffix in ("pdf", "png", "csv"))
    columns = min(len(plot.panels), 2 if width is None or width >= 5.5 else 1)
    inches = width / columns if width else COLUMN_INCHES
    # Legends are laid out for a column, so a narrower panel needs smaller type.
    fonts = {name: size * min(1, inches / COLUMN_INCHES) for name, size in _FONT_SIZES.items()}
    with mpl.rc_context(_STYLE | fonts):
        figure = _draw(plot, title, columns, inches)
        figure.savefig(pdf, metadata={"CreationDate": None})
        figure.savefig(png, dpi=250)
    rows = _rows(plot)
    csv.write_text(to_csv(rows, dict.fromkeys(name for row in rows for name in row)), encoding="utf-8", newline="")
    return [pdf, png, csv]


def _draw(plot: Plot, title: bool, columns: int, inches: float) -> Figure:
    drawing, count = DRAWINGS[plot.kind], len(plot.panels)
    rows = math.ceil(count / columns)
    figure = Figure((columns * inches, rows * drawing.aspect * inches), layout="constrained")
    panels = figure.subfigures(rows, columns, squeeze=False).flat
    for panel, (protocol, points) in zip(panels, plot.panels.items(), strict=False):
        drawing.draw(panel, points, drawing.x)
        # Without a title, panels still need telling apart, and validation must never pass for test.
        brief = [protocol] * (count > 1) + ["validation"] * (plot.view.split != "test")
        if text := ", ".join([protocol, plot.view.description, _runs(points)] if title else brief):
            panel.suptitle(textwrap.fill(text, int(max(inches, COLUMN_INCHES) * 15)))
    return figure


def _runs(points: Sequence[Point]) -> str:
    measured = [point for point in points if point.n]
    if "seed" in (extra := measured[0].extra):
        return ", ".join(filter(None, (str(extra.get("run", "")), f"seed {extra['seed']} (n=1)")))
    counts = sorted({point.n or 0 for point in measured})
    return (
        f"n={counts[0]}"
        + f" to {counts[-1]}" * (len(counts) > 1)
        + ", mean\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}SD" * (counts[-1] > 1)
    )


def _rows(plot: Plot) -> list[Row]:
    return [
        {
            "protocol": protocol,
            "scale": plot.view.scale,
            "split": plot.view.split,
            "settings": show_overrides(plot.view.selection.fixed),
            "source": "published" if point.n is None else "measured",
            "series": point.series,
            "x_axis": DRAWINGS[plot.kind].x,
            "x": point.x,
            "y_axis": point.axis,
            "y": point.y,
            "std": point.std,
            "n": point.n,
            **point.extra,
        }
        for protocol, points in plot.panels.items()
        for point in points
    ]
