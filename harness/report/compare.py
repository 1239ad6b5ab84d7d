"""The user's own table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.errors import HarnessError
from harness.report.document import Document, Grid, Row, Text
from harness.report.entries import parse_entries, refuse_mixed_splits, swept
from harness.report.metrics import FORGETTING, PARAMS, TIME, Metric
from harness.report.numbers import show_effect, show_summary
from harness.report.selection import Selection, Target
from harness.report.stats import Summary, summarise
from harness.report.variants import MCTD, Variant
from harness.report.view import Cell, View, paired
from harness.spec.values import Overrides, show_overrides

_Group = tuple[Target, Overrides]
"""What a column stands for: a protocol, and one value of each swept key."""


def comparison(
    entries: Sequence[str], against: str | None, metrics: Sequence[Metric], selection: Selection
) -> Document:
    variants = parse_entries(entries, selection) or [MCTD]
    reference = _reference(against, variants, selection) if against else None
    if reference and reference not in variants:
        variants.insert(0, reference)
    selection.check_keys(selection.sweep, variants)
    refuse_mixed_splits(variants, selection)
    view, groups = _view(variants, selection)
    cells = {
        variant.label: [view.cell(target, _under(variant, settings)) for target, settings in groups]
        for variant in variants
    }
    if not entries:
        cells = {label: row for label, row in cells.items() if any(cell.gap != "not run" for cell in row)} or cells
    baseline = cells.get(reference.label) if reference else None
    document = Document(f"Comparison ({view.description})")
    names = [" ".join(filter(None, (target.name, show_overrides(settings)))) for target, settings in groups]
    layouts = [[(index, metric) for index in range(len(groups))] for metric in metrics]
    for layout in layouts if len(groups) > 1 else [[(0, metric) for metric in metrics]]:
        columns = [_column(document, view, cells, baseline, index, metric) for index, metric in layout]
        labels = _labels(cells, baseline)
        headings = [(names[index], metric.label) for index, metric in layout]
        document.grids.append(Grid([("", "Method"), *headings], list(zip(labels, *columns, strict=True)), labels=1))
    everything = [cell for row in cells.values() for cell in row]
    machines = {entry.hardware for cell in everything for record in cell.records for entry in record.provenance}
    if TIME in metrics and len(machines) > 1:
        view.warn(f"Training times come from different hardware: {'; '.join(sorted(machines))}.")
    document.legend = list(_legend(metrics, baseline is not None))
    document.notes = view.notes() + ([] if any(cell.runs for cell in everything) else view.elsewhere())
    document.commands = view.commands(cell for cell in everything if not cell.complete)
    return document


def _reference(text: str, variants: Sequence[Variant], selection: Selection) -> Variant:
    if labelled := [variant for variant in variants if variant.label == text]:
        return labelled[0]
    first, *rest = parse_entries([text], selection)
    if rest:
        raise HarnessError("--against takes one method with one value for each key.")
    same = (one for one in variants if (one.method, one.settings) == (first.method, first.settings))
    found = next(same, first)
    if found not in variants and any(variant.label == found.label for variant in variants):
        raise HarnessError(f"Two different entries are labelled {found.label!r}. Rename one with @LABEL.")
    return found


def _under(variant: Variant, settings: Overrides) -> Variant:
    if clash := sorted(variant.settings.keys() & settings.keys()):
        raise HarnessError(f"{clash[0]} is swept by --set, so {variant.label!r} cannot also set it.")
    return replace(variant, settings={**settings, **variant.settings})


def _view(variants: Sequence[Variant], selection: Selection) -> tuple[View, list[_Group]]:
    """Without `--protocol`, the columns are the stored protocols on which any of the variants has run."""
    sweep = [swept(settings, selection.sweep) for settings in selection.sweep]
    targets = selection.targets(selection.stored_protocols() or ["cifar100_b0s10"])
    wanted = [_under(variant, settings) for variant in variants for settings in sweep]
    view = View(selection, [(target, variant) for target in targets for variant in wanted])
    if not selection.protocols:
        targets = [target for target in targets if view.holds(target, wanted)] or targets[:1]
    return view, [(target, settings) for target in targets for settings in sweep]


def _labels(cells: dict[str, list[Cell]], baseline: list[Cell] | None) -> Iterator[Text]:
    for label, row in cells.items():
        yield Text(label)
        if baseline and row is not baseline:
            yield Text(f"{label} minus {baseline[0].variant.label}")


def _column(
    document: Document,
    view: View,
    cells: dict[str, list[Cell]],
    baseline: list[Cell] | None,
    index: int,
    metric: Metric,
) -> list[Text]:
    summaries = [row[index].summary(metric) for row in cells.values()]
    means = [summary.mean for summary in summaries if summary]
    best = (min if metric.lower_is_better else max)(means) if len(means) > 1 else None
    if len({tuple(record.seed for record in row[index].records) for row in cells.values()} - {()}) > 1:
        # Class orders differ by more than most methods do, so such means cannot be ranked.
        best = None
        view.warn("Where a column's rows have different seeds, no mean is marked best. Use --against to pair them.")
    texts = []
    for row, summary in zip(cells.values(), summaries, strict=True):
        cell, effect = row[index], None
        texts.append(Text(show_summary(summary, metric), bold=summary.mean == best) if summary else Text(cell.gap))
        other = baseline[index] if baseline and row is not baseline else None
        if other:
            pairs = [[metric.of(run.record) for run in pair] for pair in paired([cell, other])]
            effect = summarise(a - b for a, b in pairs if a is not None and b is not None)
            texts.append(Text(show_effect(effect, metric) if effect else "no pairs"))
        document.data.append(_row(view, cell, metric, summary, other, effect))
    return texts


def _row(
    view: View, cell: Cell, metric: Metric, summary: Summary | None, other: Cell | None, effect: Summary | None
) -> Row:
    low, high = (effect and effect.interval()) or (None, None)
    return {
        "label": cell.variant.label,
        "protocol": cell.target.name,
        "method": cell.variant.method,
        "scale": view.scale,
        "split": view.split,
        "settings": show_overrides(view.settings(cell.variant)),
        "metric": metric.name,
        "mean": summary.mean if summary else None,
        "std": summary.std if summary else None,
        "n": summary.n if summary else 0,
        "gap": "" if summary else cell.gap,
        "against": other.variant.label if other else None,
        "difference": effect.mean if effect else None,
        "low": low,
        "high": high,
        "pairs": effect.n if effect else None,
    }


def _legend(metrics: Sequence[Metric], against: bool) -> Iterator[str]:
    yield "Mean ± standard deviation over n runs, accuracies in %. The best mean of each column is bold, or starred."
    if FORGETTING in metrics:
        yield "Forgetting: each earlier task's best top-1 less its last, mean over those tasks."
    if PARAMS in metrics or TIME in metrics:
        yield "#P: millions of parameters, mean over steps. A gate's #P and training time include what it gates."
    if against:
        yield "Differences: mean [95% t interval] over n pairs of runs with the same seed and class order."
