"""The user's own table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from harness.errors import HarnessError
from harness.report.cells import Cell, common_seeds, paired
from harness.report.document import Document, Grid, Row, Text
from harness.report.entries import parse_entries, refuse_mixed_splits, swept
from harness.report.metrics import FORGETTING, PARAMS, TIME, Metric
from harness.report.numbers import COMMON, common_columns, common_legend, show_effect, show_summary
from harness.report.selection import Selection, Target
from harness.report.stats import Summary, summarise
from harness.report.variants import MCTD, Variant
from harness.report.view import View
from harness.spec.values import Overrides, show_overrides

_Group = tuple[Target, Overrides]
"""What a column stands for: a protocol, and one value of each swept key."""
_Line = tuple[str, str]
"""An entry's label, and what follows it."""
_NARROWED = f", {COMMON}"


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
    document = Document(f"Comparison ({view.description})")
    names = [" ".join(filter(None, (target.name, show_overrides(settings)))) for target, settings in groups]
    layouts = [[(index, metric) for index in range(len(groups))] for metric in metrics]
    for layout in layouts if len(groups) > 1 else [[(0, metric) for metric in metrics]]:
        columns = []
        for index, metric in layout:
            column = {label: row[index] for label, row in cells.items()}
            columns.append(_column(document, view, column, column.get(reference.label) if reference else None, metric))
        rows = [
            [Text("".join(line)), *(texts.get(line, Text("")) for texts in columns)]
            for line in product(cells, ("", _NARROWED, *([_minus(reference)] if reference else [])))
            if any(line in texts for texts in columns)
        ]
        headings = [(names[index], metric.label) for index, metric in layout]
        document.grids.append(Grid([("", "Method"), *headings], rows, labels=1))
    everything = [cell for row in cells.values() for cell in row]
    machines = {entry.hardware for cell in everything for record in cell.records for entry in record.provenance}
    if TIME in metrics and len(machines) > 1:
        view.warn(f"Training times come from different hardware: {'; '.join(sorted(machines))}.")
    document.legend = list(_legend(metrics, document.data))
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


def _column(
    document: Document, view: View, cells: dict[str, Cell], baseline: Cell | None, metric: Metric
) -> dict[_Line, Text]:
    seeds = common_seeds(cells.values())
    commons = {label: cell.only(seeds).summary(metric) for label, cell in cells.items()}
    means = [common.mean for common in commons.values() if common]
    best = (min if metric.lower_is_better else max)(means) if len(means) > 1 else None
    texts = {}
    for label, cell in cells.items():
        summary, common, effect = cell.summary(metric), commons[label], None
        texts[label, ""] = Text(show_summary(summary, metric) if summary else cell.gap)
        if common:
            line = (label, "" if cell.seeds == seeds else _NARROWED)
            texts[line] = Text(show_summary(common, metric), bold=common.mean == best)
        other = None if cell is baseline else baseline
        if other:
            pairs = [[metric.of(run.record) for run in pair] for pair in paired([cell, other])]
            effect = summarise(a - b for a, b in pairs if a is not None and b is not None)
            texts[label, _minus(other.variant)] = Text(show_effect(effect, metric) if effect else "no pairs")
        document.data.append({**_row(view, cell, metric, summary, other, effect), **common_columns(common)})
    return texts


def _minus(reference: Variant) -> str:
    return f" minus {reference.label}"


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


def _legend(metrics: Sequence[Metric], rows: Sequence[Row]) -> Iterator[str]:
    yield "Mean ± standard deviation over n runs, accuracies in %. The best mean of each column is bold, or starred."
    yield from common_legend(rows)
    if FORGETTING in metrics:
        yield "Forgetting: each earlier task's best top-1 less its last, mean over those tasks."
    if PARAMS in metrics or TIME in metrics:
        yield "#P: millions of parameters, mean over steps. A gate's #P and training time include what it gates."
    if any(row["against"] for row in rows):
        yield "Differences: mean [95% t interval] over n pairs of runs with the same seed and class order."
