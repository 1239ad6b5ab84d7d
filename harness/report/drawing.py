"""How each figure's points are drawn on one panel."""

import math
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from harness.report.points import Point
from harness.spec.methods import METHODS

COLOURS = sns.color_palette("colorblind")
_LINE_COLOURS = [COLOURS[index] for index in (0, 1, 2, 3, 4, 5, 9)]
_MARKERS = "osD^vPX<>hp"
_DASHES = ("-", ":", "-.")
"""For each round of the colours."""
_METHOD_LABELS = [method.label for method in METHODS.values()]
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Drawing:
    x: str
    """What x is."""
    draw: Callable[[SubFigure, Sequence[Point], str], None]
    aspect: float = 0.75
    """Height over width."""


def _group(points: Iterable[Point], key: Callable[[Point], _Key]) -> dict[_Key, list[Point]]:
    groups: dict[_Key, list[Point]] = {}
    for point in points:
        groups.setdefault(key(point), []).append(point)
    return groups


def _legend(ax: Axes, labels: Sequence[str], columns: int = 1) -> None:
    """Above the axes, where it hides nothing. The texts are set last, since matplotlib drops any that starts with _."""
    legend = ax.legend(
        ax.lines[: len(labels)], ["-"] * len(labels), loc="lower left", bbox_to_anchor=(0, 1), ncols=columns
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(textwrap.fill(label, 48 // columns))


def _lines(ax: Axes, points: Sequence[Point], *, averages: bool = False) -> None:
    series = _group((point for point in points if point.y is not None), lambda point: point.series)
    uneven = len({point.n for line in series.values() for point in line if point.n}) > 1
    # A built-in method keeps its look from panel to panel.
    taken = {name: _METHOD_LABELS.index(name) for name in series if name in _METHOD_LABELS}
    free = (index for index in range(len(series) + len(taken)) if index not in taken.values())
    labels = []
    for name, line in series.items():
        x, y = np.array([point.x for point in line]), np.array([point.y for point in line], dtype=float)
        if line[0].n is None or name.startswith("Supernet, no gate"):
            (drawn,) = ax.plot(x, y, color="0.25", linestyle="--")
        else:
            look = taken[name] if name in taken else next(free)
            colour, marker = _LINE_COLOURS[look % len(_LINE_COLOURS)], _MARKERS[look % len(_MARKERS)]
            dashes = _DASHES[look // len(_LINE_COLOURS) % len(_DASHES)]
            (drawn,) = ax.plot(x, y, color=colour, marker=marker, linestyle=dashes, markevery=math.ceil(len(x) / 15))
        spread = np.array([point.std or 0.0 for point in line])
        ax.fill_between(x, y - spread, y + spread, color=drawn.get_color(), alpha=0.15, linewidth=0)
        average = f", Avg {fmean(y):.1f}" if averages and not name.endswith("(unfinished)") else ""
        labels.append(name + average + (f" (n={line[0].n})" if uneven and line[0].n else ""))
    ax.set_ylabel(points[0].axis)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    _legend(ax, labels, max(1, min(3, 48 // (max(map(len, labels), default=0) + 3))))


def _stacked(panel: SubFigure, points: Sequence[Point], x: str) -> list[tuple[Axes, list[Point]]]:
    """An axes for each quantity, over one x axis."""
    groups = _group(points, lambda point: point.axis)
    axes = panel.subplots(len(groups), sharex=True, squeeze=False)[:, 0]
    axes[-1].set_xlabel(x)
    return list(zip(axes, groups.values(), strict=True))


def _curves(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    for ax, group in _stacked(panel, points, x):
        _lines(ax, group)


def _task_id(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    _lines(panel.add_subplot(xlabel=x), points, averages=True)


def _temperature(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    ax = panel.add_subplot(xlabel=x)
    _lines(ax, points)
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")


def _categories(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    """Dots, not bars: the differences are small, and a bar would have to start at zero."""
    ax = panel.add_subplot(xlabel=x, ylabel=points[0].axis, xlim=(-0.5, len(points) - 0.5))
    uneven = len({point.n for point in points if point.n}) > 1
    for index, point in enumerate(points):
        if point.y is None:
            ax.text(index, 0.5, "no data", transform=ax.get_xaxis_transform(), rotation=90, ha="center", va="center")
        else:
            ax.errorbar(index, point.y, point.std, color=COLOURS[0], marker="o", markersize=4, capsize=3)
    names = [str(point.x).replace(" ", "\n").replace("RandAugment", "Rand-\nAugment") for point in points]
    counts = [f"\nn={point.n}" * uneven for point in points]
    ax.set_xticks(range(len(points)), [name + count for name, count in zip(names, counts, strict=True)])
    ax.grid(axis="x", visible=False)


def _confusion(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    width = len({point.x for point in points})
    rows = [points[start : start + width] for start in range(0, len(points), width)]
    ax = panel.add_subplot(xlabel=x, ylabel="Class, in order of arrival")
    counts = np.array([[point.y for point in row] for row in rows], dtype=float)
    image = ax.imshow(counts, cmap="mako_r", vmin=0, aspect="auto", extent=(0.5, width + 0.5, len(rows) + 0.5, 0.5))
    panel.colorbar(image, label=points[0].axis, ticks=MaxNLocator(5, integer=True))
    for border, line, key in ((ax.axvline, rows[0], "centroid_task"), (ax.axhline, points[::width], "class_task")):
        for index, (before, after) in enumerate(pairwise(line), 1):
            if before.extra[key] != after.extra[key]:
                border(index + 0.5, color=COLOURS[3], linewidth=0.5)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if len(rows) <= 20:
        ax.set_yticks(range(1, len(rows) + 1), [row[0].series for row in rows])
    ax.grid(visible=False)


def _tsne(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    series = _group(points, lambda point: point.series)
    handles = {}
    for ax, (name, group) in zip(panel.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True):
        ax.set(xticks=[], yticks=[], xlabel=name.replace("Class p", "P"))
        if group[0].y is None:
            ax.text(0.5, 0.5, "no data", ha="center", va="center")
            continue
        for (kind, task), cloud in _group(group, lambda point: (point.extra["kind"], int(point.extra["task"]))).items():
            handles[f"Task {task} {kind}s"] = ax.scatter(
                np.array([point.x for point in cloud]),
                np.array([point.y for point in cloud]),
                s=4 if kind == "image" else 28,
                color=COLOURS[task - 1],
                marker="o^"[task - 1],
                edgecolors="black",
                linewidths=0 if kind == "image" else 0.7,
            )
    labels = sorted(handles)
    panel.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=2)


def _training(panel: SubFigure, points: Sequence[Point], x: str) -> None:
    starts = [group[0].x for group in _group(points, lambda point: point.extra["step"]).values()]
    for ax, group in _stacked(panel, points, x):
        series = _group(group, lambda point: point.series)
        for index, line in enumerate(series.values()):
            # A gap at each new step: the loss of one says nothing about the next.
            runs = _group(line, lambda point: point.extra["step"]).values()
            xy = np.array([pair for run in runs for pair in (*((p.x, p.y) for p in run), (math.nan, math.nan))])
            colour, marker = _LINE_COLOURS[index % len(_LINE_COLOURS)], _MARKERS[index % len(_MARKERS)]
            ax.plot(*xy.T, color=colour, marker=marker, markersize=2.5 if len(line) < 60 else 0.8, linewidth=0.8)
        _legend(ax, list(series), 2 if max(map(len, series)) < 24 else 1)
        for start in starts[1:]:
            ax.axvline(float(start) - 0.5, color="0.6", linewidth=0.4)
        ax.set_ylabel(group[0].axis)
        ax.grid(axis="x", visible=False)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))


DRAWINGS = {
    "task-id": Drawing("Classes seen", _task_id, 0.85),
    "steps": Drawing("Classes seen", _curves, 0.95),
    "centroids": Drawing("Centroids per task (class: prototypes)", _categories),
    "augmentation": Drawing("The gate's augmentation", _categories),
    "temperature": Drawing("Temperature ζ", _temperature),
    "branches": Drawing("Branches run (top-N)", _curves, 1.35),
    "confusion": Drawing("Nearest centroid", _confusion, 0.85),
    "tsne": Drawing("t-SNE 1", _tsne, 0.6),
    "training": Drawing("Epoch, counted over all steps", _training, 1.35),
}
