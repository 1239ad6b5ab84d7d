"""The numbers that each figure plots. They are its CSV, and all that the drawing code sees."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from harness.report.cells import Cell
from harness.report.metrics import AVG, LAST, Metric, top1
from harness.report.published import der_curve
from harness.report.stats import summarise
from harness.report.view import View
from harness.store import Record


@dataclass(frozen=True)
class Point:
    series: str
    x: float | str
    y: float | None
    """None leaves a marked gap."""
    std: float | None = None
    n: int | None = 1
    """The runs behind it. A published point has none."""
    axis: str = ""
    """What y is."""
    extra: dict[str, str | float] = field(default_factory=dict)


def _mean(series: str, x: float | str, values: Iterable[float | None], axis: str) -> Point:
    summary = summarise(values)
    return (
        Point(series, x, summary.mean, summary.std, summary.n, axis)
        if summary
        else Point(series, x, None, n=0, axis=axis)
    )


def _curve(series: str, cell: Cell, metric: str = "top1", rule: str | None = None) -> Iterator[Point]:
    """Finished runs, or failing those the steps that all started runs have in common."""
    records = cell.records or [run.record for run in cell.unfinished if run.record.steps]
    series += " (unfinished)" * (not cell.runs)
    for steps in zip(*(record.steps for record in records), strict=False):
        values = (step.top5 if metric == "top5" else top1(step, rule) for step in steps)
        yield _mean(series, steps[0].classes, values, f"Top-{metric[-1]} accuracy (%)")


def _task_id(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    supernet, gated = cells
    yield from _curve("True task id", supernet, rule="true_task")
    yield from _curve("Gate", gated)
    yield from _curve("All branches", supernet)
    yield from _curve("Random branch", supernet, rule="random_branch")


def _steps(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    curve = der_curve(cells[0].target.name)
    metric = curve[0]["metric"] if curve else "top1"
    measured = [point for cell in cells for point in _curve(cell.variant.label, cell, metric)]
    yield from measured
    if measured and view.comparable:
        for row in curve:
            yield Point("DER (published)", int(row["classes"]), float(row["value"]), n=None, axis=measured[0].axis)


def _by_variant(metric: Metric) -> Callable[[View, Sequence[Cell]], Iterator[Point]]:
    def points(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
        for cell in cells:
            yield _mean("MCTD", cell.variant.label, map(metric.of, cell.records), f"{metric.label} (%)")

    return points


def _grid(records: Sequence[Record], prefix: str) -> Iterator[Point]:
    """Last top-1 under each rule named PREFIX=NUMBER, and the ungated parent beside each."""
    last = [record.steps[-1].rules for record in records]
    grid = {float(rule.partition("=")[2]): rule for rules in last for rule in rules if rule.startswith(f"{prefix}=")}
    for series, fixed in (("MCTD", None), ("Supernet, no gate", "ungated")):
        for x, rule in sorted(grid.items()):
            yield _mean(series, x, (rules.get(fixed or rule) for rules in last), "Last top-1 (%)")


def _temperature(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    return _grid(cells[0].records, "zeta")


def _branches(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    yield from _grid(cells[0].records, "top")
    # Times from different machines are never averaged.
    machines = defaultdict(list)
    for run in cells[0].runs:
        if timing := view.details(run).get("timing"):
            machines[f"{timing['hardware']}, {timing['images']} images"].append(timing)
    if cells[0].runs and not machines:
        view.warn(f"The runs on {cells[0].target.name} hold no inference times.")
    for machine, timings in machines.items():
        counts = sorted({int(count) for timing in timings for count in timing["top_seconds"]})
        for count in counts:
            seconds = (timing["top_seconds"].get(str(count)) for timing in timings)
            yield _mean(f"MCTD ({machine})", count, seconds, "Inference time (s)")
        for count in counts:
            seconds = (timing["supernet_seconds"] for timing in timings)
            yield _mean(f"Supernet, no gate ({machine})", count, seconds, "Inference time (s)")


def _tasks(sizes: Sequence[int]) -> list[int]:
    return [task for task, size in enumerate(sizes, 1) for _ in range(size)]


def _confusion(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    for run in cells[0].runs:
        if confusion := view.details(run).get("confusion"):
            record, owners = run.record, _tasks(confusion["centroids"])
            rows = zip(record.class_names, _tasks(record.tasks), confusion["counts"], strict=False)
            for name, task, counts in rows:
                for centroid, (count, owner) in enumerate(zip(counts, owners, strict=True), 1):
                    extra: dict[str, str | float] = {"seed": record.seed, "class_task": task, "centroid_task": owner}
                    yield Point(name, centroid, count, axis="Test images", extra=extra)
            return


def _tsne(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    """One seed for all variants, so that they show the same classes."""
    found = [
        {run.record.seed: (run.record, tsne) for run in cell.all_runs if (tsne := view.details(run).get("tsne"))}
        for cell in cells
    ]
    seeds = sorted({seed for runs in found for seed in runs})
    seed = max(seeds, key=lambda seed: sum(seed in runs for runs in found), default=0)
    for cell, runs in {cell.variant.label: (cell, runs) for cell, runs in zip(cells, found, strict=True)}.values():
        label = cell.variant.label
        series = {"1": "One centroid", "class": "Class prototypes"}.get(label, f"{label} centroids")
        if seed not in runs:
            yield Point(series, "", None, n=0)
            continue
        record, tsne = runs[seed]
        tasks = _tasks(record.tasks)
        marks = [("image", tasks[index], record.class_names[index]) for index in tsne["labels"]]
        marks += [("centroid", task + 1, "") for task in tsne["centroid_tasks"]]
        for (x, y), (kind, task, name) in zip([*tsne["points"], *tsne["centroids"]], marks, strict=True):
            yield Point(series, x, y, axis="t-SNE 2", extra={"seed": seed, "kind": kind, "task": task, "class": name})


def _training(view: View, cells: Sequence[Cell]) -> Iterator[Point]:
    """The first run that is still under way, or else the first."""
    runs = [(cell, run) for cell in cells for run in cell.all_runs]
    for cell, (folder, record) in sorted(runs, key=lambda pair: pair[1].record.finished):
        epochs = folder.epochs()
        for index, row in enumerate(epochs, 1):
            extra = {"run": cell.variant.label, "seed": record.seed, **{k: row[k] for k in ("step", "phase", "epoch")}}
            for axis, values in (
                ("Loss", row["losses"]),
                ("Learning rate", {"lr": row["lr"]}),
                ("Share", row["stats"]),
            ):
                for name, value in values.items():
                    yield Point(f"{row['phase']}: {name}", index, value, axis=axis, extra=extra)
        if epochs:
            return


POINTS: dict[str, Callable[[View, Sequence[Cell]], Iterator[Point]]] = {
    "task-id": _task_id,
    "steps": _steps,
    "centroids": _by_variant(AVG),
    "augmentation": _by_variant(LAST),
    "temperature": _temperature,
    "branches": _branches,
    "confusion": _confusion,
    "tsne": _tsne,
    "training": _training,
}
